"""Choosing a step: decodes first, then unfinished prefill, then new sequences."""

import bisect
from typing import Any

import numpy as np
from jaxtyping import Int
from rpds import List

from atom_jax.scheduler.pages import extend_hashes, salt_of
from atom_jax.scheduler.plan import Admission, Chunk, Plan
from atom_jax.scheduler.policies import WINDOW
from atom_jax.scheduler.queue import Sequence
from atom_jax.scheduler.state import Draft, Seat, State


def schedule(state: State, max_tokens: int | None = None) -> tuple[State, Plan]:
    """Plan the next step. It may be called again before the last plan is committed.

    A sequence is admitted only while tokens are left in the step, so there are never more running
    than a step has tokens, and at most one is left part-way through its prefill.
    `max_tokens` holds this step's prefill to fewer tokens than the config allows, or to none.
    """
    draft = Draft(state)
    lengths = draft.lengths
    preempted = _make_room(draft)
    decodes = _decoding_slots(draft)
    new_pages = _open_pages(draft, decodes)
    decode_starts = lengths.scheduled[decodes]
    lengths.scheduled[decodes] += 1

    limit = draft.config.max_num_batched_tokens
    budget = max(min(max_tokens or limit, limit) - len(decodes), 0)
    chunks: list[Chunk] = []
    for slot in np.flatnonzero(lengths.scheduled < lengths.given).tolist():
        if budget:
            chunks.append(_prefill(draft, slot, budget))
            budget -= len(chunks[-1].tokens)

    admitted: list[Admission] = []
    while budget and not preempted and (admission := _admit(draft, budget)):
        admitted.append(admission)
        chunks.append(_prefill(draft, admission.slot, budget))
        budget -= len(chunks[-1].tokens)

    rows = np.empty((4, len(decodes) + len(chunks)), np.int64)
    slots, starts, counts, pages = rows
    slots[: len(decodes)], starts[: len(decodes)] = decodes, decode_starts
    counts[: len(decodes)], pages[: len(decodes)] = 1, new_pages
    for row, chunk in enumerate(chunks, len(decodes)):
        rows[:, row] = chunk.slot, chunk.start, len(chunk.tokens), -1
    tickets = lengths.ticket[slots]
    plan = Plan(
        slots, tickets, starts, counts, pages, tuple(chunks), tuple(admitted), preempted, max_tokens
    )
    return draft.freeze(), plan


def _decoding_slots(draft: Draft) -> Int[np.ndarray, " decodes"]:
    *_, scheduled, given, limit = draft.lengths
    return np.flatnonzero((scheduled >= given) & (scheduled < limit - 1))


def _at_page_edge(draft: Draft, slots: Int[np.ndarray, " decodes"]) -> Int[np.ndarray, " rows"]:
    return np.flatnonzero(draft.lengths.scheduled[slots] % draft.config.page_size == 0)


def _make_room(draft: Draft) -> tuple[int, ...]:
    """Preempt the worst-ranked sequences until every decode can have its page."""
    preempted = []
    while len(_at_page_edge(draft, _decoding_slots(draft))) > draft.pool.available:
        _, slot = max((seat.sequence.rank, slot) for slot, seat in enumerate(draft.seats) if seat)
        sequence = draft.vacate(slot)  # a token still on the device is lost, and drawn again
        draft.waiting = draft.waiting.push(sequence)
        preempted.append(sequence.request.id)
    return tuple(preempted)


def _open_pages(draft: Draft, decodes: Int[np.ndarray, " decodes"]) -> Int[np.ndarray, " decodes"]:
    rows = _at_page_edge(draft, decodes)
    new_pages = np.full(len(decodes), -1)
    new_pages[rows] = draft.open_pages(decodes[rows].tolist())
    return new_pages


def _in_this_epoch(draft: Draft, sequence: Sequence) -> Sequence:
    """Hashed again if it has waited since an earlier one."""
    if not draft.epoch or not draft.config.enable_prefix_caching:
        return sequence
    if (salt := salt_of(draft.epoch, sequence.request.cache_salt)) != sequence.salt:
        hashes = extend_hashes((), sequence.tokens, draft.config.page_size, salt)
        sequence = sequence._replace(hashes=hashes, salt=salt)
        draft.waiting = draft.waiting.replace(sequence)
    return sequence


def _next_in_line(draft: Draft) -> Sequence | None:
    if not draft.config.policy_reads_cache:
        first = draft.waiting.first()
        return first and _in_this_epoch(draft, first)
    policy: Any = draft.config.policy
    size, known = draft.config.page_size, draft.pool.page_of

    def rank(sequence: Sequence) -> tuple[Any, int]:
        # Tails are evicted first, so halving nearly always finds the first page that is missing.
        most = sequence.reusable_pages(size)
        pages = bisect.bisect(sequence.hashes, False, hi=most, key=lambda page: page not in known)
        return policy(sequence.request, pages * size), sequence.request.id

    front = [_in_this_epoch(draft, sequence) for sequence in draft.waiting.front(WINDOW)]
    return min(front, key=rank, default=None)


def _admit(draft: Draft, budget: int) -> Admission | None:
    """Seat the next waiting sequence, with pages for all its known tokens, if it fits."""
    lengths, size = draft.lengths, draft.config.page_size
    num_running = np.count_nonzero(lengths.ticket)
    if num_running == len(draft.seats) or (sequence := _next_in_line(draft)) is None:
        return None
    request, tokens = sequence.request, sequence.tokens

    hits = draft.pool.lookup(sequence.hashes[: sequence.reusable_pages(size)])
    cached = len(hits) * size
    if not draft.config.enable_chunked_prefill and len(tokens) - cached > budget:
        return None
    needed = -(-len(tokens) // size) - len(hits)
    revived = draft.pool.evictable_among(hits)
    # A spare page for each running sequence keeps the newcomer from being preempted at once.
    if needed + revived + num_running > draft.pool.available:
        return None

    draft.pool, own = draft.pool.lend(hits).allocate(needed)
    pages = (*hits, *own)
    slot = int(np.argmin(lengths.ticket))
    draft.last_ticket += 1
    limit = len(request.prompt) + request.max_tokens
    draft.table[:, slot] = draft.last_ticket, request.id, 0, cached, len(tokens), limit
    draft.seats[slot] = Seat(sequence, List(pages[::-1]), len(hits), len(hits))
    draft.waiting = draft.waiting.remove(request.id)
    return Admission(slot, request, tokens, pages, cached)


def _prefill(draft: Draft, slot: int, budget: int) -> Chunk:
    sequence, pages, *_ = seat = draft.seat(slot)
    request, tokens, size = sequence.request, sequence.tokens, draft.config.page_size
    start = int(draft.lengths.scheduled[slot])
    end = min(len(tokens), start + budget)
    draft.lengths.scheduled[slot] = end

    # Each layer writes the whole step's keys before it attends, so later rows of this same step
    # can already share these pages.
    filled = slice(start // size, end // size)
    if hashes := sequence.hashes[filled]:
        before = len(draft.pool.page_of)
        draft.pool = draft.pool.publish(zip(hashes, list(pages)[::-1][filled], strict=True))
        # So that a long sequence's end, for which the device may wait, need not look at each page.
        if seat.published == filled.start and len(draft.pool.page_of) == before + len(hashes):
            draft.seats[slot] = seat._replace(published=filled.stop)

    targets = tokens[start + 1 : end + 1] if sequence.awaits_scores else ()
    return Chunk(slot, request, start, tokens[start:end], targets, end == len(tokens))
