"""The Hopper matmul in which one warpgroup sums all of an output's inputs, from first to last.

It is the usual persistent kernel: a producer fetches tiles, and each consumer takes 64 rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels import mosaic_call, triton_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.mosaic_call import ROWS, SHARED_BYTES, Ref, shared_tile
from atom_jax.kernels.mosaic_rows import FEWEST

_LINE_BYTES = 128  # of each row, that are stored at a time
_STAGE_BYTES = 64 << 10  # a step has a fixed cost, so small tiles take long chunks
_MOST_STAGES = 8
_BAND = 8  # tiles of outputs whose weights stay in L2, while the rows pass by
_PRODUCTS_A_NUMBER = 85  # that a multiprocessor makes in the time in which it fetches one


class Tiles(NamedTuple):
    """Settings that change the speed but not the result."""

    consumers: int
    width: int  # outputs
    paired: bool = True  # two blocks fetch their weights together, if the rows allow

    @classmethod
    def fastest(cls, rows: int, outputs: int) -> "Tiles":
        def time(tiles: Tiles) -> float:
            height, width = tiles.consumers * ROWS, tiles.width
            waves = pl.cdiv(pl.cdiv(rows, height) * outputs // width, multiprocessors())
            return waves * max(min(height, rows) + width, height * width / _PRODUCTS_A_NUMBER)

        widths = [width for width in (256, 128, 64, 32) if outputs % width == 0]
        counts = (2, 1) if rows > ROWS else (1,)
        return min((cls(consumers, width) for consumers in counts for width in widths), key=time)


@functools.partial(jax.jit, static_argnames=("out_dtype", "tiles"))  # so that it is lowered once
def matmul(
    x: Float[Array, "rows inputs"],
    kernel: Float[Array, "outputs inputs"],
    residual: Float[Array, "rows outputs"] | None,
    *,
    out_dtype: jnp.dtype,
    tiles: Tiles | None = None,
) -> Float[Array, "rows outputs"]:
    """`residual + (x @ kernel.T).astype(out_dtype)`, for a matrix whose sizes 64 divides."""
    (outputs, inputs), rows = kernel.shape, len(x)
    consumers, width, paired = tiles or Tiles.fastest(rows, outputs)
    height, is_real = consumers * ROWS, not triton_call.interpreted()
    across, down = pl.cdiv(rows, height), outputs // width
    pair = 2 if paired and across % 2 == 0 and is_real else 1
    fitting = [
        n for n in (256, 128) if inputs % n == 0 and (height + width) * n * 2 <= _STAGE_BYTES
    ]
    chunk, piece = max(fitting, default=64), min(_LINE_BYTES // out_dtype.itemsize, width)
    room = SHARED_BYTES - 2 * height * _LINE_BYTES
    stages = min(room // ((height + width) * chunk * 2), _MOST_STAGES)

    def padded(array: Array) -> Array:
        """A GPU's copies stop at an array's end by themselves."""
        return jnp.pad(array, ((0, -rows % (FEWEST if is_real else height)), (0, 0)))

    total_ref = None if residual is None else jax.new_ref(padded(residual))

    def fetched(size: int, **options: Any) -> plgpu.BlockSpec:
        transforms = shared_tile((size, chunk), x.dtype).transforms
        return plgpu.BlockSpec((size, chunk), lambda k: (0, k), transforms=transforms, **options)

    def multiply(_: object, rows: Ref, weights: Ref, total: Ref) -> Ref:
        own = rows.at[pl.ds(lax.axis_index("warpgroup") * ROWS, ROWS)]
        plgpu.wgmma(total, own, weights.transpose((1, 0)))
        plgpu.wgmma_wait(0)  # meanwhile the other consumer has the tensor cores
        return total

    def pipeline(consume: Callable[..., None]) -> Any:
        shared = {"collective_axes": ("pair",)} if pair > 1 else {}
        return plgpu.emit_pipeline_warp_specialized(
            multiply,
            grid=(inputs // chunk,),
            in_specs=[fetched(height), fetched(width, **shared)],
            wg_axis="warpgroup",
            num_compute_wgs=consumers,
            memory_registers=40,
            max_concurrent_steps=stages,
            compute_context=consume,
        )

    def unsplit_matmul(x: Ref, kernel: Ref, out: Ref = total_ref) -> None:
        def store(y: Float[Array, "64 width"], row: Array, column: Array, slots: Ref) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for turn, at in enumerate(range(0, width, piece)):
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                slots[turn % 2] = y[:, at : at + piece]
                plgpu.commit_smem()
                place = out.at[pl.ds(row, ROWS), pl.ds(column + at, piece)]
                how: Any = None if residual is None else "add"
                plgpu.copy_smem_to_gmem(slots.at[turn % 2], place, reduction_op=how)

        def take_tiles(buffers: Any, results: Ref) -> None:
            @plgpu.nd_loop((across // pair * down,), collective_axes="worker")
            def _(loop: Any) -> None:
                grid = across // pair, down
                tile, strip = plgpu.planar_snake(loop.index[0], grid, 1, min(_BAND, down))
                row = (tile * pair + (lax.axis_index("pair") if pair > 1 else 0)) * height
                warpgroup, column = lax.axis_index("warpgroup"), strip * width

                def sum_and_store(run: Callable[[Ref], Ref], total: Ref) -> None:
                    run(total)
                    y = total[...].astype(out_dtype)
                    store(y, row + warpgroup * ROWS, column, results.at[warpgroup])

                def consume(run: Callable[[Ref], Ref]) -> None:
                    total = plgpu.ACC((ROWS, width), jnp.float32)
                    pl.run_scoped(functools.partial(sum_and_store, run), total)

                sources = x.at[pl.ds(row, height)], kernel.at[pl.ds(column, width)]
                pipeline(consume)(*sources, allocations=buffers)

        swizzle = piece * out_dtype.itemsize
        layout = plgpu.TilingTransform((8, piece)), plgpu.SwizzleTransform(swizzle)
        results = plgpu.SMEM((consumers, 2, ROWS, piece), out_dtype, transforms=layout)
        buffers = pipeline(lambda run: None).get_allocations(x, kernel)
        mosaic_call.wait_for_inputs()
        pl.run_scoped(take_tiles, buffers, results, collective_axes="warpgroup")
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    x = padded(x)
    cluster: dict[str, Any] = {"cluster": (pair,), "cluster_names": ("pair",)} if pair > 1 else {}
    y = mosaic_call.kernel(
        unsplit_matmul,
        out_type=jax.ShapeDtypeStruct((len(x), outputs), out_dtype) if residual is None else (),
        grid=(min(multiprocessors(), across * down) // pair,),
        grid_names=("worker",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        **cluster,
    )(x, kernel)
    return (y if total_ref is None else jax.freeze(total_ref))[:rows]
