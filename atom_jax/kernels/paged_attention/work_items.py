"""Dividing a batch's attention into equal shares, whatever its lengths: split-KV, planned ahead.

Tokens are taken in aligned *query blocks*, whose queries make the rows of one matmul. A *segment*
is the part of a sequence that lies in one query block. A *work item* multiplies a query block by
one tile of a segment's keys and values. All work items are numbered in one list, which is cut
evenly among the *workers*, the kernel's thread blocks.

Each row sees a segment's context up to its *last visible* position. That one number is the causal
mask, keeps sequences apart, and lets all the rows that share a prefix take part in the first
one's work items (cascade attention).
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import RaggedBatch, sum_before
from atom_jax.kernels.paged_attention.stripes import Stripes
from atom_jax.kernels.paged_attention.variant import PerHead

_FAR = 1 << 30
_UNPADDED_GROUP = 16  # groups up to this size are split by a divisor


@dataclasses.dataclass(frozen=True)
class QueryBlock:
    """The rows of one matmul. Row `head * tokens + token` holds that query; the rest are unused.

    A group with more than `heads` query heads is cut into *head sets*, which take a block each.
    """

    rows: int
    heads: int
    tokens: int

    @classmethod
    def fit(cls, rows: int, group: int, token_multiple: int) -> "QueryBlock":
        """The block with as many heads, and then tokens, as fit in `rows`.

        Tokens come in multiples of `token_multiple`. If one token's heads take most of the rows,
        the block has one token, and the heads come in such multiples.
        """
        most_heads = rows // token_multiple
        one_token = group > rows // 2
        if group <= _UNPADDED_GROUP:
            heads = max(n for n in range(1, most_heads + 1) if group % n == 0)
        else:  # each head set reads the pages again, so make as few as can be
            head_sets = math.ceil(group / (rows if one_token else most_heads))
            heads = math.ceil(group / head_sets)
        if one_token:
            return cls(rows, heads + -heads % token_multiple, 1)
        return cls(rows, heads, rows // heads // token_multiple * token_multiple)

    def pad_group(self, x: Float[Array, "*shape"], axis: int) -> Float[Array, "*padded"]:
        """The array with its group, which is on this axis, filled up to whole head sets."""
        widths = [(0, -size % self.heads * (i == axis)) for i, size in enumerate(x.shape)]
        return jnp.pad(x, widths) if x.shape[axis] % self.heads else x

    def by_head_set(self, per_head: PerHead) -> Float[Array, "head_sets heads"]:
        """A number for each query head, regrouped by head set."""
        return self.pad_group(per_head, axis=1).reshape(-1, self.heads)

    def by_row(self, per_head: PerHead | None) -> Float[Array, "head_sets rows"] | None:
        """A number for each query head, repeated for each row that holds that head."""
        if per_head is None:
            return None
        heads = np.minimum(np.arange(self.rows) // self.tokens, self.heads - 1)
        return self.by_head_set(per_head)[:, heads]


class SegmentColumn:
    """The columns of `WorkPlan.segments`."""

    FIRST_ITEM, END_ITEM = 0, 1
    NEXT = 2  # the next segment that has work items
    TILE_OFFSET = 3  # a work item's number plus this is its tile of the context
    PAGE_START = 4
    LENGTH = 5  # of the context, up to the segment's last token
    WINDOW_START = 6  # the first position that its first token sees; only if there is a window


class BlockColumn:
    """The columns of `WorkPlan.blocks`."""

    FIRST_ITEM, END_ITEM, FIRST_WORKER, END_WORKER = range(4)


class WorkPlan(NamedTuple):
    """The tables that tell each worker what to do.

    Worker `w` leaves its partial result for query block `b` in slot `w + b`.
    """

    segments: Int[Array, "segments columns"]
    last_visible: Int[Array, "segments rows"]  # -1 for a row that takes no part
    shares: Int[Array, "workers 5"]  # the fields of `Share`
    blocks: Int[Array, "blocks 4"]


class Share(NamedTuple):
    """One worker's part of the work items."""

    first_item: Array
    end_item: Array
    first_segment: Array
    first_block: Array
    end_block: Array


def _count_up_to(edges: Int[Array, " edges"], values: Int[Array, " values"]) -> Array:
    return (edges <= values[:, None]).sum(1, dtype=jnp.int32)


def _shared_tiles(batch: RaggedBatch, tile: int) -> Int[Array, " seqs"]:
    """How many whole tiles before each sequence's queries the sequence ahead of it also reads."""
    assert batch.shared_lens is not None
    ahead = jnp.pad(batch.context_lens[:-1], (1, 0))
    before_queries = jnp.maximum(batch.context_lens - batch.query_lens, 0)
    return jnp.minimum(batch.shared_lens, jnp.minimum(ahead, before_queries)) // tile


def plan_work(
    batch: RaggedBatch,
    tokens: int,
    block: QueryBlock,
    tile: int,
    workers: int,
    window: int | None,
    stripes: Stripes = Stripes(),  # noqa: B008
) -> WorkPlan:
    """Plan a batch's attention on the device. XLA computes the plan once for all equal layers.

    A sequence with a context of zero is passed over. With a window, `batch.shared_lens` is
    ignored: the sequence ahead may have freed the pages that it once shared.
    With `stripes`, tiles, lengths and windows' starts count the tokens that this device holds.
    """
    span = tile * stripes.ways  # of the positions in one tile
    seqs, blocks, size = len(batch.query_lens), -(-tokens // block.tokens), block.tokens
    starts = batch.query_starts

    # The segment of sequence `s` in block `b` has the number `s + b`. Some numbers go unused.
    numbers = jnp.arange(seqs + blocks, dtype=jnp.int32)
    seq = _count_up_to(jnp.arange(seqs) + starts // size, numbers) - 1
    in_block = numbers - seq
    seq_end = starts[seq] + batch.query_lens[seq]
    first_token = jnp.maximum(starts[seq], in_block * size)
    end_token = jnp.minimum(seq_end, (in_block + 1) * size)
    to_position = batch.context_lens[seq] - seq_end
    live = (first_token < end_token) & (batch.context_lens[seq] > 0)

    # What each row of a segment's block sees, and the tile that the segment starts at.
    token = in_block[:, None] * size + jnp.arange(size)
    follows = token >= end_token[:, None]
    outside = (token < first_token[:, None]) | follows
    last_visible = jnp.where(outside, -1, token + to_position[:, None])
    first_tile = jnp.zeros_like(numbers)
    if window:
        window_start = stripes.held(jnp.maximum(first_token + to_position - window + 1, 0))
        first_tile = window_start // tile
    elif batch.shared_lens is not None and seqs > 1:
        shared = _shared_tiles(batch, span)
        first_tile = jnp.where(first_token > in_block * size, shared[seq], 0)
        # A later token shares what all the sequences from this one to its own have in common.
        # Padding tokens take the zero of a padding sequence, or the one added here.
        later = seq[:, None] + 1 + jnp.arange(min(size, seqs))
        later_starts = jnp.append(starts, starts[-1] + batch.query_lens[-1])
        later_start, later_shared = (
            x.at[later].get(mode="clip")[:, None] for x in (later_starts, jnp.append(shared, 0))
        )
        common = jnp.where(later_start <= token[..., None], later_shared, _FAR // span).min(-1)
        last_visible = jnp.where(follows, common * span - 1, last_visible)
    unused_rows = (0, 0), (0, block.rows - block.heads * size)
    last_visible = jnp.pad(jnp.tile(last_visible, block.heads), unused_rows, constant_values=-1)

    # Number the work items, segment after segment.
    length = stripes.held(end_token + to_position)
    if window and stripes.over:  # a device may hold nothing of a short window
        live &= window_start < length
    item_counts = jnp.where(live, -(-length // tile) - first_tile, 0)
    first_items = sum_before(item_counts, numbers, numbers)
    end_items = first_items + item_counts
    next_segments = _count_up_to(end_items, end_items)
    tile_offsets = first_tile - first_items
    columns = [first_items, end_items, next_segments, tile_offsets, batch.page_starts[seq], length]
    segments = jnp.stack([*columns, window_start] if window else columns, axis=1)

    # Cut them into equal shares.
    block_edges = sum_before(item_counts, in_block, jnp.arange(blocks + 1))
    share_size = jnp.maximum(-(-block_edges[-1] // workers), 1)
    cuts = jnp.minimum(jnp.arange(workers + 1, dtype=jnp.int32) * share_size, block_edges[-1])
    first_segments = _count_up_to(end_items, cuts[:-1])
    last_segments = _count_up_to(end_items, cuts[1:] - 1)
    busy = cuts[:-1] < cuts[1:]
    shares = Share(
        first_item=cuts[:-1],
        end_item=cuts[1:],
        first_segment=first_segments,
        first_block=in_block[first_segments],
        end_block=in_block[last_segments] + 1,
    )
    block_items = block_edges[:-1], block_edges[1:]
    block_workers = block_edges[:-1] // share_size, -(-block_edges[1:] // share_size)
    return WorkPlan(
        segments,
        last_visible,
        shares=jnp.stack(shares, axis=1) * busy[:, None],
        blocks=jnp.stack([*block_items, *block_workers], axis=1)
        * (block_edges[:-1] < block_edges[1:])[:, None],
    )
