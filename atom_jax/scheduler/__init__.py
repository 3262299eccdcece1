"""Who runs next and in which pages. Every function returns a new state and leaves the old valid."""

from atom_jax.scheduler.batches import divide
from atom_jax.scheduler.commit import FAILED, Events, commit
from atom_jax.scheduler.leap import leap, uneventful_steps
from atom_jax.scheduler.lifecycle import add, finish, new_epoch, new_state, reset_prefix_cache
from atom_jax.scheduler.pacing import prefill_can_wait
from atom_jax.scheduler.plan import Admission, Chunk, Plan
from atom_jax.scheduler.policies import POLICIES, Policy, first_come, policy_of
from atom_jax.scheduler.schedule import schedule
from atom_jax.scheduler.state import SchedulerConfig, State

__all__ = [
    "FAILED",
    "POLICIES",
    "Admission",
    "Chunk",
    "Events",
    "Plan",
    "Policy",
    "SchedulerConfig",
    "State",
    "add",
    "commit",
    "divide",
    "finish",
    "first_come",
    "leap",
    "new_epoch",
    "new_state",
    "policy_of",
    "prefill_can_wait",
    "reset_prefix_cache",
    "schedule",
    "uneventful_steps",
]
