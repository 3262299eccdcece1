"""Recurrent states where they lie in the pages, as lines of float32 that a kernel can address."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, unless_dropped
from atom_jax.kernels.recurrence.layout import StateRows, pages_for

Lines = Float[Array, "pages lines_a_page width"]


class StateLines(NamedTuple):
    """A view of one layer's states. Each head's is a run of lines, which may cross pages."""

    lines: Lines
    page_ids: Int[Array, "seqs pages_a_sequence"]
    heads: int
    lines_a_head: int

    @classmethod
    def of(cls, pages: Pages, rows: StateRows, heads: int, size: int, width: int) -> "StateLines":
        """The view of states that have `size` numbers a head. XLA copies nothing for it."""
        by_float = pages.reshape(len(pages), -1, width, 4 // pages.dtype.itemsize)
        lines = lax.bitcast_convert_type(by_float, jnp.float32).reshape(by_float.shape[:-1])
        page_ids = rows.page_ids(jnp.arange(len(rows.active)), pages_for(pages, heads, size))
        return cls(lines, page_ids, heads, size // width)

    def as_pages(self, like: Pages) -> Pages:
        return lax.bitcast_convert_type(self.lines, like.dtype).reshape(like.shape)

    def read(self, start: int, size: int) -> Float[Array, "seqs heads size"]:
        """Each head's `size` numbers from `start` on. Both are multiples of the width."""
        page, line = self._places(start, size)
        return self.lines[page, line].reshape(len(page), self.heads, size)

    def write(
        self, start: int, numbers: Float[Array, "seqs heads size"], wanted: Bool[Array, " seqs"]
    ) -> "StateLines":
        """The states with these numbers from `start` on, in the `wanted` sequences."""
        page, line = self._places(start, numbers.shape[-1])
        places = self.lines.at[unless_dropped(page, wanted[:, None, None], len(self.lines)), line]
        lines = places.set(numbers.reshape(*page.shape, -1), mode="drop", unique_indices=True)
        return self._replace(lines=lines)

    def _places(self, start: int, size: int) -> tuple[Int[Array, "seqs heads lines"], np.ndarray]:
        _, lines_a_page, width = self.lines.shape
        in_head = np.arange(start // width, (start + size) // width)
        line = np.arange(self.heads)[:, None] * self.lines_a_head + in_head
        return self.page_ids[:, line // lines_a_page], line % lines_a_page
