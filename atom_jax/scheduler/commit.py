"""Taking in a step's sampled tokens."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from atom_jax.outputs import FinishReason
from atom_jax.scheduler.pages import page_hash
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
    if draft.config.enable_prefix_caching:
        decodes = slice(plan.num_decodes)
        filled = np.flatnonzero(live[decodes] & (ends[decodes] % draft.config.page_size == 0))
        _publish(draft, slots[filled].tolist(), ends[filled].tolist())

    rows = np.flatnonzero(live)
    rooms = lengths.limit[slots] - ends
    columns = np.stack([slots, np.asarray(tokens)[: len(slots)], rooms])[:, rows].tolist()
    events = Events([], [], [], [])
    seats, generated = draft.seats, draft.generated
    for row, slot, token, room in zip(rows.tolist(), *columns, strict=True):
        request = seats[slot].sequence.request
        reason: FinishReason | None = None
        if token == FAILED:
            reason = "error"
        elif room == 0:  # `max_tokens=0`: the prompt was only to be scored
            reason = "length"
        else:
            generated[slot] = generated[slot].push_front(token)
            events.request_ids.append(request.id)
            events.tokens.append(token)
            events.rows.append(row)
            if token in request.stop_token_ids:
                reason = "stop"
            elif room == 1:
                reason = "length"
        if reason:
            events.finished.append((request.id, reason))
            draft.vacate(slot)
    return draft.freeze(), events


def _publish(draft: Draft, slots: list[int], ends: list[int]) -> None:
    """Publish the pages that these decodes filled. Earlier steps committed all their tokens."""
    size, hashed_pages = draft.config.page_size, []
    for slot, end in zip(slots, ends, strict=True):
        sequence, pages, last_hash = draft.seat(slot)
        recent = list(islice(draft.generated[slot], size))[::-1]
        digest = page_hash(last_hash, (*sequence.tokens[end - size :], *recent))
        draft.seats[slot] = Seat(sequence, pages, digest)
        # Steps scheduled since may have opened further pages.
        opened_since = len(pages) - end // size
        hashed_pages.append((digest, next(islice(pages, opened_since, None))))
    draft.pool = draft.pool.publish(hashed_pages)
