"""The host's cost of a step of 256 running requests: schedule, pack and commit, with no model.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

import numpy as np

from atom_jax import scheduler
from atom_jax.requests import Request
from atom_jax.runner import inputs
from atom_jax.runner.buckets import Bucket
from atom_jax.sampling.metadata import blank_metadata
from atom_jax.scheduler.cascade import CascadeGroups

RUNNING, STEPS, ROUNDS = 256, 200, 5
SETTINGS = {
    "256 running": {},
    "100,000 waiting": {"waiting": 100_000},
    "pool 10 times larger": {"pages": 1_000_000},
    "texts 10 times longer": {"pages": 1_000_000, "length": 5000},
    # About every other step, one request ends and a prompt of 500 tokens takes its place.
    "with turnover": {"waiting": 2000, "turnover": True},
}


def decoding_state(
    waiting: int = 0, pages: int = 100_000, length: int = 500, turnover: bool = False
) -> scheduler.State:
    rng = random.Random(0)
    state = scheduler.new_state(scheduler.SchedulerConfig(num_pages=pages))
    for index in range(RUNNING + waiting):
        size = length + index % 16 if index < RUNNING or turnover else 20
        max_tokens = rng.randint(100, 1024) if turnover else 2000
        prompt = tuple(rng.choices(range(10_000), k=size))
        state = scheduler.add(state, Request(index, prompt, max_tokens, frozenset({0})))
    for _ in range(1000):
        state, plan = scheduler.schedule(state)
        state, _events = scheduler.commit(state, plan, np.ones(plan.num_rows, np.int32))
    return state


def milliseconds_a_step(state: scheduler.State) -> float:
    """The mean, so that garbage collection counts. Commits come a step late, as in the engine."""
    metadata, cascade = blank_metadata(RUNNING + 1, RUNNING), CascadeGroups(RUNNING)
    tokens = np.random.default_rng(0).integers(1, 10_000, (STEPS, RUNNING), np.int32)
    state, last = scheduler.schedule(state)
    started = time.perf_counter()
    for sampled in tokens:
        state, plan = scheduler.schedule(state)
        for admission in plan.admitted:
            cascade.enter(admission.slot, admission.pages)
        plan = cascade.arrange(plan, state.config.page_size)
        writes = inputs.page_writes_of(plan.new_pages, RUNNING, width=512)
        list(inputs.in_large_writes(writes[:, RUNNING:]))
        bucket = Bucket(max(plan.num_tokens, RUNNING), RUNNING, not plan.chunks)
        packed = inputs.pack_step(plan, writes[:, :RUNNING], bucket, groups=1)
        inputs.with_metadata(packed, inputs.row_metadata(plan, metadata, RUNNING))
        state, events = scheduler.commit(state, last, sampled[: last.num_rows])
        last = plan
    seconds = time.perf_counter() - started
    assert len(events.tokens) > RUNNING - 5
    return seconds / STEPS * 1e3


if __name__ == "__main__":
    states = {name: decoding_state(**setting) for name, setting in SETTINGS.items()}
    # Taking turns spreads any noise of the machine over all settings.
    rounds = [{name: milliseconds_a_step(states[name]) for name in states} for _ in range(ROUNDS)]
    for name in states:
        print(f"{name:<24}{statistics.median(times[name] for times in rounds):.2f} ms")
