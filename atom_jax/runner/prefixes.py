"""Putting the decodes that begin with the same pages side by side, so attention reads them once."""

import bisect

import numpy as np
from jaxtyping import Int

from atom_jax.scheduler import Plan
from atom_jax.scheduler.pages import common_length


class Prefixes:
    """The slots, sorted by the pages that they were admitted with.

    In sorted order, what two lists have in common is the least that any neighbours between them
    have. That holds across the entries of ended sequences too, so these stay until replaced.
    """

    def __init__(self, num_slots: int) -> None:
        self._sorted: list[tuple[tuple[int, ...], int]] = [((), slot) for slot in range(num_slots)]
        self._common = [0] * (num_slots + 1)  # pages, with the entry before
        self._pages: list[tuple[int, ...]] = [()] * num_slots
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None

    def enter(self, slot: int, pages: tuple[int, ...]) -> None:
        entries, common = self._sorted, self._common
        at = bisect.bisect_left(entries, (self._pages[slot], slot))
        del entries[at]
        common[at : at + 2] = [min(common[at : at + 2])]
        at = bisect.bisect_left(entries, (pages, slot))
        sides = (entries[i][0] if 0 <= i < len(entries) else () for i in (at - 1, at))
        common[at : at + 1] = [common_length(pages, side) for side in sides]
        entries.insert(at, (pages, slot))
        self._pages[slot], self._arrays = pages, None

    def arrange(self, plan: Plan) -> tuple[Plan, Int[np.ndarray, " decodes"]]:
        """The plan with its decodes sorted, and the pages that each shares with the one before."""
        first, shared = self.sort(plan.slots[: plan.num_decodes])
        if first is None:
            return plan, shared
        return plan.reordered(np.concatenate([first, np.arange(len(first), plan.num_rows)])), shared

    def sort(
        self, slots: Int[np.ndarray, " decodes"]
    ) -> tuple[Int[np.ndarray, " decodes"] | None, Int[np.ndarray, " decodes"]]:
        """Their order, or `None` if it does not matter, and the shared pages in that order."""
        shared = np.zeros(len(slots), np.int32)
        if len(shared) < 2 or not any(self._common):
            return None, shared
        if self._arrays is None:
            self._arrays = np.argsort([slot for _, slot in self._sorted]), np.array(self._common)
        place_of, common = self._arrays
        places = place_of[slots]
        shared[1:] = np.minimum.reduceat(common, np.sort(places) + 1)[:-1]
        return places.argsort(), shared
