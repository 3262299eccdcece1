"""The private working copy in which a transition of the scheduler makes the next state."""

import itertools

import numpy as np
from jaxtyping import Int

from atom_jax.scheduler import page_groups
from atom_jax.scheduler.pages import extend_hashes
from atom_jax.scheduler.plan import NewPages, PageCopy
from atom_jax.scheduler.queue import Sequence
from atom_jax.scheduler.state import BLOCK, Lengths, Running, State
from atom_jax.scheduler.step_size import demand_of


class StateBuilder:
    """A state being edited. Only what has one entry a slot is copied; the rest is shared."""

    def __init__(self, state: State) -> None:
        self.config = state.config
        self.pool = state.pool
        self.waiting = state.waiting
        self.running = list(state.running)
        self.table = state.table.copy()
        self.lengths = Lengths(*self.table)
        self.recent = state.recent.copy()
        self.last_id = state.last_id
        self.last_ticket = state.last_ticket
        self.epoch = state.epoch
        self.demand = state.demand
        self.acceptance = state.acceptance
        self.new_pages: list[NewPages] = []  # what the device's page tables must be told
        self.copies: list[PageCopy] = []

    def build(self) -> State:
        self.table.flags.writeable = self.recent.flags.writeable = False
        return State(
            config=self.config,
            pool=self.pool,
            waiting=self.waiting,
            running=tuple(self.running),
            table=self.table,
            recent=self.recent,
            last_id=self.last_id,
            last_ticket=self.last_ticket,
            epoch=self.epoch,
            demand=self.demand,
            acceptance=self.acceptance,
        )

    def at(self, slot: int) -> Running:
        """The sequence in a slot that is known to be taken."""
        running = self.running[slot]
        assert running is not None
        return running

    def grow(self, slot: int, tokens: int) -> None:
        """Give a slot the pages that it lacks for this many tokens, in every group."""
        running, wanted, grown = self.at(slot), self.config.pages_for(tokens), []
        for group, held in enumerate(running.held):
            if held.end < wanted:
                self.pool, pages = self.pool.allocate(wanted - held.end)
                self.new_pages.append(NewPages(group, slot, held.end, pages))
                held = page_groups.HeldPages(
                    held.pages + pages, held.first, held.borrowed, held.published
                )
            grown.append(held)
        self.running[slot] = running._replace(held=tuple(grown))
        self.lengths.capacity[slot] = max(
            self.lengths.capacity[slot], wanted * self.config.page_size
        )

    def free_behind_windows(self, slot: int) -> None:
        """Give up the slot's pages that no query of a later step can see."""
        running, lengths, kept = self.at(slot), self.lengths, []
        # For a decode only the committed tokens are certain: a step may return fewer than planned.
        committed = lengths.given[slot] + lengths.generated[slot] - 1
        position = int(min(lengths.scheduled[slot], committed))
        for held, window in zip(running.held, self.config.windows, strict=True):
            first = page_groups.first_page_needed(position, window, self.config.page_size)
            if (count := first - held.first) > 0:
                self.pool = self.pool.release(held.pages[:count])
                held = page_groups.HeldPages(held.pages[count:], first)
            kept.append(held)
        self.running[slot] = running._replace(held=tuple(kept))

    def append(self, slots: Int[np.ndarray, " rows"], tokens: Int[np.ndarray, " rows"]) -> None:
        """Add a generated token to each slot. Only a row that fills a block costs Python time."""
        column = self.lengths.generated[slots] % BLOCK
        self.recent[slots, column] = tokens
        self.lengths.generated[slots] += 1
        for slot in slots[column == BLOCK - 1].tolist():
            running = self.at(slot)
            blocks = running.blocks.push_front(self.recent[slot].tolist())
            self.running[slot] = running._replace(blocks=blocks)

    def preempt(self, slot: int) -> int:
        """Queue a running sequence again, to be recomputed. Returns its request's id.

        A token that is still on the device is lost, and drawn again.
        """
        sequence = self._vacate(slot)
        self.waiting = self.waiting.push(sequence)
        return sequence.request.id

    def end(self, slot: int) -> int:
        """Let go of a sequence that has finished. Returns its request's id."""
        request = self._vacate(slot).request
        self.demand -= demand_of(request, self.config)
        return request.id

    def _vacate(self, slot: int) -> Sequence:
        """Free a slot. Returns its sequence with all committed tokens, from which it can resume.

        Its generated pages are published here and not as they fill, so that decoding hashes
        nothing: another prompt seldom holds an answer that is not finished yet.
        """
        running, size = self.at(slot), self.config.page_size
        sequence = running.sequence
        latest = self.recent[slot, : self.lengths.generated[slot] % BLOCK].tolist()
        tokens = (*sequence.tokens, *itertools.chain(*reversed(list(running.blocks))), *latest)
        hashes = sequence.hashes
        if self.config.enable_prefix_caching:
            hashes = extend_hashes(hashes, tokens, size, sequence.salt)
        # The last token that was drawn may never have been read.
        read = max(len(tokens) - 1, len(sequence.tokens))
        written = int(min(self.lengths.scheduled[slot], read)) // size
        for group, held in enumerate(running.held):
            # The prompt's too: a page kept private as a duplicate may have outlived its twin.
            self.pool = page_groups.publish(self.pool, held, group, hashes, held.published, written)
            self.pool = self.pool.release(held.pages, held.borrowed, held.published)
        if running.state_pages:
            self.pool = self.pool.release(running.state_pages)
        self.table[:, slot] = 0
        self.running[slot] = None
        return sequence._replace(tokens=tokens, hashes=hashes)
