"""The reference backend of `draw`. Each filter is a cutoff on the logits, found by bisection."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from atom_jax.kernels.draw.params import FAILED, DrawParams, Logits, float_of_rank


def _tempered(logits: Logits, temperature: Float[Array, " rows"]) -> Logits:
    """Log-probabilities relative to the best token's; shifting first avoids overflow."""
    divisor = jnp.where(temperature > 0, temperature, 1)[:, None]
    return (logits - logits.max(-1, keepdims=True)) / divisor


def _highest_cutoff(rows: int, keeps_enough: Callable[[Array], Array]) -> Float[Array, "rows 1"]:
    """Each row's highest cutoff that keeps enough, by bisection on a float's 32 bits.

    It is NaN, which nothing is below, if no cutoff will do.
    """

    def settle(bit: Array, rank: Array) -> Array:
        trial = rank | jnp.uint32(1 << 31) >> bit.astype(jnp.uint32)
        return jnp.where(keeps_enough(float_of_rank(trial)[:, None]), trial, rank)

    return float_of_rank(lax.fori_loop(0, 32, settle, jnp.zeros(rows, jnp.uint32)))[:, None]


def _keep_top_k(logits: Logits, params: DrawParams) -> Logits:
    k = params.top_k
    cutoff = _highest_cutoff(len(k), lambda cutoff: (logits >= cutoff).sum(-1) >= k)
    return jnp.where((k > 0)[:, None] & (logits < cutoff), -jnp.inf, logits)


def _keep_top_p(logits: Logits, params: DrawParams) -> Logits:
    """Apply min-p, then top-p to what is left."""
    odds = jnp.exp(_tempered(logits, params.temperature))
    unlikely = odds < params.min_p[:, None]
    odds = jnp.where(unlikely, 0, odds)
    # The best token's odds are 1, so it passes any top-p.
    wanted = jnp.maximum(params.top_p * odds.sum(-1), 0.5)
    cutoff = _highest_cutoff(
        len(wanted), lambda cutoff: jnp.where(odds >= cutoff, odds, 0).sum(-1) >= wanted
    )
    beyond = (params.top_p < 1)[:, None] & (odds < cutoff)
    return jnp.where(unlikely | beyond, -jnp.inf, logits)


def _if_any(
    wanted: Array, stage: Callable[[Logits, DrawParams], Logits], *inputs: Array | DrawParams
) -> Logits:
    return lax.cond(wanted.any(), stage, lambda logits, params: logits, *inputs)


def filtered(logits: Logits, params: DrawParams) -> Logits:
    """The logits with minus infinity for each token ruled out. Min-p and top-k commute."""
    logits = _if_any(params.top_k > 0, _keep_top_k, logits, params)
    return _if_any((params.top_p < 1) | (params.min_p > 0), _keep_top_p, logits, params)


def _with_noise(logits: Logits, params: DrawParams) -> Logits:
    def noise(key_data: UInt32[Array, " 2"], position: Int[Array, ""]) -> Float[Array, " vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    gumbel = jax.vmap(noise)(jnp.stack([params.key_high, params.key_low], axis=1), params.position)
    return _tempered(logits, params.temperature) + (params.temperature > 0)[:, None] * gumbel


def draw(logits: Logits, params: DrawParams, *, num_tokens: int) -> Int[Array, " rows"]:
    logits = logits[:, :num_tokens]
    usable = (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)
    noisy = _if_any(params.temperature > 0, _with_noise, filtered(logits, params), params)
    return jnp.where(usable, lax.argmax(noisy, 1, jnp.int32), FAILED)
