"""The Hopper kernel for a few rows by a plain matrix: the whole of `linear` in one launch.

Its time is that of reading the weights, so it may start on them while the kernels before it still
run. A block takes 64 outputs. If there are too few of those to fill the GPU, a cluster of blocks
shares them, and splits the inputs.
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

from atom_jax.kernels import mosaic_call, mosaic_rows, triton_call
from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.linear.xla import ACTIVATIONS
from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, rem, shared_tile
from atom_jax.kernels.mosaic_rows import (
    BY_ROW,
    FEWEST,
    MOST_SPLITS,
    Partials,
    along_columns,
    load_rows,
    load_vector,
)
from atom_jax.kernels.norm import Norm


class Tiles(NamedTuple):
    """Settings that change the speed, and the result only by rounding."""

    blocks: float = 1.4  # for each multiprocessor; the inputs are split until there are as many
    chunk_kib: int = 32  # of weights, in one stage
    stages_kib: int = 80  # of all a block's stages
    ahead: int = 2  # steps whose weights are sent to L2 while the first rows are on their way


class _Pipeline(NamedTuple):
    """How a block takes its inputs."""

    splits: int
    chunk: int
    steps: int
    stages: int

    @classmethod
    def fit(cls, tiles: Tiles, rows: int, height: int, outputs: int, inputs: int) -> "_Pipeline":
        wanted = math.ceil(tiles.blocks * multiprocessors() * ROWS / outputs)
        splits = math.gcd(pl.next_power_of_2(wanted), MOST_SPLITS, inputs // ROWS)
        widest = min(max((tiles.chunk_kib << 9) // height, ROWS), 256)  # a copy's limits
        chunk = math.gcd(inputs // splits, widest)
        steps = inputs // splits // chunk
        stages = round((tiles.stages_kib << 9) / (chunk * (height + rows)))
        if steps <= stages + 1:  # a last fetch would have nothing to hide behind
            stages = steps
        return cls(splits, chunk, steps, min(max(stages, 2), steps))


class _Buffers(NamedTuple):
    """A block's shared memory and barriers."""

    rows: Ref
    weights: Ref
    scale: Ref  # the norm's
    squares: Ref  # each row's sum
    rows_ready: Ref
    weights_ready: Ref
    partials: Partials  # the products, and then 64 columns with the sum of the inputs' squares


# Jitted, so that it is lowered once for all equal layers.
@functools.partial(
    jax.jit, static_argnames=("activation", "gated", "out_dtype", "prefetch", "tiles")
)
def linear(
    x: Float[Array, "rows inputs"],
    kernel: Float[Array, "halves_times_outputs inputs"],
    norm: Norm | None,
    bias: Float[Array, " halves_times_outputs"] | None,
    residual: Float[Array, "rows outputs"] | None,
    *,
    activation: str | None,
    gated: bool,
    out_dtype: jnp.dtype,
    prefetch: bool,
    tiles: Tiles,
) -> Float[Array, "rows outputs"]:
    """`linear`, for rows in multiples of 8, other sizes in multiples of 64, and an RMS norm."""
    (rows, inputs), halves = x.shape, 1 + gated
    outputs, height = len(kernel) // halves, halves * ROWS
    splits, chunk, steps, stages = _Pipeline.fit(tiles, rows, height, outputs, inputs)
    owners = math.gcd(splits, rows // FEWEST)  # the blocks that each finish some of the rows
    owned = rows // owners

    def linear(x: Ref, kernel: Ref, scale: Ref, *rest: Ref) -> None:
        bias, residual, out, buffers = rest
        split, first = mosaic_rows.split_index(splits), lax.axis_index("tile") * ROWS
        own_rows = pl.ds(rem(split, owners) * owned, owned)
        own_outputs = [pl.ds(half * outputs + first, ROWS) for half in range(halves)]

        def inputs_of(step: Scalar) -> pl.Slice:
            return pl.ds((split * steps + step) * chunk, chunk)

        def fetch_weights(step: Scalar, stage: Scalar) -> None:
            if norm is not None:
                source, target = (
                    scale.at[inputs_of(step)],
                    buffers.scale.at[pl.ds(stage * chunk, chunk)],
                )
                plgpu.copy_gmem_to_smem(source, target, buffers.rows_ready.at[stage])
            for half, place in enumerate(own_outputs):
                source = kernel.at[place, inputs_of(step)]
                target = buffers.weights.at[stage, pl.ds(half * ROWS, ROWS)]
                plgpu.copy_gmem_to_smem(source, target, buffers.weights_ready.at[stage])

        def fetch_rows(step: Scalar, stage: Scalar) -> None:
            source = x.at[:, inputs_of(step)]
            plgpu.copy_gmem_to_smem(source, buffers.rows.at[stage], buffers.rows_ready.at[stage])

        def fetch_both(step: Scalar, stage: Scalar) -> None:
            fetch_rows(step, stage)  # first, so that the norm is done when the weights come
            fetch_weights(step, stage)

        def send_to_l2(step: Scalar) -> None:
            for place in own_outputs:
                plgpu.async_prefetch(kernel.at[place, inputs_of(step)])

        def fill_pipeline() -> None:
            if prefetch:
                pl.loop(0, stages)(lambda stage: fetch_weights(stage, stage))
            mosaic_call.wait_for_inputs()
            fetch = fetch_rows if prefetch else fetch_both
            pl.loop(0, stages)(lambda stage: fetch(stage, stage))
            if (
                prefetch and not triton_call.interpreted()
            ):  # or DRAM would idle until a stage is used
                pl.loop(stages, min(stages + tiles.ahead, steps))(send_to_l2)

        def multiply(total: Ref, step: Scalar, squares: Array) -> Array:
            stage = rem(step, stages)
            plgpu.barrier_wait(buffers.rows_ready.at[stage])
            if norm is not None:  # its divisor can wait until after the sum
                gain = norm.gain(load_vector(buffers.scale.at[pl.ds(stage * chunk, chunk)]))
                part = load_rows(buffers.rows.at[stage]).astype(jnp.float32)
                buffers.rows[stage] = (part * along_columns(gain, rows)).astype(x.dtype)
                plgpu.commit_smem()
                squares += part * part
            plgpu.barrier_wait(buffers.weights_ready.at[stage])
            plgpu.wgmma(total, buffers.weights.at[stage], buffers.rows.at[stage].transpose((1, 0)))
            if steps > stages:
                plgpu.wgmma_wait(0)
                pl.when(step + stages < steps)(lambda: fetch_both(step + stages, stage))
            return squares

        def multiply_all(total: Ref) -> None:
            squares = plgpu.layout_cast(jnp.zeros((rows, chunk), jnp.float32), BY_ROW)
            squares = lax.fori_loop(0, steps, functools.partial(multiply, total), squares)
            if norm is None:
                buffers.partials.write_turned(total[...])
                return
            buffers.squares[...] = squares.sum(1)
            by_column = plgpu.load(buffers.squares, layout=WGMMA.reduce(0), optimized=False)
            both = [total[...], along_columns(by_column, ROWS)]
            buffers.partials.write_turned(lax.concatenate(both, 0))

        def finish(parts: list[Float[Array, "owned width"]]) -> None:
            sums = functools.reduce(jnp.add, parts)
            ys = [sums[:, half * ROWS : (half + 1) * ROWS] for half in range(halves)]
            if norm is not None:
                ys = [y * lax.rsqrt(sums[:, height:] * (1 / inputs) + norm.eps) for y in ys]
            if bias is not None:
                ys = [y + along_columns(each, owned) for y, each in zip(ys, biases, strict=True)]
            y = ys[0] if activation is None else ACTIVATIONS[activation](ys[0])
            y = y * ys[1] if gated else y
            y = y if residual is None else y + earlier.astype(jnp.float32)
            out[own_rows, own_outputs[0]] = y.astype(out_dtype)

        fill_pipeline()
        # These are asked for now, so that the loop hides the wait.
        if residual is not None:
            earlier = load_rows(residual.at[own_rows, own_outputs[0]])
        if bias is not None:
            biases = [load_vector(bias.at[place]) for place in own_outputs]
        pl.run_scoped(multiply_all, plgpu.ACC((height, rows), jnp.float32))
        buffers.partials.combine(finish, splits)

    buffers = _Buffers(
        rows=shared_tile((stages, rows, chunk), x.dtype),
        weights=shared_tile((stages, height, chunk), x.dtype),
        scale=None if norm is None else plgpu.SMEM((stages * chunk,), norm.scale.dtype),
        squares=plgpu.SMEM((rows,), jnp.float32),
        rows_ready=plgpu.Barrier(num_arrivals=1 if norm is None else 2, num_barriers=stages),
        weights_ready=plgpu.Barrier(num_arrivals=halves, num_barriers=stages),
        partials=Partials.buffers(rows, height + (0 if norm is None else ROWS), splits, owners),
    )
    return mosaic_call.kernel(
        linear,
        out_type=jax.ShapeDtypeStruct((rows, outputs), out_dtype),
        grid=(outputs // ROWS,),
        grid_names=("tile",),
        scratch_types=(buffers,),
        **mosaic_rows.cluster_of(splits),
    )(x, kernel, None if norm is None else norm.scale, bias, residual)
