"""What one step computes: all that the runner needs to know of the scheduler."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from atom_jax.requests import Request

Column = Int[np.ndarray, " rows"]


class Admission(NamedTuple):
    """A sequence takes a slot in this step."""

    slot: int
    request: Request
    tokens: tuple[int, ...]  # the prompt, and what it generated before a preemption
    # Its pages in the group with no window, or for several such groups a tuple of one from each.
    # Sequences whose lists begin alike can read those pages together.
    pages: tuple[Hashable, ...]
    num_cached_tokens: int


class Chunk(NamedTuple):
    """A run of known tokens to prefill."""

    slot: int
    request: Request
    start: int
    tokens: tuple[int, ...]
    targets: tuple[int, ...]  # the prompt token after each of `tokens`, if any is to be scored
    known: int  # how many tokens its sequence has

    @property
    def samples(self) -> bool:
        """Whether it reaches the end of the known tokens, so that the next one is drawn."""
        return self.start + len(self.tokens) == self.known


class NewPages(NamedTuple):
    """Entries for one slot's page table in one page group, from entry `first` on.

    The number after the last group's stands for the table of recurrent states.
    """

    group: int
    slot: int
    first: int
    pages: tuple[int, ...]


class PageCopy(NamedTuple):
    """A recurrent state to copy before the step: to a snapshot, or from one."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


class Plan(NamedTuple):
    """One row a sequence: first the decodes, then one row for each of `chunks`.

    The host may not have seen a decode's last token yet, nor how many tokens the step before gave
    it. So the device keeps both, and a decode's entry in `starts` is an upper bound.
    """

    slots: Column
    request_ids: Column
    tickets: Column  # of the slots, to tell whether each still holds the same sequence at `commit`
    starts: Column  # the position of the row's first input token
    counts: Column  # input tokens; for a decode, its last token and its drafts
    reserved: Column  # the most tokens that the row may return
    chunks: tuple[Chunk, ...] = ()
    admitted: tuple[Admission, ...] = ()
    new_pages: tuple[NewPages, ...] = ()
    preempted: tuple[int, ...] = ()  # request ids
    steps: int = 1  # decode steps in this launch
    drafts: int = 0  # that the proposer makes for each row, which may verify fewer
    # For each decode, the leading tokens that it holds in the same pages as the row before.
    shared_lens: Int[np.ndarray, " decodes"] | None = None
    replica: int = 0
    copies: tuple[PageCopy, ...] = ()

    @property
    def num_rows(self) -> int:
        return len(self.slots)

    @property
    def num_decodes(self) -> int:
        return len(self.slots) - len(self.chunks)

    @property
    def width(self) -> int:
        """The most tokens that any row may return."""
        return self.steps + self.drafts

    @property
    def num_tokens(self) -> int:
        """The input tokens of one forward pass."""
        return int(self.counts.sum())

    def one_step(self, index: int) -> "Plan":
        """One of the steps of a plan of several, with the rows that go on that far."""
        rows = np.flatnonzero(self.reserved > index)
        shared = self.shared_lens
        if shared is not None:  # two rows share the least that any neighbours between them do
            shared = np.minimum.reduceat(shared[: rows[-1] + 1], np.append(0, rows[:-1] + 1))
        return self.take_rows(rows)._replace(
            starts=self.starts[rows] + index,
            reserved=self.counts[rows],
            new_pages=() if index else self.new_pages,
            steps=1,
            shared_lens=shared,
        )

    def take_rows(self, rows: Column) -> "Plan":
        """This plan with just these rows, in this order. `chunks` is left to the caller."""
        return self._replace(
            slots=self.slots[rows],
            request_ids=self.request_ids[rows],
            tickets=self.tickets[rows],
            starts=self.starts[rows],
            counts=self.counts[rows],
            reserved=self.reserved[rows],
        )
