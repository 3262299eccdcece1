"""Fitting the scheduler's steps to the card: how many tokens in a step, how many steps a launch.

The scheduler is pure, so a step that fits badly is simply planned again from the same state.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from atom_jax import scheduler
from atom_jax.engine.job import Job
from atom_jax.requests import Request
from atom_jax.runner import Runner, RunnerSpec
from atom_jax.runner.spec import EFFICIENT_TOKENS
from atom_jax.scheduler import Plan, State

# Up to about here a GPU's step is bound by reading the weights, and more tokens cost little.
FREE_TOKENS = 256


def by_length(request: Request) -> int:
    """The longest outputs decide when a batch ends, so they should start soonest."""
    return -request.max_tokens


def longest_first(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: by_length(job.samples[0].request))


def first_step_and_rest(jobs: list[Job], spec: RunnerSpec) -> tuple[list[Job], list[Job]]:
    """As many jobs as fill a step, and the others."""
    totals = list(itertools.accumulate(len(job.prompt.token_ids) for job in jobs))
    count = bisect.bisect_left(totals, spec.max_num_batched_tokens) + 1 if spec.fused else len(jobs)
    return jobs[:count], jobs[count:]


def requests_of(jobs: Iterable[Job]) -> list[Request]:
    return [sample.request for job in jobs for sample in job.samples]


def can_pace(requests: Sequence[Request], spec: RunnerSpec, num_pages: int) -> bool:
    """Paced requests end together, so all of them must fit at once."""
    pages = sum((len(r.prompt) + r.max_tokens) // spec.page_size + 1 for r in requests)
    return spec.fused and len(requests) <= spec.max_num_seqs and pages <= num_pages


def plan_step(state: State, spec: RunnerSpec, paced: bool) -> tuple[State, Plan]:
    if not (spec.fused and spec.chunked):
        return scheduler.schedule(state)
    if paced and scheduler.prefill_can_wait(state):
        return scheduler.schedule(state, FREE_TOKENS)
    after, plan = scheduler.schedule(state)
    tokens, bucket = plan.num_tokens, spec.bucket_of(plan)
    if bucket.row_ends_only and any(chunk.targets for chunk in plan.chunks):
        return scheduler.schedule(state, EFFICIENT_TOKENS)
    below = max((size for size in spec.token_counts if size < tokens), default=0)
    # An emptier step is cut to the bucket below, the sooner the more efficient that one is.
    least_fill = 0.9 if below >= EFFICIENT_TOKENS else 0.8
    if below >= 2 * max(FREE_TOKENS, plan.num_decodes) and tokens < least_fill * bucket.tokens:
        return scheduler.schedule(state, below)
    return after, plan


def plan_launch(state: State, runner: Runner, paced: bool) -> tuple[State, list[Plan]]:
    """No step, one, or a burst. If `paced`, prompts that can wait ride in memory-bound steps."""
    state, first = plan_step(state, runner.spec, paced)
    if not first.num_rows:
        return state, []
    if not state.num_waiting and runner.can_burst(first):
        after, plans = state, [first]
        for _ in range(runner.spec.burst_steps - 1):
            after, plan = scheduler.schedule(after)
            plans.append(plan)
        # Without chunks, later steps have only rows that the first has.
        if all(plan.num_rows and not plan.chunks and not plan.preempted for plan in plans):
            return after, plans
    return state, [first]
