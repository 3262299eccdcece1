"""The inner loop that both Hopper kernels share: 64 query rows against one sequence's pages."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

ROWS = 64  # the height of a wgmma
MASKED = -1e30  # finite, so that a row with nothing to see makes no NaN
WGMMA = plgpu.Layout.WGMMA

Ref = Any
Scalar = Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the kernels' speed but not their result."""

    context: int = 64  # tokens fetched and multiplied at a time
    stages: int = 2  # tiles in flight
    decode_blocks: int = 264  # split contexts until there are this many blocks: two for each SM
    max_splits: int = 32


class Buffers(NamedTuple):
    """A block's shared memory. Each fetch signals a barrier once for each piece of a page."""

    queries: Ref
    keys: Ref
    values: Ref
    queries_ready: Ref
    keys_ready: Ref
    values_ready: Ref


def shared_tile(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the swizzled layout that the tensor cores read."""
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def in_pieces(pages: Array, tiles: Tiles) -> Float[Array, "pages kv_heads 2 pieces piece head_dim"]:
    """View pages in pieces that divide a tile; one copy fetches one piece."""
    *leading, page_size, head_dim = pages.shape
    return pages.reshape(*leading, -1, math.gcd(page_size, tiles.context), head_dim)


def buffer_types(pieces: Array, tiles: Tiles) -> Buffers:
    *_, piece, head_dim = pieces.shape
    staged = shared_tile((tiles.stages, tiles.context, head_dim), pieces.dtype)
    ready = plgpu.Barrier(num_arrivals=tiles.context // piece, num_barriers=tiles.stages)
    queries = shared_tile((ROWS, head_dim), pieces.dtype)
    return Buffers(queries, staged, staged, plgpu.Barrier(), ready, ready)


def div(a: Any, b: int) -> Any:
    """For operands that are not negative; `//` would spend instructions on the sign."""
    return lax.div(a, jnp.int32(b))


def rem(a: Any, b: int) -> Any:
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, int], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def _along_rows(column: Float[Array, " rows"], like: Array) -> Float[Array, "rows columns"]:
    return lax.broadcast_in_dim(column, like.shape, [0])


class Context(NamedTuple):
    """One KV head of one sequence."""

    pieces: Ref
    page_ids: Ref
    page_start: Scalar
    head: Scalar
    length: Scalar  # nothing from here on is read


def flash(
    buffers: Buffers,
    context: Context,
    first_tile: Scalar,
    end_tile: Scalar,
    *,
    position: Scalar,
    rows_advance: bool,
    scale: float,
    window: int | None,
    before_first_tile: Any = lambda: None,
) -> tuple[Float[Array, "rows head_dim"], Float[Array, " rows"]]:
    """Attend `buffers.queries` to a range of tiles. Returns the result and its log-sum-exp.

    Row 0 is at `position`. The others follow it one by one if `rows_advance`, or else share it.
    `before_first_tile` runs once the first fetches are under way.
    """
    stages, tile, head_dim = buffers.keys.shape
    *_, page_pieces, piece, _ = context.pieces.shape
    dtype = buffers.keys.dtype
    last_piece = div(jnp.maximum(context.length - 1, 0), piece)

    def fetch(index: Scalar, stage: Any) -> None:
        # Past the end, the last piece is fetched again: the barriers expect a whole tile.
        count = tile // piece
        wanted = [jnp.minimum(index * count + i, last_piece) for i in range(count)]
        pages = [context.page_ids[context.page_start + div(at, page_pieces)] for at in wanted]
        for half, (target, ready) in enumerate(
            [(buffers.keys, buffers.keys_ready), (buffers.values, buffers.values_ready)]
        ):
            for i, (page, at) in enumerate(zip(pages, wanted, strict=True)):
                plgpu.copy_gmem_to_smem(
                    context.pieces.at[page, context.head, half, rem(at, page_pieces)],
                    target.at[stage, pl.ds(i * piece, piece)],
                    ready.at[stage],
                )

    @pl.loop(0, jnp.minimum(stages, end_tile - first_tile))
    def fill_pipeline(stage: Scalar) -> None:
        fetch(first_tile + stage, stage)

    before_first_tile()

    def visit(index: Scalar, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, peak, weight = carry
        stage = rem(index - first_tile, stages)

        def query_key(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, buffers.queries, buffers.keys.at[stage].transpose((1, 0)))
            return accumulator[...]

        plgpu.barrier_wait(buffers.keys_ready.at[stage])
        scores = pl.run_scoped(query_key, plgpu.ACC((ROWS, tile), jnp.float32))
        ahead = iota((ROWS, tile), 1) + (index * tile - position)
        if rows_advance:
            ahead -= iota((ROWS, tile), 0)
        visible = (ahead <= 0) & (ahead > -window) if window else ahead <= 0
        scores = jnp.where(visible, scores * (scale * math.log2(math.e)), MASKED)

        new_peak = jnp.maximum(peak, scores.max(axis=1))
        shrink = jnp.exp2(peak - new_peak)
        probs = jnp.exp2(scores - _along_rows(new_peak, scores))
        total *= _along_rows(shrink, total)
        weight = weight * shrink + probs.sum(axis=1)
        probs = probs.astype(dtype)

        values = buffers.values.at[stage]
        plgpu.barrier_wait(buffers.values_ready.at[stage])

        # Zero times a stale NaN is NaN, so masking the scores is not enough.
        @pl.when((index + 1) * tile > context.length)
        def zero_stale_values() -> None:
            live = iota((tile, head_dim), 0) < context.length - index * tile
            values[...] = jnp.where(live, values[...], jnp.zeros((), dtype))
            plgpu.commit_smem()

        def weigh(accumulator: Ref) -> None:
            plgpu.wgmma(accumulator, probs, values)

        total = pl.run_state(weigh)(plgpu.ACC.init(total))
        pl.when(index + stages < end_tile)(lambda: fetch(index + stages, stage))
        return total, new_peak, weight

    start = (
        plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), WGMMA),
        plgpu.layout_cast(jnp.full((ROWS,), MASKED, jnp.float32), WGMMA.reduce(1)),
        plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), WGMMA.reduce(1)),
    )
    total, peak, weight = lax.fori_loop(first_tile, end_tile, visit, start)
    weight = jnp.maximum(weight, 1e-30)  # zero after an empty range
    return total * _along_rows(1 / weight, total), peak * math.log(2) + jnp.log(weight)
