"""The Hopper kernel for steps that are bound by reading pages. Each block is a worker of `visits`.

Its fetches run ahead across the ends of sequences, so short contexts leave no gaps.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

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
from atom_jax.kernels.paged_attention import mosaic_parts as parts
from atom_jax.kernels.paged_attention.alibi import Slopes, alibi_bias
from atom_jax.kernels.paged_attention.layout import (
    WIDE_HEAD,
    WIDENED,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
    saturated,
)
from atom_jax.kernels.paged_attention.merge import merge, partial_types
from atom_jax.kernels.paged_attention.mosaic_fp8 import widen
from atom_jax.kernels.paged_attention.mosaic_parts import Softmax, Tiles
from atom_jax.kernels.paged_attention.visits import (
    END,
    LENGTH,
    NEXT,
    PAGE_START,
    TILE_OFFSET,
    Block,
    plan_visits,
)


class _Buffers(NamedTuple):
    rows: Ref  # a block's queries, and afterwards its results
    keys: Ref
    values: Ref
    rows_ready: Ref
    tile_ready: Ref
    operands: tuple[Ref, ...]  # with FP8 pages: the queries, keys and values as `WIDENED`


def _product(a: Ref, b: Ref, meanwhile: Callable[[], None] = lambda: None) -> Array:
    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a, b)
        meanwhile()
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, b.shape[1]), jnp.float32))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))  # so that large buckets share one trace
def stream(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    slopes: Slopes | None,
    scale: float,
    window: int | None,
    tiles: Tiles,
) -> Queries:
    given_group = queries.shape[2]
    block = Block.fit(ROWS, given_group, tokens_in=8)  # copies move whole 8-row tiles
    queries = block.padded(queries, axis=2)
    tokens, kv_heads, group, head_dim = queries.shape
    dtype, tile, stages = queries.dtype, tiles.context, tiles.stages
    fp8, wide = holds_fp8(pages), head_dim > WIDE_HEAD
    head_sets = kv_heads * group // block.heads
    resident = tiles.workers_per_multiprocessor or (1 if wide else 2)
    workers = max(multiprocessors() * resident // head_sets, 1)
    visits = plan_visits(batch, tokens, block, tile, workers, window)
    pieces = parts.in_pieces(pages, tile)
    copied = 1 if tokens == 1 else min(block.tokens, pl.cdiv(tokens, 8) * 8)
    flat = jnp.pad(queries.reshape(tokens, -1), ((0, -tokens % copied), (0, 0)))
    if block.tokens == 1:  # a block's heads are adjacent rows, so one copy fetches them all
        flat = flat.reshape(-1, head_dim)

    def paged_attention(q: Ref, pieces: Ref, page_ids: Ref, *rest: Ref) -> None:
        segments, reaches, shares, blocks, slopes, partial, log_weights, buffers = rest
        worker, head_set = lax.axis_index("worker"), lax.axis_index("head_set")
        kv_head = div(head_set, group // block.heads)
        begin, end, first_segment, first_block, end_block = (shares[worker, i] for i in range(5))
        if slopes is not None:
            row_slopes = load_by_row(slopes.at[head_set])

        def segment_at(index: Scalar, previous: Scalar) -> Scalar:
            return lax.select(index < segments[previous, END], previous, segments[previous, NEXT])

        def locate(index: Scalar, segment: Scalar) -> tuple[parts.Context, list]:
            start, length = segments[segment, PAGE_START], segments[segment, LENGTH]
            context = parts.Context(pieces, page_ids, start, kv_head, length)
            return context, context.find(index + segments[segment, TILE_OFFSET], tile)

        def fetch(context: parts.Context, found: list, stage: Scalar, half: int) -> None:
            target = (buffers.keys, buffers.values)[half]
            context.fetch(found, half, target.at[stage], buffers.tile_ready.at[stage])

        def fill_pipeline(index: Scalar, segment: Scalar) -> Scalar:
            segment = segment_at(index, segment)
            upcoming = locate(index, segment)
            for half in range(2):
                fetch(*upcoming, index - begin, half)
            return segment

        def visit(index: Scalar, carry: tuple[Scalar, Scalar, Softmax]) -> tuple:
            segment, fetching, state = carry
            stage = rem(index - begin, stages)
            keys, values = buffers.keys.at[stage], buffers.values.at[stage]
            # All that comes from global memory is asked for before the wait, which hides it.
            segment, ahead = segment_at(index, segment), lax.min(index + stages, end - 1)
            fetching = segment_at(ahead, fetching)
            upcoming = locate(ahead, fetching)
            start = (index + segments[segment, TILE_OFFSET]) * tile
            live = segments[segment, LENGTH] - start
            reach = load_by_row(reaches.at[segment]) - start
            plgpu.barrier_wait(buffers.tile_ready.at[stage])

            def refill(half: int) -> None:
                pl.when(index + stages < end)(lambda: fetch(*upcoming, stage, half))

            def unpack(half: int) -> None:
                fetched = (buffers.keys, buffers.values)[half].at[stage]
                widen(fetched, buffers.operands[1 + half], few_registers=wide)
                refill(half)

            if fp8:
                rows, keys, values = buffers.operands
                unpack(0)
                scores = _product(rows, keys.transpose((1, 0)), meanwhile=lambda: unpack(1))
            else:
                scores = _product(buffers.rows, keys.transpose((1, 0)))
                refill(0)
            if slopes is not None:
                seen = start + iota(scores.shape, 1)
                scores += alibi_bias(along_rows(row_slopes, scores.shape), seen)
            behind = along_rows(reach, scores.shape) - iota(scores.shape, 1)
            visible = (behind >= 0) & (behind < window) if window else behind >= 0
            counted, probs = state.take(jnp.where(visible, scores, -jnp.inf), scale)
            state = counted.rescaled(state.total, state.peak)
            pl.when(live < tile)(lambda: parts.zero_stale(values, live))
            probs, totals = probs.astype(values.dtype), []
            for columns in parts.strips(head_dim):
                more = _product(probs, values.at[:, columns] if wide else values)
                if columns.stop == head_dim and not fp8:
                    refill(1)
                # Another sequence's NaN must not reach the rows that take no part.
                more = jnp.where(along_rows(reach, more.shape) >= 0, more, 0)
                total = state.total[:, columns] + more
                # The barrier has a strip added before the next takes its registers.
                totals.append(lax.optimization_barrier(total) if wide else total)
            return segment, fetching, state._replace(total=lax.concatenate(totals, 1))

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

        def attend_block(index: Scalar, cursors: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            span = lax.max(blocks[index, 0], begin), lax.min(blocks[index, 1], end)
            load_queries(index)
            if fp8:  # the first `widen` commits this too
                buffers.operands[0][...] = saturated(buffers.rows[...], WIDENED)
            segment, fetching, state = lax.fori_loop(
                *span, visit, (*cursors, Softmax.empty(head_dim))
            )
            buffers.rows[...] = state.result().astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffers.rows, partial.at[worker + index, head_set])
            log_weight = state.peak + jnp.log(state.weight) * math.log2(math.e)
            log_weights[worker + index, head_set] = log_weight
            plgpu.wait_smem_to_gmem(0)
            return segment, fetching

        fetching = lax.fori_loop(begin, lax.min(begin + stages, end), fill_pipeline, first_segment)
        lax.fori_loop(first_block, end_block, attend_block, (first_segment, fetching))

    shape = stages, tile, head_dim
    staged = plgpu.SMEM(shape, pages.dtype) if fp8 else shared_tile(shape, dtype)
    buffers = _Buffers(
        shared_tile((ROWS, head_dim), dtype),
        staged,
        staged,
        plgpu.Barrier(num_arrivals=1 if block.tokens == 1 else block.heads),
        plgpu.Barrier(num_arrivals=2 * tile // pieces.shape[-2], num_barriers=stages),
        tuple(shared_tile((n, head_dim), WIDENED) for n in (ROWS, tile, tile) if fp8),
    )
    partial, log_weights = mosaic_call.kernel(
        paged_attention,
        out_type=partial_types(workers + len(visits.blocks), head_sets, block, head_dim, dtype),
        grid=(workers, head_sets),
        grid_names=("worker", "head_set"),
        scratch_types=(buffers,),
    )(flat, pieces, batch.page_ids, *visits, block.by_row(slopes))
    return merge(partial, log_weights, visits.blocks, block, queries.shape)[:, :, :given_group]
