"""What `draw` is given, and the order of floats that its backends search in."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

Logits = Float[Array, "rows vocab"]

FAILED = -1
_SIGN = 1 << 31


class DrawParams(NamedTuple):
    """Each row's sampling parameters.

    A draw depends on the row's key and position alone, so batching cannot change it.
    """

    position: Int[Array, " rows"]  # 0: a padding row, whose result means nothing
    key_high: UInt32[Array, " rows"]
    key_low: UInt32[Array, " rows"]
    temperature: Float[Array, " rows"]  # 0: greedy, and then no filter is set
    top_k: Int[Array, " rows"]  # 0: off
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]


def float_of_rank(rank: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """The float32 of this rank, in increasing order. The lowest and highest ranks are NaNs."""
    bits = jnp.where(rank >= jnp.uint32(_SIGN), rank ^ jnp.uint32(_SIGN), ~rank)
    return lax.bitcast_convert_type(bits, jnp.float32)


def rank_of_float(value: Float[Array, "..."]) -> UInt32[Array, "..."]:
    """The inverse of `float_of_rank`."""
    bits = lax.bitcast_convert_type(value, jnp.uint32)
    return jnp.where(bits >= jnp.uint32(_SIGN), ~bits, bits ^ jnp.uint32(_SIGN))
