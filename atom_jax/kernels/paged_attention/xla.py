"""The reference backend: flash attention in plain JAX, for any device, dtype and shape.

Loops with run-time bounds walk the live context a tile at a time, so time follows the context and
memory follows the tile. There are three passes, each an online softmax that the next continues:

1. all queries over the pages that all sequences begin with, if the batch hints at sharing;
2. the sequences of one query, several at a time;
3. the longer sequences, a block of queries at a time.
"""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch, as_computed
from atom_jax.kernels.paged_attention.stripes import Stripes
from atom_jax.kernels.paged_attention.variant import AttentionVariant, PerHead, VariantFields

DECODES_AT_ONCE = 8
QUERY_BLOCK = 32
CONTEXT_TILE = 64
_MASKED = -1e30  # finite, so that a row with nothing to see makes no NaN


class _Softmax(NamedTuple):
    """The online softmax's state. A query's result is `acc / row_sum`."""

    acc: Float[Array, "*queries head_dim"]
    row_max: Float[Array, "*queries 1"]
    row_sum: Float[Array, "*queries 1"]

    @classmethod
    def initial(cls, queries: Queries, sinks: PerHead | None) -> "_Softmax":
        """The state before any key. A sink counts as a key whose value is zero."""
        acc = jnp.zeros(queries.shape, jnp.float32)
        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        if sinks is None:
            return cls(acc, row_max=zeros + _MASKED, row_sum=zeros)
        return cls(acc, row_max=jnp.maximum(zeros + sinks[..., None], _MASKED), row_sum=zeros + 1)

    def result(self, dtype: jnp.dtype) -> "_Result":
        lse = jnp.where(self.row_max == _MASKED, -jnp.inf, self.row_max + jnp.log(self.row_sum))
        return _Result((self.acc / self.row_sum).astype(dtype), lse)


class _Result(NamedTuple):
    """The queries' results, and the log-sum-exps by which those of several devices are merged."""

    attended: Queries
    lse: Float[Array, "*queries 1"]


class _Inputs(NamedTuple):
    """What all the passes read."""

    pages: Pages
    batch: RaggedBatch
    variant: AttentionVariant
    stripes: Stripes

    @property
    def tile_pages(self) -> int:
        return max(1, CONTEXT_TILE // self.pages.shape[3])

    @property
    def tile(self) -> int:
        return self.tile_pages * self.pages.shape[3]

    def page_ids(
        self, page_starts: Int[Array, " seqs"], tiles: Int[Array, "*#seqs"]
    ) -> Int[Array, "seqs tile_pages"]:
        """The pages that hold one tile of each sequence."""
        entries = (page_starts + tiles * self.tile_pages)[:, None] + jnp.arange(self.tile_pages)
        return self.batch.page_ids.at[entries].get(mode="clip")

    def read(
        self, ids: Int[Array, "seqs tile_pages"], half: int, dtype: jnp.dtype
    ) -> Float[Array, "seqs kv_heads tile head_dim"]:
        """These pages' keys (`half` 0) or values (1)."""
        _, kv_heads, _, _, head_dim = self.pages.shape
        heads = jnp.arange(kv_heads)[:, None]
        stored = self.pages.at[ids[:, None], heads, jnp.full_like(heads, half)].get(mode="clip")
        return as_computed(stored, dtype).reshape(len(ids), kv_heads, self.tile, head_dim)


def attend(
    queries: Queries, pages: Pages, batch: RaggedBatch, **fields: Unpack[VariantFields]
) -> Queries:
    """Paged attention in plain JAX. The keywords are the fields of an `AttentionVariant`."""
    variant = AttentionVariant(**fields)
    stripes = variant.stripes or Stripes()
    inputs = _Inputs(pages, batch, variant, stripes)
    state = _Softmax.initial(queries, stripes.own_sinks(variant.sinks))
    shared = jnp.int32(0)
    if variant.window is None and len(batch.query_lens) > 1 and batch.shared_lens is not None:
        shared = _count_shared_tiles(inputs)
        last = jnp.full((1, len(queries)), shared * inputs.tile * stripes.ways - 1)
        start = jax.tree.map(lambda x: x[None], state)
        state = _flash(inputs, queries[None], last, batch.page_starts[:1], jnp.int32(0), start)
        state = jax.tree.map(lambda x: x[0], state)
    out = _Result(jnp.zeros_like(queries), jnp.full_like(state.row_max, -jnp.inf))
    out = _attend_blocks(inputs, queries, state, shared, out, 1)
    if not batch.decode_only:
        out = _attend_blocks(inputs, queries, state, shared, out, QUERY_BLOCK)
    return stripes.merge(out.attended[..., : variant.value_dim], out.lse)


def _count_shared_tiles(inputs: _Inputs) -> Int[Array, ""]:
    """How many leading tiles lie before every query, in the same pages for every sequence."""
    batch = inputs.batch
    padding = batch.query_lens == 0
    before = jnp.where(padding, batch.context_lens[0], batch.context_lens - batch.query_lens)
    tiles_before = before.min() // (inputs.tile * inputs.stripes.ways)

    def is_shared(index: Array) -> Array:
        ids = inputs.page_ids(batch.page_starts, index)
        return (index < tiles_before) & ((ids == ids[0]) | padding[:, None]).all()

    return lax.while_loop(is_shared, lambda index: index + 1, jnp.int32(0))


def _attend_blocks(
    inputs: _Inputs,
    queries: Queries,
    state: _Softmax,
    first_tile: Int[Array, ""],
    out: _Result,
    block: int,
) -> _Result:
    """Finish the sequences of one query if `block` is 1, and otherwise all the longer ones."""
    batch = inputs.batch
    lens, query_starts = batch.query_lens, batch.query_starts
    at_once = min(DECODES_AT_ONCE, len(lens)) if block == 1 else 1
    blocks = jnp.where(lens == 1 if block == 1 else lens > 1, -(-lens // block), 0)
    block_ends = jnp.cumsum(blocks)

    def attend_items(index: Array, out: _Result) -> _Result:
        items = index * at_once + jnp.arange(at_once)
        seq = jnp.minimum((block_ends <= items[:, None]).sum(1), len(lens) - 1)
        offsets = (items - block_ends[seq] + blocks[seq])[:, None] * block + jnp.arange(block)
        real = (items < block_ends[-1])[:, None] & (offsets < lens[seq, None])
        positions = jnp.where(real, (batch.context_lens - lens)[seq, None] + offsets, -1)
        rows = jnp.where(real, query_starts[seq, None] + offsets, len(queries))
        q, start = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), (queries, state))
        end = _flash(inputs, q, positions, batch.page_starts[seq], first_tile, start)
        found = end.result(queries.dtype)
        return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), out, found)

    return lax.fori_loop(0, -(-block_ends[-1] // at_once), attend_items, out)


def _flash(
    inputs: _Inputs,
    q: Float[Array, "seqs block kv_heads group head_dim"],
    positions: Int[Array, "seqs block"],
    page_starts: Int[Array, " seqs"],
    first_tile: Int[Array, ""],
    state: _Softmax,
) -> _Softmax:
    """Continue `state` from `first_tile` up to each query's position, which is -1 for padding."""
    seqs, block, kv_heads, group, _ = q.shape
    tile, window, stripes = inputs.tile, inputs.variant.window, inputs.stripes
    last_half = inputs.pages.shape[2] - 1  # a latent is both the key and the value
    ends = stripes.held(positions.max(1) + 1)
    starts = jnp.zeros_like(ends)
    if window:
        starts = stripes.held(jnp.maximum(positions[:, 0] - window + 1, 0))
        first_tile = starts // tile
    first_tiles = jnp.broadcast_to(first_tile, seqs)
    q, state = jax.tree.map(
        lambda x: x.swapaxes(1, 2).reshape(seqs, kv_heads, block * group, -1), (q, state)
    )
    query_positions = jnp.repeat(positions, group, axis=1)[:, None, :, None]
    variant = inputs.variant.map_heads(lambda x: jnp.tile(x, block)[..., None])
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None

    def dot(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

    def attend_tile(step: Array, state: _Softmax) -> _Softmax:
        ids = inputs.page_ids(page_starts, first_tiles + step)
        keys, values = (inputs.read(ids, half, q.dtype) for half in (0, last_half))
        tile_positions = (first_tiles + step)[:, None] * tile + jnp.arange(tile)
        # Zero times a stale NaN is NaN, so masking the scores is not enough.
        live = (starts[:, None] <= tile_positions) & (tile_positions < ends[:, None])
        values = jnp.where(live[:, None, :, None], values, 0)
        key_positions = stripes.positions(tile_positions)[:, None, None, :]
        scores = variant.scores(dot("shqd,shkd->shqk", q, keys), key_positions)
        scores = jnp.where(variant.visible(query_positions, key_positions), scores, _MASKED)
        row_max = jnp.maximum(state.row_max, scores.max(-1, keepdims=True))
        rescale, probs = jnp.exp(state.row_max - row_max), jnp.exp(scores - row_max)
        acc = state.acc * rescale + dot("shqk,shkd->shqd", probs.astype(values.dtype), values)
        return _Softmax(acc, row_max, state.row_sum * rescale + probs.sum(-1, keepdims=True))

    state = lax.fori_loop(0, (-(-ends // tile) - first_tiles).max(), attend_tile, state)
    return jax.tree.map(lambda x: x.reshape(seqs, kv_heads, block, group, -1).swapaxes(1, 2), state)
