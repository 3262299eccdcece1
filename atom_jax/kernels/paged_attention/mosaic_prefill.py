"""The Hopper kernel for steps that are bound by arithmetic, such as prefills.

A work item is one query head of a block of adjacent tokens. It attends each sequence among them in
turn, so queries are read and written where they lie. The kernel is persistent: a worker stays on
its multiprocessor and takes one item in each wave. Its producer warpgroup fetches keys and values,
and each consumer warpgroup attends 64 tokens, by way of `mosaic_flash`.

The results of a head of 512 would not fit a warpgroup's registers. There two consumers are *twins*:
both score the same 64 tokens, and each weighs half of the values' columns.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from atom_jax.kernels import mosaic_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.mosaic_call import ROWS, Ref, Scalar, div, iota, rem, shared_tile
from atom_jax.kernels.paged_attention.layout import (
    WIDE_HEAD,
    WIDEST_HEAD,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
)
from atom_jax.kernels.paged_attention.mosaic_flash import Flash, Pipeline, Segment
from atom_jax.kernels.paged_attention.mosaic_fp8 import Staging
from atom_jax.kernels.paged_attention.mosaic_parts import PagedHead, Tiles, as_subpages, slices
from atom_jax.kernels.paged_attention.variant import AttentionVariant

# A thread's registers, by the number of consumer warpgroups.
_CONSUMER_REGISTERS = {2: 232, 3: 160}
_PRODUCER_REGISTERS = {2: 40, 3: 32}
# The columns of `_blocks_by_cost`.
_BLOCK, _FIRST_SEQ, _END_SEQ = range(3)


class _Buffers(NamedTuple):
    """A worker's shared memory and barriers."""

    queries: Ref  # for each warpgroup, this item's and, if there is room, the next one's
    results: Ref | None  # without room for them, each takes the place of its query
    queries_ready: Ref
    keys: Pipeline
    values: Pipeline
    cleared: Ref
    staging: Staging | None  # for FP8 pages


def _blocks_by_cost(
    batch: RaggedBatch, blocks: int, height: int, fewest: int
) -> Int[Array, "blocks 3"]:
    """Each block of tokens with the sequences that prefill in it, the costliest first."""
    index = jnp.arange(blocks, dtype=jnp.int32)
    edge, starts = index[:, None] * height, batch.query_starts
    ends, seq = starts + batch.query_lens, jnp.arange(len(starts), dtype=jnp.int32)
    inside = (batch.query_lens >= fewest) & (starts < edge + height) & (ends > edge)
    cost = jnp.where(inside, batch.context_lens - jnp.maximum(ends - edge - height, 0), 0).sum(1)
    spans = jnp.where(inside, seq, len(seq)).min(1), jnp.where(inside, seq + 1, 0).max(1)
    # Counting ranks compiles much faster than a sort.
    ahead = (cost > cost[:, None]) | (cost == cost[:, None]) & (index < index[:, None])
    order = jnp.where(ahead.sum(1) == index[:, None], index, 0).sum(1)
    return jnp.stack([index, *spans], axis=1)[order]


def takes_values(head_dim: int, variant: AttentionVariant) -> bool:
    """Whether one consumer, or a pair of twins, can hold a head's results."""
    return head_dim <= WIDEST_HEAD or (variant.value_dim or head_dim) == 2 * WIDEST_HEAD


def prefill(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    variant: AttentionVariant,
    tiles: Tiles,
    fewest: int = 2,
) -> Queries:
    """Attend the sequences of at least `fewest` queries. Padding gets zeros, others garbage."""
    tokens, kv_heads, group, head_dim = queries.shape
    dtype, stages, window = queries.dtype, tiles.prefill_stages, variant.window
    fp8, wide = holds_fp8(pages), head_dim > WIDE_HEAD
    twins = head_dim > WIDEST_HEAD
    value_dim = 2 * WIDEST_HEAD if twins else head_dim
    tile = tiles.prefill_context or (32 if twins else 64 if wide else 128)
    consumers = tiles.prefill_warpgroups or (3 if head_dim <= 64 and not fp8 else 2)
    in_place = fp8 or wide  # whether results overwrite their queries, to save shared memory
    slots = 1 if wide else 2  # for each consumer's queries
    teams = 1 if twins else consumers  # of consumers that have the same queries
    height = teams * ROWS
    heads, blocks = kv_heads * group, pl.cdiv(tokens, height)
    workers = min(multiprocessors(), blocks * heads)
    flat = jnp.pad(queries.reshape(tokens, -1), ((0, -tokens % ROWS), (0, 0)))
    subpages = as_subpages(pages, tile)
    columns = batch.query_starts, batch.query_lens, batch.context_lens, batch.page_starts

    def prefill_attention(q: Ref, subpages: Ref, page_ids: Ref, *rest: Ref) -> None:
        sequences, order, slopes, sinks, out, buffers = rest
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        pipelines = buffers.keys, buffers.values
        team = jnp.int32(0) if twins else warpgroup
        own_columns = pl.ds(warpgroup * WIDEST_HEAD, WIDEST_HEAD) if twins else pl.ds(0, head_dim)

        def wait_for_twin() -> None:
            if twins:
                plgpu.barrier_arrive(buffers.cleared)
                plgpu.barrier_wait(buffers.cleared)

        def item_in(wave: Scalar) -> Scalar:
            """This worker's item. Waves go back and forth, which evens out the falling costs."""
            return wave * workers + lax.select(rem(wave, 2) == 0, worker, workers - 1 - worker)

        whole_waves = jnp.int32(blocks * heads // workers)
        waves = whole_waves + (item_in(whole_waves) < blocks * heads).astype(jnp.int32)

        def for_segments(
            item: Scalar, done: Scalar, work: Callable[[Segment, Scalar], None]
        ) -> Scalar:
            """Call `work` for each segment of an item, with its `Flash.tile_offset`.

            `done` counts the worker's tiles so far, which decides the next one's stage. The new
            count is returned.
            """
            rank = div(item, heads)

            def next_segment(seq: Scalar, done: Scalar) -> Scalar:
                start, count, length, page_start = (sequences[seq, i] for i in range(4))
                first_row = start - order[rank, _BLOCK] * height
                end_row = first_row + count
                position, first = length - end_row, jnp.int32(0)
                if window:
                    first = div(lax.max(position + lax.max(first_row, 0) - window + 1, 0), tile)
                end = div(position + lax.min(end_row, height) + tile - 1, tile)
                segment = Segment(first_row, end_row, position, first, end, page_start, length)
                pl.when(count >= fewest)(lambda: work(segment, done - first))
                return lax.select(count >= fewest, done + end - first, done)

            return lax.fori_loop(order[rank, _FIRST_SEQ], order[rank, _END_SEQ], next_segment, done)

        def fetch_item(wave: Scalar, done: Scalar) -> Scalar:
            kv_head = div(rem(item_in(wave), heads), group)

            def fetch_segment(segment: Segment, tile_offset: Scalar) -> None:
                head = PagedHead(subpages, page_ids, segment.page_start, kv_head, segment.length)

                @pl.loop(segment.first_tile, segment.end_tile)
                def _(index: Scalar) -> None:
                    stage, address = rem(index + tile_offset, stages), head.find(index, tile)
                    for half, (staged, ready, used) in enumerate(pipelines):
                        if staging := buffers.staging:
                            staging.pass_on(half, pipelines[half], index + tile_offset)
                            head.fetch(address, half, *(ref.at[half] for ref in staging))
                        else:
                            plgpu.barrier_wait(used.at[stage])
                            head.fetch(address, half, staged.at[stage], ready.at[stage])

            return for_segments(item_in(wave), done, fetch_segment)

        def first_token(wave: Scalar) -> Scalar:
            return order[div(item_in(wave), heads), _BLOCK] * height + team * ROWS

        def place(wave: Scalar, size: int, columns: pl.Slice) -> tuple[pl.Slice, pl.Slice]:
            """Where a consumer's queries and results lie. Past the end, it reads earlier ones."""
            first = lax.min(first_token(wave), jnp.int32(len(flat) - ROWS))
            first_column = rem(item_in(wave), heads) * size + columns.start
            return pl.ds(first, ROWS), pl.ds(first_column, columns.size)

        def fetch_queries(wave: Scalar) -> None:
            slot = team * slots + rem(wave, slots)
            source = place(wave, head_dim, pl.ds(0, head_dim))
            target, ready = buffers.queries.at[slot], buffers.queries_ready.at[slot]
            wait_for_twin()
            pl.when(warpgroup == team)(lambda: plgpu.copy_gmem_to_smem(q.at[source], target, ready))

        def attend_item(wave: Scalar, done: Scalar) -> Scalar:
            slot = team * slots + rem(wave, slots)
            results = (
                buffers.queries.at[slot, :, own_columns] if in_place else buffers.results.at[team]
            )
            if in_place:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            pl.when(wave + (slots - 1) < waves)(lambda: fetch_queries(wave + (slots - 1)))
            by_head = dataclasses.replace(variant, slopes=slopes, sinks=sinks)
            head_variant = by_head.map_heads(lambda ref: ref[rem(item_in(wave), heads)])
            plgpu.barrier_wait(buffers.queries_ready.at[slot])

            def attend_segment(segment: Segment, tile_offset: Scalar) -> None:
                refs = buffers.queries.at[slot], *pipelines, buffers.cleared
                share = warpgroup, team * ROWS, own_columns
                flash = Flash(*refs, *share, segment, tile_offset, head_variant)
                result = flash.run().astype(dtype)
                row = iota(result.shape, 0) + team * ROWS
                ours = (row >= segment.first_row) & (row < segment.end_row)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                if in_place:  # all but padding, since later sequences still need their queries
                    last = len(batch.query_lens) - 1
                    end = sequences[last, 0] + sequences[last, 1]
                    kept = row < end - order[div(item_in(wave), heads), _BLOCK] * height
                else:
                    kept = row < (tile_offset + segment.first_tile - done) * height  # none at first
                others = jnp.where(kept, results[...], jnp.zeros((), dtype))
                wait_for_twin()  # which may still be reading these queries
                results[...] = jnp.where(ours, result, others)
                if in_place:
                    plgpu.commit_smem()
                wait_for_twin()

            after = for_segments(item_in(wave), done, attend_segment)

            @pl.when(after == done)
            def no_segment() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                results[...] = jnp.zeros(results.shape, dtype)

            plgpu.commit_smem()
            inside = first_token(wave) < len(flat)
            target = out.at[place(wave, value_dim, own_columns)]

            @pl.when(inside)
            def store() -> None:
                for rows in slices(ROWS, 8 if twins else ROWS):  # a copy's source is contiguous
                    plgpu.copy_smem_to_gmem(results.at[rows], target.at[rows])

            return after

        def for_stages(signal: Callable[[Ref], None]) -> None:
            for stage in range(stages):
                signal(buffers.keys.used.at[stage])
                signal(buffers.values.used.at[stage])

        def consume() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS[consumers], action="increase")
            for_stages(plgpu.barrier_arrive)
            if slots > 1:
                fetch_queries(jnp.int32(0))
            lax.fori_loop(0, waves, attend_item, jnp.int32(0))
            plgpu.wait_smem_to_gmem(0)

        def produce() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS[consumers], action="decrease")
            fetched = lax.fori_loop(0, waves, fetch_item, jnp.int32(0))
            if buffers.staging:
                for half, pipeline in enumerate(pipelines):
                    buffers.staging.pass_on(half, pipeline, fetched)
            for_stages(plgpu.barrier_wait)

        lax.cond(warpgroup < consumers, consume, produce)

    copies = tile // subpages.shape[-2]
    pipeline = Pipeline(
        shared_tile((stages, tile, head_dim), dtype),
        plgpu.Barrier(num_arrivals=1 if fp8 else copies, num_barriers=stages),
        plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
    )
    buffers = _Buffers(
        queries=shared_tile((slots * teams, ROWS, head_dim), dtype),
        results=None if in_place else shared_tile((consumers, ROWS, head_dim), dtype),
        queries_ready=plgpu.Barrier(num_barriers=slots * teams),
        keys=pipeline,
        values=pipeline._replace(
            tiles=shared_tile((stages, tile, value_dim), dtype, min(tile, 64))
        ),
        cleared=plgpu.Barrier(num_arrivals=consumers),
        staging=Staging.allocate(tile, head_dim, copies) if fp8 else None,
    )
    tables = jnp.stack(columns, axis=1), _blocks_by_cost(batch, blocks, height, fewest)
    per_head = variant.map_heads(lambda x: x.ravel().astype(jnp.float32))
    out = mosaic_call.kernel(
        prefill_attention,
        out_type=jax.ShapeDtypeStruct((len(flat), heads * value_dim), dtype),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        scratch_types=(buffers,),
    )(flat, subpages, batch.page_ids, *tables, per_head.slopes, per_head.sinks)
    return out[:tokens].reshape(tokens, kv_heads, group, value_dim)[..., : variant.value_dim]
