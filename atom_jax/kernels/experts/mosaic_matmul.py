"""The Hopper grouped matmul: a tile of one expert's rows by that expert's matrix, or its codes.

The kernel is persistent. Its producer warpgroup fetches weights and gathers the tile's rows from
where they lie. Each consumer has two strips of 64 outputs, which are a gate and its values if the
matrix is gated, and scatters its results to their pairs. So nothing is copied before or after.

The weights are the left operand: that may come from registers, and few rows waste little.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels import mosaic_call, triton_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.experts import mosaic_gather
from atom_jax.kernels.experts.mosaic_weights import Weights
from atom_jax.kernels.experts.tiling import Tiling
from atom_jax.kernels.linear.xla import ACTIVATIONS
from atom_jax.kernels.mosaic_call import ROWS, SHARED_BYTES, Ref, Scalar, div, rem, shared_tile
from atom_jax.kernels.quantized import Matrix

STRIPS = 2  # of a consumer


class Tiles(NamedTuple):
    """Settings that change the speed, and the result only by rounding."""

    height: int  # pairs: 16, 32, 64 or 128
    chunk: int  # the most inputs in a stage
    consumers: int = 2
    stages: int = 6  # or as many as fit


class _Buffers(NamedTuple):
    """A worker's shared memory and barriers."""

    rows: Ref
    weights: Ref
    results: Ref  # a strip for each consumer
    ready: Ref
    used: Ref
    scales: Ref | None  # each strip's, for the whole of a tile
    scales_ready: Ref | None


@functools.partial(jax.jit, static_argnames=("pairs", "activation", "gated", "tiles"))
def matmul(
    x: Float[Array, "rows inputs"],
    kernel: Matrix,
    tiling: Tiling,
    *,
    pairs: int,
    activation: str | None,
    gated: bool,
    tiles: Tiles,
) -> Float[Array, "pairs outputs"]:
    """Each row of `x` has an equal run of the pairs. Those in no tile are left unwritten."""
    (experts, *_, outputs, inputs), dtype = kernel.shape, x.dtype
    height, consumers = tiles.height, tiles.consumers
    weights = Weights.of(kernel, tiles.chunk)
    chunk, band = weights.chunk, consumers * ROWS  # a band has one strip of each consumer
    width = band if gated else STRIPS * band
    steps, down, groups = inputs // chunk, pl.cdiv(outputs, width), weights.staged_scales
    room = SHARED_BYTES - (height + STRIPS * groups) * band * 2
    stages = min(tiles.stages, room // (height * chunk * 2 + STRIPS * band * weights.row_bytes))
    if stages < 2:
        raise ValueError(f"{tiles} leaves room for fewer than 2 stages. Lower its chunk.")
    lag = stages - 1  # steps between starting a gather and waiting for it
    workers = min(multiprocessors(), len(tiling.experts) * down)

    def grouped_matmul(x: Ref, weights: Weights, tiling: Ref, out: Ref, buffers: _Buffers) -> None:
        worker, warpgroup = lax.axis_index("worker"), lax.axis_index("warpgroup")
        last_tile = tiling.experts.shape[0] - 1

        def tile_in(wave: Scalar) -> Scalar:
            """Neighbouring workers share a tile, and neighbouring tiles an expert."""
            return div(wave * workers + worker, down)

        def has_tile(wave: Scalar) -> Scalar:
            tile = tile_in(wave)
            return (tile <= last_tile) & (tiling.experts[lax.min(tile, last_tile)] < experts)

        def first_to_write(wave: Scalar) -> Scalar:
            return rem(wave * workers + worker, down) * width

        def first_output(wave: Scalar) -> Scalar:
            """If the width does not divide the outputs, a tile's last worker repeats some."""
            return lax.min(first_to_write(wave), outputs - width)

        def bands_in(wave: Scalar) -> list[Scalar]:
            """Where the bands start, among the rows of all the experts' matrices."""
            first = tiling.experts[tile_in(wave)] * ((1 + gated) * outputs) + first_output(wave)
            return [first, first + (outputs if gated else band)]

        def signal_gathered(step: Scalar) -> None:
            pl.when(step >= 0)(lambda: plgpu.barrier_arrive(buffers.ready.at[rem(step, stages)]))

        def fetch_tile(wave: Scalar) -> Scalar:
            own_pairs = mosaic_gather.load_row_ids(tiling.pairs.at[tile_in(wave)])
            rows, bands = own_pairs // (pairs // x.shape[0]), bands_in(wave)

            @pl.loop(0, steps)
            def _(step: Scalar) -> None:
                stage = rem(wave * steps + step, stages)
                mosaic_gather.wait_for_gathers(in_flight=lag - 1)
                signal_gathered(wave * steps + step - lag)
                plgpu.barrier_wait(buffers.used.at[stage])
                for strip, first in enumerate(bands):
                    target = buffers.weights.at[stage, pl.ds(strip * band, band)]
                    weights.fetch(first, step, target, buffers.ready.at[stage])
                mosaic_gather.start_gather(x, rows, step * chunk, buffers.rows.at[stage])

            return wave + 1

        def own_strips(wave: Scalar) -> list[Scalar]:
            return [first + warpgroup * ROWS for first in bands_in(wave)]

        def fetch_scales(wave: Scalar) -> None:
            if buffers.scales is not None and buffers.scales_ready is not None:
                targets, ready = buffers.scales.at[warpgroup], buffers.scales_ready.at[warpgroup]

                @pl.when(has_tile(wave))
                def _() -> None:
                    plgpu.commit_smem()  # all warps are done with the last tile's
                    for strip, first in enumerate(own_strips(wave)):
                        weights.fetch_scales(first, targets.at[strip], ready)

        def await_scales(wave: Scalar) -> list[Callable[[Scalar], list[Array]]]:
            """For each strip, a function from a step to its scaling."""
            if buffers.scales is None or buffers.scales_ready is None:
                return [functools.partial(weights.scaling, first) for first in own_strips(wave)]
            plgpu.barrier_wait(buffers.scales_ready.at[warpgroup])
            staged = (buffers.scales.at[warpgroup, strip] for strip in range(STRIPS))
            return [functools.partial(weights.staged_scaling, each) for each in staged]

        def multiply_tile(wave: Scalar, *totals: Ref) -> None:
            readers = await_scales(wave)

            def release(step: Scalar) -> None:
                # A GPU has done our reads by now, and a fence would also wait for the next scales.
                if weights.scales is not None and triton_call.interpreted():
                    plgpu.commit_smem()
                plgpu.barrier_arrive(buffers.used.at[rem(wave * steps + step, stages)])

            def multiply(step: Scalar, scalings: list[list[Array]]) -> list[list[Array]]:
                stage = rem(wave * steps + step, stages)
                upcoming = [read(step + 1) for read in readers]  # early, to hide them
                plgpu.barrier_wait(buffers.ready.at[stage])
                for strip, total in enumerate(totals):
                    staged = buffers.weights.at[stage, pl.ds(strip * band + warpgroup * ROWS, ROWS)]
                    for columns, left in weights.operands(staged, scalings[strip], dtype):
                        plgpu.wgmma(
                            total, left, buffers.rows.at[stage, :, columns].transpose((1, 0))
                        )
                        plgpu.wgmma_wait(1)
                    if strip == 0:
                        pl.when(step > 0)(lambda: release(step - 1))
                return upcoming

            lax.fori_loop(0, steps, multiply, [read(jnp.int32(0)) for read in readers])
            fetch_scales(wave + 1)
            own_pairs = mosaic_gather.load_row_ids(tiling.pairs.at[tile_in(wave)])
            plgpu.wgmma_wait(0)
            release(jnp.int32(steps - 1))

            ys = [weights.restored(total[...]) for total in totals]
            activate = ACTIVATIONS[activation] if activation else lambda y: y
            ys = [activate(ys[0]) * ys[1]] if gated else list(map(activate, ys))
            results = buffers.results.at[warpgroup]
            for strip, y in enumerate(ys):
                turned = plgpu.layout_cast(y.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                results.transpose((1, 0))[...] = turned
                column = first_output(wave) + strip * band + warpgroup * ROWS
                write = functools.partial(mosaic_gather.scatter, results, out, own_pairs, column)
                pl.when(column >= first_to_write(wave))(write)

        def consume() -> None:
            if consumers > 1:
                plgpu.set_max_registers(232, action="increase")
            pl.loop(0, stages)(lambda stage: plgpu.barrier_arrive(buffers.used.at[stage]))
            fetch_scales(jnp.int32(0))
            totals = [plgpu.ACC((ROWS, height), jnp.float32)] * STRIPS

            def next_tile(wave: Scalar) -> Scalar:
                pl.run_scoped(functools.partial(multiply_tile, wave), *totals)
                return wave + 1

            lax.while_loop(has_tile, next_tile, jnp.int32(0))

        def produce() -> None:
            if consumers > 1:
                plgpu.set_max_registers(40, action="decrease")
            fetched = steps * lax.while_loop(has_tile, fetch_tile, jnp.int32(0))
            mosaic_gather.wait_for_gathers(in_flight=0)
            pl.loop(fetched - lag, fetched)(signal_gathered)
            pl.loop(0, stages)(lambda stage: plgpu.barrier_wait(buffers.used.at[stage]))

        lax.cond(warpgroup < consumers, consume, produce)

    scales_dtype = dtype if weights.scales is None else weights.scales.dtype
    buffers = _Buffers(
        rows=shared_tile((stages, height, chunk), dtype),
        weights=weights.buffer(stages, STRIPS * band),
        results=shared_tile((consumers, height, ROWS), dtype),
        ready=plgpu.Barrier(num_arrivals=STRIPS + 1, num_barriers=stages),
        used=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        scales=plgpu.SMEM((consumers, STRIPS, groups, ROWS), scales_dtype) if groups else None,
        scales_ready=plgpu.Barrier(num_arrivals=STRIPS, num_barriers=consumers) if groups else None,
    )
    return mosaic_call.kernel(
        grouped_matmul,
        out_type=jax.ShapeDtypeStruct((pairs, outputs), dtype),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        scratch_types=(buffers,),
    )(x, weights, tiling)
