"""Attention with its whole matrix of weights, the pattern, for a hook to see and change."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries

Pattern = Float[Array, "tokens heads keys"]  # a key's index is its position in the sequence


def attend_through(
    hook: Callable[[Pattern], Pattern],
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
    parts: int,
) -> Queries:
    """Each of a mesh's `parts` of the batch must hold rows of one length, and then padding."""
    (tokens, kv_heads, group, _), length = queries.shape, packing.longest
    used, positions = len(packing.counts) // parts * length, jnp.arange(length)

    def by_row(x: Array) -> Array:
        return x.reshape(parts, -1, *x.shape[1:])[:, :used].reshape(-1, length, *x.shape[1:])

    def by_token(x: Array) -> Array:
        spare = [(0, 0), (0, tokens // parts - used)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x.reshape(parts, used, *x.shape[2:]), spare).reshape(tokens, *x.shape[2:])

    def product(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, *map(jnp.float32, (a, b)), precision=lax.Precision.HIGHEST)

    keys, values = jnp.unstack(by_row(keys_values), axis=3)
    by_head = variant.map_heads(lambda x: x[..., None])
    scores = by_head.scores(product("bqhgd,bkhd->bqhgk", by_row(queries), keys), positions)
    scores = jnp.where(variant.visible(positions[:, None, None, None], positions), scores, -jnp.inf)

    sinks = -jnp.inf if by_head.sinks is None else by_head.sinks
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
    odds = jnp.exp(scores - peak)
    pattern = odds / (odds.sum(-1, keepdims=True) + jnp.exp(sinks - peak))

    pattern = hook(by_token(pattern).reshape(tokens, kv_heads * group, length))
    attended = product("bqhgk,bkhd->bqhgd", by_row(pattern).reshape(scores.shape), values)
    return by_token(attended).astype(queries.dtype)
