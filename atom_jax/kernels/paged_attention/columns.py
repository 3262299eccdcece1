"""Heads of any size in Triton, whose own sizes are powers of two."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int


def columns(size: int) -> Int[Array, "1 width"]:
    """Column indices from 0 up to the first power of two that is at least `size`."""
    return jnp.arange(pl.next_power_of_2(size))[None]


def within(size: int, mask: Bool[Array, "*rows 1"] | None = None) -> Array | None:
    """The mask, narrowed to the `columns` that exist."""
    if size.bit_count() == 1:
        return mask
    return columns(size) < size if mask is None else mask & (columns(size) < size)


class Span(NamedTuple):
    """Adjacent columns that a kernel loads at once."""

    start: int
    size: int

    @property
    def padded(self) -> int:
        return pl.next_power_of_2(self.size)

    @property
    def columns(self) -> Int[Array, "1 padded"]:
        return self.start + columns(self.size) if self.start else columns(self.size)


def spans(size: int, may_pad: bool) -> list[Span]:
    """One span of all the columns; or else the largest power of two of them, and the rest."""
    first = size if may_pad else 1 << (size.bit_length() - 1)
    return [Span(0, first)] + [Span(first, size - first)] * (first < size)
