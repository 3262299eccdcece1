"""Taking in a step's sampled tokens."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Int

from atom_jax.outputs import FinishReason
from atom_jax.scheduler.plan import Plan
from atom_jax.scheduler.state import Draft, Seat, State

FAILED = -1  # in place of a token: the row could not be sampled


class Events(NamedTuple):
    """What a step brought. The first three lists have one entry for each accepted token."""

    request_ids: list[int]
    tokens: list[int]
    rows: list[int]  # of the plan
    finished: list[tuple[int, FinishReason]]


def commit(
    state: State, plan: Plan, tokens: Int[np.ndarray, " rows"] | Sequence[int]
) -> tuple[State, Events]:
    """Accept one token for each row of `plan`. Plans are committed in the order they were made.

    A row is dropped if it was in prefill, or its request has since ended or been preempted.
    """
    draft = Draft(state)
    lengths, slots = draft.lengths, plan.slots
    ends = plan.starts + plan.counts
    live = (lengths.ticket[slots] == plan.tickets) & (ends >= lengths.given[slots])
    tokens, rooms = np.asarray(tokens), lengths.limit[slots] - ends
    # Rows with no room are those of `max_tokens=0`, whose prompt was only to be scored.
    rows = np.flatnonzero(live & (tokens != FAILED) & (rooms > 0))
    taken = slots[rows]
    events = Events(lengths.request_id[taken].tolist(), tokens[rows].tolist(), rows.tolist(), [])

    reasons: dict[int, FinishReason] = {}
    for row in np.flatnonzero(live & ((tokens == FAILED) | (rooms <= 1))).tolist():
        reasons[int(slots[row])] = "error" if tokens[row] == FAILED else "length"
    draft.append(taken, tokens[rows])
    seats = cast(list[Seat], draft.seats)
    for slot, token in zip(taken.tolist(), events.tokens, strict=True):
        if token in seats[slot].sequence.request.stop_token_ids:
            reasons[slot] = "stop"
    for slot, reason in reasons.items():
        events.finished.append((draft.vacate(slot).request.id, reason))
    return draft.freeze(), events
