"""Accepting a step's tokens, and giving back the room that it did not use."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from atom_jax.outputs import FinishReason
from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.plan import Column, Plan
from atom_jax.scheduler.state import State

FAILED = -1  # in place of a token: the row could not be sampled


class Events(NamedTuple):
    """What a step brought. The first three lists have an entry for each row that got tokens."""

    rows: list[int]  # of the plan
    request_ids: list[int]
    tokens: list[list[int]]
    finished: dict[int, FinishReason]  # by request id
    # For each row of the plan, whether its sequence still held its slot.
    current: Bool[np.ndarray, " rows"] = np.zeros(0, bool)


def commit(
    state: State, plan: Plan, tokens: ArrayLike, counts: Column | None = None
) -> tuple[State, Events]:
    """Accept the tokens of each row of `plan`. Plans are committed in the order they were made.

    A row is dropped if it was in prefill, or if its request has since ended or been preempted.

    Args:
        tokens: `[rows]`, or `[rows, plan.width]` for several steps or for drafts.
        counts: How many of each row's tokens are real. By default, as many as were reserved.
    """
    builder = StateBuilder(state)
    lengths, slots = builder.lengths, plan.slots
    drawn = np.asarray(tokens).reshape(plan.num_rows, plan.width)
    current = lengths.ticket[slots] == plan.tickets
    live = current & (plan.starts + plan.counts >= lengths.given[slots])
    counts = plan.reserved if counts is None else np.minimum(counts, plan.reserved)
    counts = np.where(live, counts, 0)
    if plan.drafts and (drafting := builder.config.drafting):
        drafts, kept = plan.counts[live] - 1, counts[live] - 1
        builder.acceptance = builder.acceptance.after(drafts, kept, drafting.max_drafts)

    reasons = _cut_at_stops(builder, plan, drawn, counts)
    for row in np.flatnonzero(live & (plan.reserved == 0) & (drawn[:, 0] == FAILED)).tolist():
        reasons[row] = "error"  # a prompt that was only scored, and whose logits are not finite
    for step in range(plan.width):
        builder.append(slots[counts > step], drawn[counts > step, step])
    unused = np.where(live, plan.reserved - counts, 0)[: plan.num_decodes]
    lengths.scheduled[slots[: plan.num_decodes]] -= unused

    total = lengths.given[slots] + lengths.generated[slots]
    for row in np.flatnonzero(live & (total >= lengths.limit[slots])).tolist():
        reasons.setdefault(row, "length")
    finished = {builder.end(int(slots[row])): reason for row, reason in reasons.items()}
    _recompute_past_rope_switch(builder)

    rows = np.flatnonzero(counts)
    accepted = drawn[rows].tolist()
    if plan.width > 1:
        accepted = [row[:count] for row, count in zip(accepted, counts[rows].tolist(), strict=True)]
    request_ids = plan.request_ids[rows].tolist()
    return builder.build(), Events(rows.tolist(), request_ids, accepted, finished, current)


def _cut_at_stops(
    builder: StateBuilder, plan: Plan, drawn: Int[np.ndarray, "rows steps"], counts: Column
) -> dict[int, FinishReason]:
    """Lower `counts` to end at a stop token, or before a failure. Returns those rows' reasons."""
    reasons: dict[int, FinishReason] = {}
    rows, steps = np.nonzero(np.arange(plan.width) < counts[:, None])
    slots, tokens = plan.slots[rows].tolist(), drawn[rows, steps].tolist()
    for index, (slot, token) in enumerate(zip(slots, tokens, strict=True)):
        if token == FAILED or token in builder.at(slot).sequence.request.stop_token_ids:
            row = int(rows[index])
            if row not in reasons:
                reasons[row] = "error" if token == FAILED else "stop"
                counts[row] = steps[index] + (token != FAILED)
    return reasons


def _recompute_past_rope_switch(builder: StateBuilder) -> None:
    """Under LongRoPE, the keys of a sequence that has outgrown the short angles are all wrong."""
    if (switch := builder.config.rope_switch) is not None:
        given, generated = builder.lengths.given, builder.lengths.generated
        for slot in np.flatnonzero((given <= switch) & (given + generated > switch)).tolist():
            builder.preempt(slot)
