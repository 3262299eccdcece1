"""When drafts are made: the policy alone, with a pretend drafter of a set quality."""

import numpy as np
import pytest

from atom_jax import scheduler
from atom_jax.requests import Request
from atom_jax.scheduler import DraftingConfig, DraftShape, SchedulerConfig


def seconds(tokens, drafts=0):
    """An 8B model on an H100: reading the weights, then arithmetic; and a pass for each draft."""
    return max(5.5e-3, 2.2e-5 * tokens) + 3e-4 * drafts


SIZES = 8, 16, 32, 64, 128, 256, 512, 1280
SHAPES = [DraftShape(n, min(n // 2, 256), k, seconds(n, k)) for n in SIZES for k in (2, 4)]
DRAFTING = DraftingConfig(4, tuple(SHAPES), SIZES[:6], tuple(map(seconds, SIZES[:6])), 0, 0)


def run(rows, chance_at, drafting=DRAFTING, length=400):
    """The plans of decodes, and their total time. `chance_at(step)` is a draft's of acceptance."""
    rng, plans, total = np.random.default_rng(0), [], 0
    state = scheduler.new_state(SchedulerConfig(num_pages=40 * rows, drafting=drafting))
    for index in range(rows):
        state = scheduler.add(state, Request(index, (index,), length))
    while not state.idle:
        state, plan = scheduler.schedule(state)
        stands = rng.random((plan.num_rows, 4)) < chance_at(len(plans))
        counts = np.minimum(1 + stands.cumprod(1).sum(1), plan.reserved)
        state, _ = scheduler.commit(state, plan, np.ones((plan.num_rows, plan.width), int), counts)
        total += seconds(next(n for n in SIZES if n >= plan.num_tokens), plan.drafts)
        plans.append(plan)
    return plans[1:], total


@pytest.mark.parametrize("rows", [1, 24, 256])
def test_drafts_that_are_never_accepted_are_dropped_but_for_probes(rows):
    plans, total = run(rows, lambda _: 0)
    assert total < run(rows, lambda _: 0, drafting=None)[1] / 0.97
    assert any(plan.drafts for plan in plans[-200:])


def test_a_drafter_that_starts_to_pay_is_taken_up_again():
    plans, _ = run(4, lambda step: 0.9 * (step >= 100))
    assert np.mean([plan.drafts > 0 for plan in plans[50:100]]) < 0.2
    assert all(plan.drafts == 4 for plan in plans[150:170])


def test_drafts_get_shorter_as_the_batch_grows():
    def drafts_a_row(rows):
        plans, total = run(rows, lambda _: 0.7, length=100)
        assert total <= 1.03 * run(rows, lambda _: 0.7, drafting=None, length=100)[1]
        return np.median([plan.num_tokens / rows - 1 for plan in plans[5:25]])

    assert drafts_a_row(4) == 4 > drafts_a_row(120) > drafts_a_row(256) == 0


def test_the_policy_can_be_switched_off():
    always = DRAFTING._replace(shapes=tuple(SHAPES[1::2]), may_shorten=False, may_drop=False)
    plans, _ = run(24, lambda _: 0, always, length=30)
    assert all(plan.counts.tolist() == [5] * 24 for plan in plans[:20])
