"""Top-k, min-p and top-p. Each is a cutoff on the logits, found exactly and without a sort.

Tokens that tie with the last one kept are kept too. Min-p and top-k commute, so running top-k
first gives the documented order: min-p, top-k, top-p.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from atom_jax.sampling.controls import Logits, Packed, unpack

_SIGN = 1 << 31


def sampleable(logits: Logits, num_tokens: int) -> Logits:
    """Rule out the ids that only pad the output layer."""
    if num_tokens >= logits.shape[1]:
        return logits
    return jnp.where(jnp.arange(logits.shape[1]) < num_tokens, logits, -jnp.inf)


def tempered(logits: Logits, temperature: Float[Array, " rows"]) -> Logits:
    """Log-probabilities relative to the best token's; shifting first avoids overflow."""
    divisor = jnp.where(temperature > 0, temperature, 1)[:, None]
    return (logits - logits.max(-1, keepdims=True)) / divisor


def _float_of_rank(rank: UInt32[Array, " rows"]) -> Float[Array, " rows"]:
    """The float32 values in increasing order. The lowest and highest ranks are NaNs."""
    bits = jnp.where(rank >= jnp.uint32(_SIGN), rank ^ jnp.uint32(_SIGN), ~rank)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _highest_cutoff(
    rows: int, keeps_enough: Callable[[Float[Array, "rows 1"]], Bool[Array, " rows"]]
) -> Float[Array, "rows 1"]:
    """Bisect on a float's 32 bits. Gives NaN, which nothing is below, if no cutoff will do."""

    def settle(bit: Array, rank: Array) -> Array:
        trial = rank | jnp.uint32(_SIGN) >> bit.astype(jnp.uint32)
        return jnp.where(keeps_enough(_float_of_rank(trial)[:, None]), trial, rank)

    return _float_of_rank(lax.fori_loop(0, 32, settle, jnp.zeros(rows, jnp.uint32)))[:, None]


@functools.partial(jax.jit, static_argnames="num_tokens")
def keep_top_k(logits: Logits, packed: Packed, *, num_tokens: int) -> Logits:
    k, logits = unpack(packed).top_k, sampleable(logits, num_tokens)
    cutoff = _highest_cutoff(len(k), lambda cutoff: (logits >= cutoff).sum(-1) >= k)
    return jnp.where((k > 0)[:, None] & (logits < cutoff), -jnp.inf, logits)


@functools.partial(jax.jit, static_argnames="num_tokens")
def keep_top_p(logits: Logits, packed: Packed, *, num_tokens: int) -> Logits:
    """Min-p, then top-p over what is left."""
    rows, logits = unpack(packed), sampleable(logits, num_tokens)
    odds = jnp.exp(tempered(logits, rows.temperature))
    unlikely = odds < rows.min_p[:, None]
    odds = jnp.where(unlikely, 0, odds)
    # The best token's odds are 1, so it passes any top-p.
    wanted = jnp.maximum(rows.top_p * odds.sum(-1), 0.5)
    cutoff = _highest_cutoff(
        len(wanted), lambda cutoff: jnp.where(odds >= cutoff, odds, 0).sum(-1) >= wanted
    )
    beyond = (rows.top_p < 1)[:, None] & (odds < cutoff)
    return jnp.where(unlikely | beyond, -jnp.inf, logits)
