"""How many tokens a GPU's step should have: fitting it to a bucket, and throttling prefill."""

import bisect

import numpy as np

from atom_jax.requests import Request
from atom_jax.scheduler.config import SchedulerConfig
from atom_jax.scheduler.plan import Plan
from atom_jax.scheduler.state import State


def demand_of(request: Request, config: SchedulerConfig) -> int:
    """The pages that a request holds at its end, or more than all if it must not be slowed."""
    if not request.reorderable:
        return config.pool_pages + 1
    return config.peak_pages(len(request.prompt) + request.max_tokens + 1)


def may_throttle(state: State) -> bool:
    """Whether all requests allow throttled prefill. They then end together, so all must fit."""
    config = state.config
    return (
        config.step_sizes is not None
        and state.demand <= config.pool_pages
        and state.num_running + state.num_waiting <= config.max_num_seqs
    )


def throttled_size(state: State) -> int | None:
    """A small size for the next step, if prompts can enter slowly and the job end no later.

    A small step is bound by reading the weights, so the prefill in it costs almost nothing.
    """
    sizes = state.config.step_sizes
    return (
        sizes.memory_bound if sizes and may_throttle(state) and _prefill_can_wait(state) else None
    )


def _prefill_can_wait(state: State) -> bool:
    """Whether some running sequence has more steps to go than the next prompt will need."""
    lengths = state.lengths
    in_prefill = lengths.scheduled < lengths.given
    horizon = np.max(lengths.limit - lengths.scheduled, initial=0, where=~in_prefill)
    if in_prefill.any():
        return bool((lengths.limit - lengths.given)[in_prefill].max() < horizon)
    upcoming = state.waiting.first()
    return upcoming is not None and bool(upcoming.request.max_tokens < horizon)


def fitted_size(plan: Plan, config: SchedulerConfig) -> int | None:
    """A smaller size for this step, if it would be mostly padding or too large to score prompts."""
    if (sizes := config.step_sizes) is None or not plan.chunks:
        return None
    tokens = plan.num_tokens
    if tokens > sizes.efficient and any(chunk.targets for chunk in plan.chunks):
        return sizes.efficient
    if not (index := bisect.bisect_left(sizes.buckets, tokens)):
        return None
    below, bucket = sizes.buckets[index - 1], sizes.buckets[index]
    # The more efficient the bucket below is, the sooner an emptier step is cut to it.
    least_fill = 0.9 if below >= sizes.efficient else 0.8
    leaves_room = below >= 2 * max(sizes.memory_bound, plan.num_decodes)
    return below if leaves_room and tokens < least_fill * bucket else None
