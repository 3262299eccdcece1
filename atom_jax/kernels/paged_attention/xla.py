"""The reference backend: flash attention in plain JAX, for any device, dtype and shape.

Loops with run-time bounds walk the live context a tile at a time, so time follows the context and
memory follows the tile. Sequences with one query go several at a time; the others go one at a
time, in blocks of queries.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch

DECODES_AT_ONCE = 8
QUERY_BLOCK = 64
CONTEXT_TILE = 128
_MASKED = -1e30  # finite, so that a row with nothing to see makes no NaN


def attend(
    queries: Queries, pages: Pages, batch: RaggedBatch, *, scale: float, window: int | None
) -> Queries:
    out = _attend_blocks(queries, jnp.zeros_like(queries), pages, batch, scale, window, 1)
    if batch.decode_only:
        return out
    return _attend_blocks(queries, out, pages, batch, scale, window, QUERY_BLOCK)


def _attend_blocks(
    queries: Queries,
    out: Queries,
    pages: Pages,
    batch: RaggedBatch,
    scale: float,
    window: int | None,
    block: int,
) -> Queries:
    """Fill in the sequences of one query if `block` is 1, and otherwise all the longer ones."""
    lens, query_starts = batch.query_lens, batch.query_starts
    at_once = min(DECODES_AT_ONCE, len(lens)) if block == 1 else 1
    blocks = jnp.where(lens == 1 if block == 1 else lens > 1, -(-lens // block), 0)
    block_ends = jnp.cumsum(blocks)

    def visit(index: Array, out: Queries) -> Queries:
        items = index * at_once + jnp.arange(at_once)
        seq = jnp.minimum((block_ends <= items[:, None]).sum(1), len(lens) - 1)
        offsets = (items - block_ends[seq] + blocks[seq])[:, None] * block + jnp.arange(block)
        real = (items < block_ends[-1])[:, None] & (offsets < lens[seq, None])
        positions = jnp.where(real, (batch.context_lens - lens)[seq, None] + offsets, -1)
        rows = jnp.where(real, query_starts[seq, None] + offsets, len(queries))
        q = queries.at[rows].get(mode="clip")
        result = _flash(q, positions, pages, batch.page_ids, batch.page_starts[seq], scale, window)
        return out.at[rows].set(result, mode="drop")

    return lax.fori_loop(0, -(-block_ends[-1] // at_once), visit, out)


def _flash(
    q: Float[Array, "seqs block kv_heads group head_dim"],
    positions: Int[Array, "seqs block"],
    pages: Pages,
    page_ids: Int[Array, " entries"],
    page_starts: Int[Array, " seqs"],
    scale: float,
    window: int | None,
) -> Float[Array, "seqs block kv_heads group head_dim"]:
    """Online softmax over each sequence's tiles. A position of -1 marks a padding query."""
    seqs, block, kv_heads, group, head_dim = q.shape
    page_size = pages.shape[3]
    tile_pages = max(1, CONTEXT_TILE // page_size)
    tile = tile_pages * page_size
    ends = positions.max(1) + 1
    first_tile = jnp.maximum(positions[:, 0] - window + 1, 0) // tile if window else 0 * ends
    q = q.transpose(0, 2, 1, 3, 4).reshape(seqs, kv_heads, block * group, head_dim)
    at = jnp.repeat(positions, group, axis=1)[:, None, :, None]
    head_pages = pages.reshape(-1, page_size, head_dim)
    exact = {"precision": lax.Precision.HIGHEST} if q.dtype == jnp.float32 else {}

    def dot(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32, **exact)

    def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, peak, weight = carry
        tiles = (first_tile + step)[:, None]
        entries = page_starts[:, None] + tiles * tile_pages + jnp.arange(tile_pages)
        ids = page_ids.at[entries].get(mode="clip")
        key_rows = (ids[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]) * 2
        keys, values = (
            head_pages.at[rows].get(mode="clip").reshape(seqs, kv_heads, tile, head_dim)
            for rows in (key_rows, key_rows + 1)
        )
        seen = tiles * tile + jnp.arange(tile)
        # Zero times a stale NaN is NaN, so masking the scores is not enough.
        values = jnp.where((seen < ends[:, None])[:, None, :, None], values, 0)
        visible = seen[:, None, None, :] <= at
        if window:
            visible &= seen[:, None, None, :] > at - window
        scores = jnp.where(visible, dot("shqd,shkd->shqk", q, keys) * scale, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shrink, probs = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        total = total * shrink + dot("shqk,shkd->shqd", probs.astype(values.dtype), values)
        return total, new_peak, weight * shrink + probs.sum(-1, keepdims=True)

    per_row = jnp.zeros((*q.shape[:3], 1), jnp.float32)
    start = jnp.zeros(q.shape, jnp.float32), per_row + _MASKED, per_row
    total, _, weight = lax.fori_loop(0, (-(-ends // tile) - first_tile).max(), visit, start)
    result = (total / weight).astype(q.dtype)
    return result.reshape(seqs, kv_heads, block, group, head_dim).transpose(0, 2, 1, 3, 4)
