"""Heads of any size in Triton, whose own sizes are powers of two."""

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
