"""The Hopper matmul for quantised weights, which are its left operand, unpacked in registers.

The kernel is persistent: a worker takes one tile in each wave. Its producer warpgroup fetches. Each
of two consumers has two strips of 64 outputs, and unpacks one while the tensor cores do the other.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels import mosaic_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.linear.mosaic_unpack import (
    CHUNK,
    can_unpack,
    shared_codes,
    staged_codes,
    strip_values,
)
from atom_jax.kernels.mosaic_call import (
    ROWS,
    SHARED_BYTES,
    Ref,
    Scalar,
    div,
    load_by_row,
    rem,
    shared_tile,
)
from atom_jax.kernels.quantized import Quantized

UNPACK_UP_TO = 2048  # rows; more pay for a plain copy of the matrix
_WARPGROUPS, _STRIPS = 2, 2
_WIDTH = _WARPGROUPS * _STRIPS * ROWS


class Tiles(NamedTuple):
    """Settings that change the speed, and the result only by rounding."""

    stages: int = 4  # or as many as fit
    splits: int | None = None  # of the inputs among blocks; by default what fills the GPU best


def _best_splits(tiles: int, chunks: int) -> int:
    def cost(splits: int) -> int:
        """The time in chunks. Starting and ending a tile takes about three, as does the sum."""
        waves = pl.cdiv(tiles * splits, multiprocessors())
        return waves * (chunks // splits + 3 + (splits > 1)) + 3 * (splits > 1)

    return min((n for n in range(1, 9) if chunks % n == 0), key=cost)


@functools.partial(jax.jit, static_argnums=2)  # so it is lowered once
def matmul(
    x: Float[Array, "rows inputs"], kernel: Quantized, tiles: Tiles
) -> Float[Array, "rows outputs"]:
    (count, inputs), dtype = x.shape, x.dtype
    kernel = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), kernel)
    outputs, groups = kernel.scales.shape
    height = min(max(pl.next_power_of_2(count), 16), 128)
    codes = staged_codes(kernel)
    words = codes.shape[1] * CHUNK // inputs  # of a chunk
    row_bytes = words * codes.dtype.itemsize
    room = SHARED_BYTES - _WARPGROUPS * height * ROWS * 2
    stages = min(tiles.stages, room // (height * CHUNK * 2 + _WIDTH * row_bytes))
    across, down = pl.cdiv(count, height), outputs // _WIDTH
    splits = tiles.splits or _best_splits(across * down, inputs // CHUNK)
    if stages < 2 or inputs // CHUNK % splits:
        raise ValueError(
            f"{tiles} needs at least 2 stages, and splits that divide {inputs // CHUNK}."
        )
    steps, items = inputs // CHUNK // splits, across * down * splits
    workers = min(multiprocessors(), items)

    def matmul(x: Ref, codes: Ref, scales: Ref, zeros: Ref, out: Ref, *buffers: Ref) -> None:
        xs, staged, results, ready, used = buffers
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        waves = div(items + workers - 1 - worker, workers)

        def place(wave: Scalar) -> tuple[pl.Slice, Scalar, Scalar]:
            """A tile's rows, first output and split. Neighbours read the same weights."""
            item = wave * workers + worker
            rows, rest = pl.ds(rem(item, across) * height, height), div(item, across)
            return rows, div(rest, splits) * _WIDTH, rem(rest, splits)

        def fetch_tile(wave: Scalar) -> None:
            rows, first, split = place(wave)

            @pl.loop(0, steps)
            def _(step: Scalar) -> None:
                stage, at = rem(wave * steps + step, stages), split * steps + step
                plgpu.barrier_wait(used.at[stage])
                source = codes.at[pl.ds(first, _WIDTH), pl.ds(at * words, words)]
                plgpu.copy_gmem_to_smem(source, staged.at[stage], ready.at[stage])
                source = x.at[rows, pl.ds(at * CHUNK, CHUNK)]
                plgpu.copy_gmem_to_smem(source, xs.at[stage], ready.at[stage])

        def multiply_tile(wave: Scalar, *totals: Ref) -> None:
            rows, first, split = place(wave)
            strips = [(warpgroup * _STRIPS + strip) * ROWS for strip in range(_STRIPS)]

            def scaling(strip: Scalar, step: Scalar) -> list[Array]:
                group = div((split * steps + step) * CHUNK, inputs // groups)
                at = pl.ds(first + strip, ROWS), lax.min(group, groups - 1)
                return [load_by_row(ref.at[at]) for ref in (scales, zeros) if ref is not None]

            def release(step: Scalar) -> None:
                plgpu.commit_smem()  # orders our reads before the next fetch's writes
                plgpu.barrier_arrive(used.at[rem(wave * steps + step, stages)])

            def multiply(step: Scalar, scalings: list[list[Array]]) -> list[list[Array]]:
                stage, upcoming = rem(wave * steps + step, stages), []
                plgpu.barrier_wait(ready.at[stage])
                for strip, total, ours in zip(strips, totals, scalings, strict=True):
                    values = strip_values(staged.at[stage, pl.ds(strip, ROWS)], dtype, *ours)
                    plgpu.wgmma(total, values, xs.at[stage].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    if total is totals[0]:
                        pl.when(step > 0)(lambda: release(step - 1))
                    upcoming.append(scaling(strip, step + 1))  # early, to hide the wait
                return upcoming

            lax.fori_loop(0, steps, multiply, [scaling(strip, jnp.int32(0)) for strip in strips])
            plgpu.wgmma_wait(0)
            release(jnp.int32(steps - 1))
            for strip, total in zip(strips, totals, strict=True):
                result = plgpu.layout_cast(total[...].astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                results.at[warpgroup].transpose((1, 0))[...] = result
                plgpu.commit_smem()
                target = out.at[split, rows, pl.ds(first + strip, ROWS)]
                plgpu.copy_smem_to_gmem(results.at[warpgroup], target)

        def consume() -> None:
            plgpu.set_max_registers(232, action="increase")
            for stage in range(stages):
                plgpu.barrier_arrive(used.at[stage])
            totals = [plgpu.ACC((ROWS, height), jnp.float32)] * _STRIPS

            @pl.loop(0, waves)
            def _(wave: Scalar) -> None:
                pl.run_scoped(functools.partial(multiply_tile, wave), *totals)

            plgpu.wait_smem_to_gmem(0)

        def produce() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, waves)(fetch_tile)
            for stage in range(stages):
                plgpu.barrier_wait(used.at[stage])

        lax.cond(warpgroup < _WARPGROUPS, consume, produce)

    buffers = (
        shared_tile((stages, height, CHUNK), dtype),
        shared_codes(stages, _WIDTH, row_bytes, codes.dtype),
        shared_tile((_WARPGROUPS, height, ROWS), dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        plgpu.Barrier(num_arrivals=_WARPGROUPS, num_barriers=stages),
    )
    partial = mosaic_call.kernel(
        matmul,
        out_type=jax.ShapeDtypeStruct((splits, across * height, outputs), dtype),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=_WARPGROUPS + 1,
        thread_name="warpgroup",
        scratch_types=buffers,
    )(jnp.pad(x, ((0, -count % height), (0, 0))), codes, kernel.scales, kernel.zeros)
    return partial[:, :count].sum(0)


def fits(kernel: Quantized, rows: int) -> bool:
    """Whether `matmul` can take this matrix, and is the fastest for this many rows."""
    in_whole_tiles = math.prod(kernel.shape[:-1]) % _WIDTH == 0
    return can_unpack(kernel) and in_whole_tiles and 1 < rows <= UNPACK_UP_TO
