"""The reference backend of `flash_attention`: an online softmax, which JAX itself differentiates.

Each block of queries, and in it each tile of keys, is recomputed for the gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.backends import target_device
from atom_jax.kernels.packing import KeyTiles, Packing, Tokens
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.sparse_attention import ChosenBlocks

KeysValues = Float[Array, "tokens kv_heads 2 head_dim"]

_EMPTY_MAX = -1e30  # finite, so that a row that has seen no key makes no NaN


class _Softmax(NamedTuple):
    """The online softmax's state. A row's result is `acc / row_sum`."""

    acc: Float[Array, "kv_heads group queries head_dim"]
    row_max: Float[Array, "kv_heads group queries 1"]
    row_sum: Float[Array, "kv_heads group queries 1"]

    def add(self, scores: Array, values: Float[Array, "keys kv_heads head_dim"]) -> "_Softmax":
        row_max = lax.stop_gradient(jnp.maximum(self.row_max, scores.max(-1, keepdims=True)))
        weights, rescale = jnp.exp(scores - row_max), jnp.exp(self.row_max - row_max)
        weighted = _einsum("hgqk,khd->hgqd", weights.astype(values.dtype), values)
        row_sum = self.row_sum * rescale + weights.sum(-1, keepdims=True)
        return _Softmax(self.acc * rescale + weighted, row_max, row_sum)


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None  # and not TF32
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def block_size() -> int:
    """A GPU's loop waits for the host at each tile, so there they are large."""
    return 256 if target_device().platform == "cpu" else 1024


def attend(
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
    chosen: ChosenBlocks | None = None,
    first: Int[Array, ""] | int = 0,
) -> Queries:
    """`flash_attention` in plain JAX. With `chosen`, a token sees only its chosen blocks.

    The queries may be a run of the tokens, which starts at `first`.
    """
    size, variant = min(block_size(), len(queries)), variant.map_heads(lambda x: x[..., None, None])
    tokens = packing.tokens.padded(size)
    blocks = len(tokens.indices) // size
    # The last block of queries is filled up by repeating its last token.
    rows = jnp.minimum(jnp.arange(len(queries) + -len(queries) % size), len(queries) - 1)
    of_queries = tokens.at(first + rows)

    def in_blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(len(padded) // size, size, *x.shape[1:])

    # A weight of zero times another sequence's NaN is NaN. So a value passes its NaN to its key.
    keys, values = jnp.unstack(keys_values, axis=2)
    is_finite = jnp.isfinite(values)
    keys, values = jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
    tiles = jax.tree.map(in_blocks, (keys, values, tokens))

    def attend_block(block: tuple[Queries, Tokens, KeyTiles, ChosenBlocks | None]) -> Queries:
        queries, ours, seen, chosen = block

        def add_tile(state: _Softmax, tile: tuple[Array, Array, Tokens]) -> _Softmax:
            keys, values, theirs = tile
            visible = ours.see(theirs, variant.window)
            if chosen is not None:
                visible &= chosen.include(ours.positions, theirs.positions, packing.longest)
            scores = variant.scores(_einsum("qhgd,khd->hgqk", queries, keys), theirs.positions)
            return state.add(jnp.where(visible, scores, -jnp.inf), values)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add_if_seen(state: _Softmax, nth: tuple[Array, tuple]) -> tuple[_Softmax, None]:
            return lax.cond(
                nth[0] < seen.total, add_tile, lambda state, _: state, state, nth[1]
            ), None

        acc = jnp.zeros(jnp.moveaxis(queries, 0, 2).shape, jnp.float32)
        state = _Softmax(acc, acc[..., :1] + _EMPTY_MAX, acc[..., :1])
        if variant.sinks is not None:  # a sink counts as a key whose value is zero
            row_max = jnp.maximum(state.row_max, lax.stop_gradient(variant.sinks))
            state = _Softmax(acc, row_max, jnp.exp(variant.sinks - row_max))
        if blocks == 1:
            state = add_tile(state, (keys, values, tokens))
        else:
            n = jnp.arange(min(packing.longest // size + 5, blocks))
            ids = jnp.minimum(seen.nth(n), blocks - 1)
            state, _ = lax.scan(add_if_seen, state, (n, jax.tree.map(lambda x: x[ids], tiles)))
        return jnp.moveaxis(state.acc / state.row_sum, 2, 0).astype(queries.dtype)

    seen = KeyTiles.of(of_queries, size, size, variant.window)
    if blocks == 1:
        return attend_block((queries, of_queries, seen, chosen))
    of_queries, chosen = jax.tree.map(in_blocks, (of_queries, chosen))
    each = in_blocks(queries), of_queries, seen, chosen
    attended = lax.map(jax.checkpoint(attend_block, prevent_cse=False), each)
    return attended.reshape(-1, *queries.shape[1:])[: len(queries)]
