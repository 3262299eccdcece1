"""The scheduler: who runs next, and in which pages. It is a value, with no JAX, I/O or clock.

`add` queues a request, `schedule` plans a step, and `commit` accepts the step's tokens. Each
returns a new state and leaves the old one valid.
"""

from atom_jax.scheduler.commit import FAILED, Events, commit
from atom_jax.scheduler.config import SchedulerConfig, StepSizes
from atom_jax.scheduler.drafting import DraftingConfig, DraftShape
from atom_jax.scheduler.driver import Scheduler, SchedulerInterface
from atom_jax.scheduler.fast_forward import fast_forward, uneventful_steps
from atom_jax.scheduler.lifecycle import add, finish, new_epoch, new_state, reset_prefix_cache
from atom_jax.scheduler.microbatches import divide
from atom_jax.scheduler.plan import Admission, Chunk, NewPages, PageCopy, Plan
from atom_jax.scheduler.policies import POLICIES, Policy, first_come, longest_first, policy_of
from atom_jax.scheduler.schedule import schedule
from atom_jax.scheduler.state import State

__all__ = [
    "FAILED",
    "POLICIES",
    "Admission",
    "Chunk",
    "DraftShape",
    "DraftingConfig",
    "Events",
    "NewPages",
    "PageCopy",
    "Plan",
    "Policy",
    "Scheduler",
    "SchedulerConfig",
    "SchedulerInterface",
    "State",
    "StepSizes",
    "add",
    "commit",
    "divide",
    "fast_forward",
    "finish",
    "first_come",
    "longest_first",
    "new_epoch",
    "new_state",
    "policy_of",
    "reset_prefix_cache",
    "schedule",
    "uneventful_steps",
]
