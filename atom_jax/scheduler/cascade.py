"""Cascade attention's order: decodes that begin with the same pages go side by side, so that the
kernel reads those pages once."""

import bisect
from collections.abc import Hashable

import numpy as np
from jaxtyping import Int

from atom_jax.scheduler.pages import common_length
from atom_jax.scheduler.plan import Plan

PageList = tuple[Hashable, ...]  # `Admission.pages`


class CascadeGroups:
    """The slots, sorted by the pages that they were admitted with.

    In sorted order, what two lists have in common is the least that any neighbours between them
    have. That holds across the entries of ended sequences too, so these stay until replaced.
    """

    def __init__(self, num_slots: int) -> None:
        self._sorted: list[tuple[PageList, int]] = [((), slot) for slot in range(num_slots)]
        self._common = [0] * (num_slots + 1)  # pages, with the entry before
        self._pages: list[PageList] = [()] * num_slots
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None

    def enter(self, slot: int, pages: PageList) -> None:
        """Note the pages that a slot's new sequence was admitted with."""
        entries, common = self._sorted, self._common
        at = bisect.bisect_left(entries, (self._pages[slot], slot))
        del entries[at]
        common[at : at + 2] = [min(common[at : at + 2])]
        at = bisect.bisect_left(entries, (pages, slot))
        sides = (entries[i][0] if 0 <= i < len(entries) else () for i in (at - 1, at))
        common[at : at + 1] = [common_length(pages, side) for side in sides]
        entries.insert(at, (pages, slot))
        self._pages[slot], self._arrays = pages, None

    def arrange(self, plan: Plan, page_size: int) -> Plan:
        """The plan with its decodes sorted, and with their `shared_lens`."""
        order, shared = self.sort(plan.slots[: plan.num_decodes])
        if order is None:
            return plan
        rows = np.concatenate([order, np.arange(len(order), plan.num_rows)])
        return plan.take_rows(rows)._replace(shared_lens=shared * page_size)

    def sort(
        self, slots: Int[np.ndarray, " decodes"]
    ) -> tuple[Int[np.ndarray, " decodes"] | None, Int[np.ndarray, " decodes"]]:
        """The slots' order, and the pages that each then shares with the one before.

        The order is `None` if no two sequences share a page.
        """
        shared = np.zeros(len(slots), np.int32)
        if len(shared) < 2 or not any(self._common):
            return None, shared
        if self._arrays is None:
            self._arrays = np.argsort([slot for _, slot in self._sorted]), np.array(self._common)
        place_of, common = self._arrays
        places = place_of[slots]
        shared[1:] = np.minimum.reduceat(common, np.sort(places) + 1)[:-1]
        return places.argsort(), shared
