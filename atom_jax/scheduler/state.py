"""The scheduler's state, and the private working copy that a transition edits."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from rpds import List

from atom_jax import display
from atom_jax.scheduler.pages import PagePool, extend_hashes
from atom_jax.scheduler.policies import Policy, first_come, reads_cache
from atom_jax.scheduler.queue import Sequence, WaitingQueue

BLOCK = 32  # generated tokens gather in an array, and move to their seat this many at a time
_SHOWN = 12  # running requests in a notebook, and as many waiting ones


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    num_pages: int
    page_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    policy: Policy = first_come

    @functools.cached_property
    def policy_reads_cache(self) -> bool:
        return reads_cache(self.policy)


class Seat(NamedTuple):
    """What a running sequence holds. It changes once a page, not once a token."""

    sequence: Sequence
    pages: List[int]  # the last first
    borrowed: int  # how many of the first pages are on loan
    published: int  # how many of them are known to be in the prefix index
    blocks: List[list[int]] = List()  # generated tokens that have left `State.recent`, likewise


class Lengths(NamedTuple):
    """One entry a slot, all zero for an empty one.

    A sequence is in prefill while `scheduled < given`, and decodes while `scheduled < limit - 1`:
    its very last token is sampled but never fed back. Then it waits for `commit` to end it.
    """

    ticket: Int[np.ndarray, " slots"]  # new at each admission, so stale results can be told
    request_id: Int[np.ndarray, " slots"]
    generated: Int[np.ndarray, " slots"]  # tokens committed since admission
    scheduled: Int[np.ndarray, " slots"]  # tokens whose keys and values some plan has written
    given: Int[np.ndarray, " slots"]  # tokens known at admission
    limit: Int[np.ndarray, " slots"]  # prompt length plus `max_tokens`


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    config: SchedulerConfig
    pool: PagePool
    waiting: WaitingQueue
    table: Int[np.ndarray, "fields slots"]  # read-only; its rows are the fields of `Lengths`
    seats: tuple[Seat | None, ...]  # by slot
    recent: Int[np.ndarray, "slots block"]  # read-only; the latest generated tokens
    last_id: int = -1
    last_ticket: int = 0
    epoch: int = 0  # pages are found only in the epoch in which their sequence was admitted

    @property
    def lengths(self) -> Lengths:
        return Lengths(*self.table)

    @property
    def num_running(self) -> int:
        return int(np.count_nonzero(self.table[0]))

    @property
    def num_waiting(self) -> int:
        return len(self.waiting.by_id)

    @property
    def idle(self) -> bool:
        return not self.num_waiting and not self.num_running

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, State):
            return NotImplemented
        return all(
            np.array_equal(ours, theirs) if isinstance(ours, np.ndarray) else ours == theirs
            for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )

    def __repr__(self) -> str:
        return (
            f"State({self.num_running} running, {self.num_waiting} waiting, "
            f"{self.pool.available} of {self.pool.size} pages available)"
        )

    def _repr_html_(self) -> str:
        rows, pool = list[tuple[object, ...]](), self.pool
        for seat, (*_, scheduled, given, limit) in zip(self.seats, self.table.T, strict=True):
            if seat is not None and len(rows) < _SHOWN:
                pages = [f"{p}*" if pool.sharers.get(p) else str(p) for p in list(seat.pages)[::-1]]
                listed = " ".join(pages if len(pages) <= 12 else [*pages[:8], "…", *pages[-3:]])
                phase = "prefill" if scheduled < given else "decode"
                rows.append((seat.sequence.request.id, phase, f"{scheduled} of {limit}", listed))
        for request, _, tokens, *_ in self.waiting.front(_SHOWN):
            phase = "preempted" if len(tokens) > len(request.prompt) else "waiting"
            rows.append((request.id, phase, f"0 of {len(request.prompt) + request.max_tokens}", ""))
        header = "Request", "Phase", "Tokens in pages", "Pages (* is shared)"
        more = self.num_running + self.num_waiting - len(rows)
        use = ("pages in use", pool.size - pool.available), ("cached", pool.evictable)
        return display.table(repr(self), header, rows, more) + display.bar(use, pool.size)


class Draft:
    """A state being edited. Only what has one entry a slot is copied; the rest is shared."""

    def __init__(self, state: State) -> None:
        self.config = state.config
        self.pool = state.pool
        self.waiting = state.waiting
        self.table = state.table.copy()
        self.lengths = Lengths(*self.table)
        self.seats = list(state.seats)
        self.recent = state.recent.copy()
        self.last_id = state.last_id
        self.last_ticket = state.last_ticket
        self.epoch = state.epoch

    def seat(self, slot: int) -> Seat:
        seat = self.seats[slot]
        assert seat is not None
        return seat

    def open_pages(self, slots: list[int]) -> list[int]:
        """Give each slot another page."""
        self.pool, pages = self.pool.allocate(len(slots))
        for slot, page in zip(slots, pages, strict=True):
            sequence, held, *rest = self.seat(slot)
            self.seats[slot] = Seat._make((sequence, held.push_front(page), *rest))
        return pages

    def append(self, slots: Int[np.ndarray, " rows"], tokens: Int[np.ndarray, " rows"]) -> None:
        """Add a generated token to each slot. Only a row that fills a block costs Python time."""
        column = self.lengths.generated[slots] % BLOCK
        self.recent[slots, column] = tokens
        self.lengths.generated[slots] += 1
        for slot in slots[column == BLOCK - 1].tolist():
            *held, blocks = self.seat(slot)
            self.seats[slot] = Seat._make((*held, blocks.push_front(self.recent[slot].tolist())))

    def vacate(self, slot: int) -> Sequence:
        """Free a slot. Returns its sequence with all committed tokens, from which it can resume.

        Its generated pages are published here and not as they fill, so that decoding hashes
        nothing: another prompt seldom holds an answer that is not finished yet.
        """
        (sequence, held, borrowed, published, blocks), size = self.seat(slot), self.config.page_size
        pages = list(held)[::-1]
        latest = self.recent[slot, : self.lengths.generated[slot] % BLOCK].tolist()
        tokens = (*sequence.tokens, *itertools.chain(*reversed(list(blocks))), *latest)
        hashes = sequence.hashes
        if self.config.enable_prefix_caching:
            hashes = extend_hashes(hashes, tokens, size, sequence.salt)
            # The prompt's too: a page kept private as a duplicate may have outlived its twin.
            written = slice(published, self.lengths.scheduled[slot] // size)
            # The last written page may end in a token that was never committed, and has no hash.
            self.pool = self.pool.publish(zip(hashes[written], pages[written], strict=False))
        self.pool = self.pool.release(pages, borrowed, published)
        self.table[:, slot] = 0
        self.seats[slot] = None
        return sequence._replace(tokens=tokens, hashes=hashes)

    def freeze(self) -> State:
        self.table.flags.writeable = self.recent.flags.writeable = False
        return State(
            self.config,
            self.pool,
            self.waiting,
            self.table,
            tuple(self.seats),
            self.recent,
            self.last_id,
            self.last_ticket,
            self.epoch,
        )
