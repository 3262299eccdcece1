"""The batch-invariant backend: one kernel for decodes and prompts alike.

A query takes its context in tiles at fixed positions, from the first to the last, and no context is
split. A tile that it cannot see changes no bit. So its result depends neither on the queries beside
it nor on how its prompt was cut. A long context in a small batch pays: it has few blocks.
"""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from atom_jax.kernels.paged_attention.columns import columns, within
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD, Pages, Queries, RaggedBatch
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, LOG2_E, sink_score
from atom_jax.kernels.paged_attention.variant import AttentionVariant, VariantFields
from atom_jax.kernels.triton_call import Ref, load, triton_call

_ROWS = 64  # pairs of a token and a query head, in a block


def attend(
    queries: Queries, pages: Pages, batch: RaggedBatch, **fields: Unpack[VariantFields]
) -> Queries:
    """A program takes a block of one sequence's queries, under one KV head."""
    variant, (tokens, kv_heads, group, head_dim) = AttentionVariant(**fields), queries.shape
    tile, page_size = 32 if head_dim > WIDE_HEAD else 64, pages.shape[3]
    # Each block's sequence, and its first row in that. The spare ones lie past the last one's end.
    needed = -(-batch.query_lens * group // _ROWS)
    most = (
        len(needed) * -(-group // _ROWS)
        if batch.decode_only
        else tokens * group // _ROWS + len(needed)
    )
    ends, blocks = jnp.cumsum(needed), jnp.arange(most)
    seqs = jnp.minimum((ends <= blocks[:, None]).sum(1), len(needed) - 1)
    by_seq = batch.query_starts, batch.query_lens, batch.context_lens, batch.page_starts
    table = jnp.stack(
        [(blocks - (ends - needed)[seqs]) * _ROWS, *(x[seqs] for x in by_seq)], axis=1
    )

    def kernel(q: Ref, pages: Ref, page_ids: Ref, table: Ref, by_head: Ref, out: Ref) -> None:
        kv_head, block = pl.program_id(0), most - 1 - pl.program_id(1)  # the longest first
        first_row, start, count, length, page_start = (table[block, at] for at in range(5))
        row = (first_row + jnp.arange(_ROWS))[:, None]
        offset, head, dims = lax.div(row, group), lax.rem(row, group), columns(head_dim)
        place, is_real = (start + offset, kv_head, head, dims), within(head_dim, offset < count)
        own = by_head.map_heads(lambda ref: ref[kv_head, head])
        position = length - count + offset
        first = jnp.maximum(position.min() - (variant.window or 1 << 30) + 1, 0)
        last = jnp.minimum(position.max(), length - 1)

        def add_tile(queries: Array, number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (acc, row_max, row_sum), positions = state, number * tile + jnp.arange(tile)
            read = positions.clip(first, last)[:, None]  # other slots may hold NaN
            at = page_ids[page_start + lax.div(read, page_size)], kv_head
            keys, values = (
                load(pages.at[*at, half, lax.rem(read, page_size), dims], within(head_dim))
                for half in range(2)
            )
            products = jnp.dot(queries, keys.T, preferred_element_type=jnp.float32)
            scores = own.capped(own.biased(products, positions[None])) * (own.multiplier * LOG2_E)
            scores = jnp.where(own.visible(position, positions[None]), scores, -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(1)[:, None])
            rescale, weights = jnp.exp2(row_max - new_max), jnp.exp2(scores - new_max)
            weighted = jnp.dot(
                weights.astype(values.dtype), values, preferred_element_type=jnp.float32
            )
            return acc * rescale + weighted, new_max, row_sum * rescale + weights.sum(1)[:, None]

        @pl.when(first_row < count * group)
        def _() -> None:
            zeros, ours = jnp.zeros((_ROWS, 1), jnp.float32), load(q.at[place], is_real)
            sums = (
                (zeros + EMPTY_MAX, zeros)
                if own.sinks is None
                else (sink_score(own.sinks), zeros + 1)
            )
            state: tuple[Array, ...] = jnp.zeros(ours.shape, jnp.float32), *sums
            tiles = lax.div(first, tile), lax.div(last, tile) + 1
            acc, _, row_sum = lax.fori_loop(*tiles, lambda *both: add_tile(ours, *both), state)
            plt.store(out.at[place], (acc / row_sum).astype(out.dtype), mask=is_real)

    out_type = jax.ShapeDtypeStruct(queries.shape, queries.dtype)
    call = triton_call(
        kernel, out_type, name="invariant_attention", grid=(kv_heads, most), stages=3
    )
    attended = call(queries, pages, batch.page_ids, table, variant.map_heads(jnp.asarray))
    is_padding = jnp.arange(tokens) >= batch.query_lens.sum()
    return jnp.where(is_padding[:, None, None, None], 0, attended)[..., : variant.value_dim]
