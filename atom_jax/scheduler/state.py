"""The scheduler's state: the page pool, the waiting queue, and a slot for each running sequence."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from rpds import List

from atom_jax import display
from atom_jax.scheduler.config import SchedulerConfig
from atom_jax.scheduler.drafting import Acceptance
from atom_jax.scheduler.page_groups import HeldPages
from atom_jax.scheduler.pages import PagePool
from atom_jax.scheduler.queue import Sequence, WaitingQueue

BLOCK = 32  # generated tokens gather in an array, and move to their sequence this many at a time
_SHOWN = 12  # running requests in a notebook, and as many waiting ones

BySlot = Int[np.ndarray, " slots"]


class Running(NamedTuple):
    """What a running sequence holds. It changes once a page, not once a token."""

    sequence: Sequence
    held: tuple[HeldPages, ...]  # by page group
    blocks: List[list[int]] = List()  # generated tokens that have left `State.recent`, last first
    state_pages: tuple[int, ...] = ()  # of its recurrent state
    stops: tuple[int, ...] = ()  # the positions at which its prefill keeps a snapshot of that


class Lengths(NamedTuple):
    """The numbers that change at every step, as arrays. An empty slot's are all zero.

    A sequence is in prefill while `scheduled < given`, and then decodes while
    `scheduled < decode_until`. After that it waits for `commit`.
    """

    ticket: BySlot  # new at each admission, so that stale results can be told
    request_id: BySlot
    given: BySlot  # tokens known at admission
    generated: BySlot  # tokens committed since admission
    scheduled: BySlot  # tokens whose keys and values the plans so far may write
    capacity: BySlot  # tokens for which every page group has a page
    limit: BySlot  # the prompt's length plus `max_tokens`
    decode_until: BySlot  # usually `limit - 1`: the very last token is drawn, but never read
    single_step: BySlot  # `Request.single_step`
    has_hooks: BySlot  # which must see no draft
    adapter: BySlot  # the id of `Request.adapter`; 0 for none


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A scheduler at one moment. Its arrays are read-only, and its other parts persistent."""

    config: SchedulerConfig
    pool: PagePool
    waiting: WaitingQueue
    running: tuple[Running | None, ...]  # by slot
    table: Int[np.ndarray, "fields slots"]  # its rows are the fields of `Lengths`
    recent: Int[np.ndarray, "slots block"]  # the latest generated tokens
    last_id: int = -1
    last_ticket: int = 0
    epoch: int = 0  # pages are found only in the epoch in which their sequence was admitted
    demand: int = 0  # the sum of `step_size.demand_of` over the unfinished requests
    acceptance: Acceptance = Acceptance()  # noqa: RUF009

    @property
    def lengths(self) -> Lengths:
        return Lengths(*self.table)

    @property
    def num_running(self) -> int:
        return int(np.count_nonzero(self.lengths.ticket))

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
        rows, pool, lengths = list[tuple[object, ...]](), self.pool, self.lengths
        for slot, running in enumerate(self.running):
            if running is not None and len(rows) < _SHOWN:
                held = (page for group in running.held for page in group.pages)
                pages = [f"{page}*" if pool.sharers.get(page) else str(page) for page in held]
                listed = " ".join(pages if len(pages) <= 12 else [*pages[:8], "…", *pages[-3:]])
                phase = "prefill" if lengths.scheduled[slot] < lengths.given[slot] else "decode"
                progress = f"{lengths.scheduled[slot]} of {lengths.limit[slot]}"
                rows.append((running.sequence.request.id, phase, progress, listed))
        for sequence in self.waiting.front(_SHOWN):
            request = sequence.request
            phase = "preempted" if len(sequence.tokens) > len(request.prompt) else "waiting"
            rows.append((request.id, phase, f"0 of {len(request.prompt) + request.max_tokens}", ""))
        header = "Request", "Phase", "Tokens in pages", "Pages (* is shared)"
        more = self.num_running + self.num_waiting - len(rows)
        use = ("pages in use", pool.size - pool.available), ("cached", pool.evictable)
        return display.table(repr(self), header, rows, more) + display.bar(use, pool.size)
