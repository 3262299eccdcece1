"""The Hopper kernel for steps that are bound by arithmetic.

An item is one query head of adjacent tokens. It visits each sequence among them, so queries are
read and written where they lie. A block stays on its multiprocessor and works through many items:
one warpgroup fetches, and each of the others attends 64 tokens, by way of `mosaic_flash`.
"""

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
from atom_jax.kernels.mosaic_call import (
    ROWS,
    Ref,
    Scalar,
    div,
    iota,
    rem,
    shared_tile,
)
from atom_jax.kernels.paged_attention import mosaic_parts as parts
from atom_jax.kernels.paged_attention.alibi import Slopes
from atom_jax.kernels.paged_attention.layout import (
    WIDE_HEAD,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
)
from atom_jax.kernels.paged_attention.mosaic_flash import Flash, Segment, Stream
from atom_jax.kernels.paged_attention.mosaic_fp8 import Landing
from atom_jax.kernels.paged_attention.mosaic_parts import Tiles

# By the number that attend: the registers of each of them, and of the one that fetches.
_REGISTERS = {2: (232, 40), 3: (160, 32)}


class _Buffers(NamedTuple):
    queries: Ref  # for each warpgroup, this item's and, if there is room, the next one's
    results: Ref | None  # without room for them, each takes the place of its query
    queries_ready: Ref
    keys: Stream
    values: Stream
    cleared: Ref
    landing: Landing | None  # for FP8 pages


def _by_cost(batch: RaggedBatch, blocks: int, height: int) -> Int[Array, "blocks 3"]:
    """Each block of tokens with its first and end sequence, the costliest first."""
    index = jnp.arange(blocks, dtype=jnp.int32)
    edge, starts = index[:, None] * height, batch.query_starts
    ends, seq = starts + batch.query_lens, jnp.arange(len(starts), dtype=jnp.int32)
    inside = (batch.query_lens > 1) & (starts < edge + height) & (ends > edge)
    cost = jnp.where(inside, batch.context_lens - jnp.maximum(ends - edge - height, 0), 0).sum(1)
    spans = jnp.where(inside, seq, len(seq)).min(1), jnp.where(inside, seq + 1, 0).max(1)
    # Counting ranks compiles much faster than a sort.
    ahead = (cost > cost[:, None]) | (cost == cost[:, None]) & (index < index[:, None])
    order = jnp.where(ahead.sum(1) == index[:, None], index, 0).sum(1)
    return jnp.stack([index, *spans], axis=1)[order]


def prefill(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    slopes: Slopes | None,
    scale: float,
    window: int | None,
    tiles: Tiles,
) -> Queries:
    """Attend the sequences of more than one query. Padding gives zeros, and decodes anything."""
    tokens, kv_heads, group, head_dim = queries.shape
    dtype, stages = queries.dtype, tiles.prefill_stages
    fp8, wide = holds_fp8(pages), head_dim > WIDE_HEAD
    tile = tiles.prefill_context or (64 if wide else 128)
    attending = tiles.prefill_warpgroups or (3 if head_dim <= 64 and not fp8 else 2)
    in_place, slots = fp8 or wide, 1 if wide else 2
    height = attending * ROWS
    heads, blocks = kv_heads * group, pl.cdiv(tokens, height)
    workers = min(multiprocessors(), blocks * heads)
    flat = jnp.pad(queries.reshape(tokens, -1), ((0, -tokens % ROWS), (0, 0)))
    pieces = parts.in_pieces(pages, tile)
    columns = batch.query_starts, batch.query_lens, batch.context_lens, batch.page_starts

    def prefill_attention(q: Ref, pieces: Ref, page_ids: Ref, *rest: Ref) -> None:
        sequences, order, slopes, out, buffers = rest
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        streams = buffers.keys, buffers.values

        def item_in(lap: Scalar) -> Scalar:
            """Laps go back and forth over the workers, which evens out the falling costs."""
            return lap * workers + lax.select(rem(lap, 2) == 0, worker, workers - 1 - worker)

        whole_laps = jnp.int32(blocks * heads // workers)
        laps = whole_laps + (item_in(whole_laps) < blocks * heads).astype(jnp.int32)

        def for_segments(
            item: Scalar, done: Scalar, work: Callable[[Segment, Scalar], None]
        ) -> Scalar:
            """`done` counts the block's tiles so far, which decides the stage of the next."""
            rank = div(item, heads)

            def one(seq: Scalar, done: Scalar) -> Scalar:
                start, count, length, page_start = (sequences[seq, i] for i in range(4))
                first_row = start - order[rank, 0] * height
                end_row = first_row + count
                position, first = length - end_row, jnp.int32(0)
                if window:
                    first = div(lax.max(position + lax.max(first_row, 0) - window + 1, 0), tile)
                end = div(position + lax.min(end_row, height) + tile - 1, tile)
                segment = Segment(first_row, end_row, position, first, end, page_start, length)
                pl.when(count > 1)(lambda: work(segment, done - first))
                return lax.select(count > 1, done + end - first, done)

            return lax.fori_loop(order[rank, 1], order[rank, 2], one, done)

        def fetch_item(lap: Scalar, done: Scalar) -> Scalar:
            kv_head = div(rem(item_in(lap), heads), group)

            def fetch_segment(segment: Segment, offset: Scalar) -> None:
                context = parts.Context(
                    pieces, page_ids, segment.page_start, kv_head, segment.length
                )

                @pl.loop(segment.first_tile, segment.end_tile)
                def _(index: Scalar) -> None:
                    stage, found = rem(index + offset, stages), context.find(index, tile)
                    for half, (staged, ready, used) in enumerate(streams):
                        if landing := buffers.landing:
                            landing.pass_on(half, streams[half], index + offset)
                            context.fetch(found, half, *(ref.at[half] for ref in landing))
                        else:
                            plgpu.barrier_wait(used.at[stage])
                            context.fetch(found, half, staged.at[stage], ready.at[stage])

            return for_segments(item_in(lap), done, fetch_segment)

        def first_token(lap: Scalar) -> Scalar:
            return order[div(item_in(lap), heads), 0] * height + warpgroup * ROWS

        def place(lap: Scalar) -> tuple[pl.Slice, pl.Slice]:
            """A warpgroup past the last token reads earlier ones, and writes nothing."""
            first = lax.min(first_token(lap), jnp.int32(len(flat) - ROWS))
            return pl.ds(first, ROWS), pl.ds(rem(item_in(lap), heads) * head_dim, head_dim)

        def fetch_queries(lap: Scalar) -> None:
            slot = warpgroup * slots + rem(lap, slots)
            ready = buffers.queries_ready.at[slot]
            plgpu.copy_gmem_to_smem(q.at[place(lap)], buffers.queries.at[slot], ready)

        def attend_item(lap: Scalar, done: Scalar) -> Scalar:
            slot = warpgroup * slots + rem(lap, slots)
            results = buffers.queries.at[slot] if in_place else buffers.results.at[warpgroup]
            if in_place:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            pl.when(lap + (slots - 1) < laps)(lambda: fetch_queries(lap + (slots - 1)))
            slope = None if slopes is None else slopes[rem(item_in(lap), heads)]
            plgpu.barrier_wait(buffers.queries_ready.at[slot])

            def keep(segment: Segment, offset: Scalar) -> None:
                refs = buffers.queries.at[slot], *streams, buffers.cleared
                flash = Flash(*refs, warpgroup, segment, offset, scale, window, slope)
                result = flash.run().astype(dtype)
                row = iota(result.shape, 0) + warpgroup * ROWS
                ours = (row >= segment.first_row) & (row < segment.end_row)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                if in_place:  # all but padding, since later sequences still need their queries
                    last = len(batch.query_lens) - 1
                    end = sequences[last, 0] + sequences[last, 1]
                    kept = row < end - order[div(item_in(lap), heads), 0] * height
                else:
                    kept = row < (offset + segment.first_tile - done) * height  # none at first
                others = jnp.where(kept, results[...], jnp.zeros((), dtype))
                results[...] = jnp.where(ours, result, others)
                if in_place:
                    plgpu.commit_smem()

            after = for_segments(item_in(lap), done, keep)

            @pl.when(after == done)
            def no_segment() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                results[...] = jnp.zeros(results.shape, dtype)

            plgpu.commit_smem()
            inside = first_token(lap) < len(flat)
            pl.when(inside)(lambda: plgpu.copy_smem_to_gmem(results, out.at[place(lap)]))
            return after

        def for_stages(signal: Callable[[Ref], None]) -> None:
            for stage in range(stages):
                signal(buffers.keys.used.at[stage])
                signal(buffers.values.used.at[stage])

        def compute() -> None:
            plgpu.set_max_registers(_REGISTERS[attending][0], action="increase")
            for_stages(plgpu.barrier_arrive)
            if slots > 1:
                fetch_queries(jnp.int32(0))
            lax.fori_loop(0, laps, attend_item, jnp.int32(0))
            plgpu.wait_smem_to_gmem(0)

        def fetch() -> None:
            plgpu.set_max_registers(_REGISTERS[attending][1], action="decrease")
            fetched = lax.fori_loop(0, laps, fetch_item, jnp.int32(0))
            if buffers.landing:
                for half, stream in enumerate(streams):
                    buffers.landing.pass_on(half, stream, fetched)
            for_stages(plgpu.barrier_wait)

        lax.cond(warpgroup < attending, compute, fetch)

    copies = tile // pieces.shape[-2]
    stream = Stream(
        shared_tile((stages, tile, head_dim), dtype),
        plgpu.Barrier(num_arrivals=1 if fp8 else copies, num_barriers=stages),
        plgpu.Barrier(num_arrivals=attending, num_barriers=stages),
    )
    buffers = _Buffers(
        shared_tile((slots * attending, ROWS, head_dim), dtype),
        None if in_place else shared_tile((attending, ROWS, head_dim), dtype),
        plgpu.Barrier(num_barriers=slots * attending),
        stream,
        stream,
        plgpu.Barrier(num_arrivals=attending),
        Landing.allocate(tile, head_dim, copies) if fp8 else None,
    )
    tables = jnp.stack(columns, axis=1), _by_cost(batch, blocks, height)
    out = mosaic_call.kernel(
        prefill_attention,
        out_type=jax.ShapeDtypeStruct(flat.shape, dtype),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=attending + 1,
        thread_name="warpgroup",
        scratch_types=(buffers,),
    )(flat, pieces, batch.page_ids, *tables, None if slopes is None else slopes.ravel())
    return out[:tokens].reshape(queries.shape)
