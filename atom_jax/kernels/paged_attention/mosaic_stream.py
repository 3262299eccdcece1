"""The Hopper kernel for steps that are bound by reading pages, such as decodes.

Each thread block is a worker of `work_items`. Its fetches run ahead across the ends of sequences,
so short contexts leave no gaps.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from atom_jax.kernels import mosaic_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.mosaic_call import (
    ROWS,
    WGMMA,
    Ref,
    Scalar,
    along_rows,
    div,
    iota,
    load_by_row,
    rem,
    shared_tile,
)
from atom_jax.kernels.paged_attention.layout import (
    WIDE_HEAD,
    WIDENED,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
    saturated,
)
from atom_jax.kernels.paged_attention.mosaic_fp8 import widen
from atom_jax.kernels.paged_attention.mosaic_merge import merge
from atom_jax.kernels.paged_attention.mosaic_parts import (
    LiveRows,
    PagedHead,
    Softmax,
    TileAddress,
    Tiles,
    as_subpages,
    product,
    strips,
)
from atom_jax.kernels.paged_attention.partials import LOG2_E, partial_types
from atom_jax.kernels.paged_attention.variant import AttentionVariant
from atom_jax.kernels.paged_attention.work_items import (
    BlockColumn,
    QueryBlock,
    SegmentColumn,
    Share,
    plan_work,
)


class _Buffers(NamedTuple):
    """A worker's shared memory and barriers."""

    rows: Ref  # a block's queries, and afterwards its results
    keys: Ref
    values: Ref
    rows_ready: Ref
    tile_ready: Ref
    widened: tuple[Ref, ...]  # with FP8 pages: the queries, keys and values as `WIDENED`


class _Cursor(NamedTuple):
    """Where a worker is among the segments."""

    attending: Scalar
    fetching: Scalar  # some work items ahead


@functools.partial(jax.jit, static_argnames="tiles")  # so that large buckets share one trace
def stream(
    queries: Queries, pages: Pages, batch: RaggedBatch, variant: AttentionVariant, tiles: Tiles
) -> Queries:
    """Attend all of a batch's sequences, and merge the workers' partial results."""
    given_group, window = queries.shape[2], variant.window
    block = QueryBlock.fit(ROWS, given_group, token_multiple=8)  # copies move whole 8-row tiles
    queries = block.pad_group(queries, axis=2)
    tokens, kv_heads, group, head_dim = queries.shape
    dtype, tile, stages = queries.dtype, tiles.context, tiles.stages
    fp8, wide = holds_fp8(pages), head_dim > WIDE_HEAD
    head_sets = kv_heads * group // block.heads
    resident = tiles.workers_per_multiprocessor or (1 if wide else 2)
    workers = max(multiprocessors() * resident // head_sets, 1)
    plan = plan_work(batch, tokens, block, tile, workers, window)
    subpages = as_subpages(pages, tile)
    copied = 1 if tokens == 1 else min(block.tokens, pl.cdiv(tokens, 8) * 8)
    flat = jnp.pad(queries.reshape(tokens, -1), ((0, -tokens % copied), (0, 0)))
    if block.tokens == 1:  # a block's heads are adjacent rows, so one copy fetches them all
        flat = flat.reshape(-1, head_dim)

    def paged_attention(q: Ref, subpages: Ref, page_ids: Ref, *rest: Ref) -> None:
        segments, last_visibles, shares, blocks, slopes, partial, lse, buffers = rest
        worker, head_set = lax.axis_index("worker"), lax.axis_index("head_set")
        kv_head = div(head_set, group // block.heads)
        mosaic_call.wait_for_inputs()
        share = Share(*(shares[worker, column] for column in range(shares.shape[1])))
        if slopes is not None:
            row_slopes = load_by_row(slopes.at[head_set])

        def segment_of(item: Scalar, previous: Scalar) -> Scalar:
            """A work item's segment, given that of the item before."""
            goes_on = item < segments[previous, SegmentColumn.END_ITEM]
            return lax.select(goes_on, previous, segments[previous, SegmentColumn.NEXT])

        def locate(item: Scalar, segment: Scalar) -> tuple[PagedHead, TileAddress]:
            page_start = segments[segment, SegmentColumn.PAGE_START]
            length = segments[segment, SegmentColumn.LENGTH]
            head = PagedHead(subpages, page_ids, page_start, kv_head, length)
            return head, head.find(item + segments[segment, SegmentColumn.TILE_OFFSET], tile)

        def fetch(head: PagedHead, address: TileAddress, stage: Scalar, half: int) -> None:
            target = (buffers.keys, buffers.values)[half]
            head.fetch(address, half, target.at[stage], buffers.tile_ready.at[stage])

        def fill_pipeline(item: Scalar, segment: Scalar) -> Scalar:
            segment = segment_of(item, segment)
            upcoming = locate(item, segment)
            for half in range(2):
                fetch(*upcoming, item - share.first_item, half)
            return segment

        def attend_item(item: Scalar, carry: tuple[_Cursor, Softmax]) -> tuple[_Cursor, Softmax]:
            cursor, state = carry
            stage = rem(item - share.first_item, stages)
            keys, values = buffers.keys.at[stage], buffers.values.at[stage]
            # All that comes from global memory is asked for before the wait, which hides it.
            segment = segment_of(item, cursor.attending)
            item_ahead = lax.min(item + stages, share.end_item - 1)
            cursor = _Cursor(segment, segment_of(item_ahead, cursor.fetching))
            upcoming = locate(item_ahead, cursor.fetching)
            start = (item + segments[segment, SegmentColumn.TILE_OFFSET]) * tile
            live = LiveRows(end=segments[segment, SegmentColumn.LENGTH] - start)
            if window:
                live = live._replace(first=segments[segment, SegmentColumn.WINDOW_START] - start)
            last_visible = load_by_row(last_visibles.at[segment]) - start
            plgpu.barrier_wait(buffers.tile_ready.at[stage])

            def refill(half: int) -> None:
                pl.when(item + stages < share.end_item)(lambda: fetch(*upcoming, stage, half))

            def widen_and_refill(half: int) -> None:
                fetched = (buffers.keys, buffers.values)[half].at[stage]
                widen(fetched, buffers.widened[1 + half], few_registers=wide)
                refill(half)

            if fp8:
                rows, keys, values = buffers.widened
                widen_and_refill(0)
                scores = product(rows, keys.transpose((1, 0)), lambda: widen_and_refill(1))
            else:
                scores = product(buffers.rows, keys.transpose((1, 0)))
                refill(0)
            if slopes is not None:
                positions = start + iota(scores.shape, 1)
                by_row = dataclasses.replace(variant, slopes=along_rows(row_slopes, scores.shape))
                scores = by_row.biased(scores, positions)
            distance = along_rows(last_visible, scores.shape) - iota(scores.shape, 1)
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            scores = jnp.where(visible, variant.capped(scores), -jnp.inf)
            counted, probs = state.update(scores, variant.multiplier)
            state = counted.rescaled(state.acc, state.row_max)

            pl.when(live.leave_out_some(tile))(lambda: live.zero_the_rest(values))
            probs, accs = probs.astype(values.dtype), []
            for columns in strips(head_dim):
                weighted = product(probs, values.at[:, columns] if wide else values)
                if columns.stop == head_dim and not fp8:
                    refill(1)
                # Another sequence's NaN must not reach the rows that take no part.
                weighted = jnp.where(along_rows(last_visible, weighted.shape) >= 0, weighted, 0)
                acc = state.acc[:, columns] + weighted
                # The barrier has a strip added before the next takes its registers.
                accs.append(lax.optimization_barrier(acc) if wide else acc)
            return cursor, state._replace(acc=lax.concatenate(accs, 1))

        def load_queries(index: Scalar) -> None:
            if block.tokens == 1:
                source = q.at[pl.ds((index * head_sets + head_set) * block.heads, block.heads)]
                plgpu.copy_gmem_to_smem(source, buffers.rows.at[: block.heads], buffers.rows_ready)
                plgpu.barrier_wait(buffers.rows_ready)
                return
            heads = [
                pl.ds((head_set * block.heads + i) * head_dim, head_dim) for i in range(block.heads)
            ]
            if tokens > 1:
                for i, head in enumerate(heads):
                    source = q.at[pl.ds(index * block.tokens, copied), head]
                    target = buffers.rows.at[pl.ds(i * block.tokens, copied)]
                    plgpu.copy_gmem_to_smem(source, target, buffers.rows_ready)
                plgpu.barrier_wait(buffers.rows_ready)
                return
            # One token is too few to copy, and padding it would be a kernel more.
            rows = jnp.zeros((ROWS, head_dim), dtype)
            for i, head in enumerate(heads):
                query = plgpu.load(q.at[0, head], layout=WGMMA.reduce(0), optimized=False)
                query = lax.broadcast_in_dim(query, rows.shape, [1])
                rows = jnp.where(iota(rows.shape, 0) == i * block.tokens, query, rows)
            buffers.rows[...] = rows
            plgpu.commit_smem()

        def attend_block(index: Scalar, cursor: _Cursor) -> _Cursor:
            first = lax.max(blocks[index, BlockColumn.FIRST_ITEM], share.first_item)
            end = lax.min(blocks[index, BlockColumn.END_ITEM], share.end_item)
            load_queries(index)
            if fp8:  # the first `widen` commits this too
                buffers.widened[0][...] = saturated(buffers.rows[...], WIDENED)
            empty = Softmax.initial(head_dim)  # `merge` counts the sinks
            cursor, state = lax.fori_loop(first, end, attend_item, (cursor, empty))
            buffers.rows[...] = state.result().astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffers.rows, partial.at[worker + index, head_set])
            lse[worker + index, head_set] = state.row_max + jnp.log(state.row_sum) * LOG2_E
            plgpu.wait_smem_to_gmem(0)
            return cursor

        filled = lax.min(share.first_item + stages, share.end_item)
        fetching = lax.fori_loop(share.first_item, filled, fill_pipeline, share.first_segment)
        cursor = _Cursor(share.first_segment, fetching)
        lax.fori_loop(share.first_block, share.end_block, attend_block, cursor)

    shape = stages, tile, head_dim
    staged = plgpu.SMEM(shape, pages.dtype) if fp8 else shared_tile(shape, dtype)
    buffers = _Buffers(
        rows=shared_tile((ROWS, head_dim), dtype),
        keys=staged,
        values=staged,
        rows_ready=plgpu.Barrier(num_arrivals=1 if block.tokens == 1 else block.heads),
        tile_ready=plgpu.Barrier(num_arrivals=2 * tile // subpages.shape[-2], num_barriers=stages),
        widened=tuple(shared_tile((n, head_dim), WIDENED) for n in (ROWS, tile, tile) if fp8),
    )
    partial, lse = mosaic_call.kernel(
        paged_attention,
        out_type=partial_types(workers + len(plan.blocks), head_sets, block, head_dim, dtype),
        grid=(workers, head_sets),
        grid_names=("worker", "head_set"),
        scratch_types=(buffers,),
    )(flat, subpages, batch.page_ids, *plan, block.by_row(variant.slopes))
    merged = merge(partial, lse, plan.blocks, block, queries.shape, variant.sinks)
    return merged[:, :, :given_group, : variant.value_dim]
