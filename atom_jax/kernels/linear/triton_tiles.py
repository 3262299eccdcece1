"""A matmul on the tensor cores for what cuBLAS cannot do: packed weights, and a matrix a tile.

The weights are its left operand, which Hopper can take from registers, so few rows waste little.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.kernels.backends import is_roomy, multiprocessors
from atom_jax.kernels.linear.triton_unpack import Unpacker, as_stack, by_place
from atom_jax.kernels.quantized import Matrix, Quantized, codes_a_word
from atom_jax.kernels.triton_call import Ref, load, triton_call

LEAST_ROWS, MOST_ROWS = 16, 128


class Tiles(NamedTuple):
    """Settings that change the speed but not the result. The defaults fit 99 KiB."""

    outputs: int = 64
    inputs: int = 128
    warps: int = 4
    stages: int = 3
    programs_per_multiprocessor: int = 2  # if there would be fewer, each takes part of the inputs

    @classmethod
    def usual(cls, rows: int, packed: bool) -> "Tiles":
        if rows < MOST_ROWS:
            return cls()
        if packed:
            return cls(128, 128, 8, 2, 1)
        return cls(256 if is_roomy() else 128, 64, 8, 3, 1)


def by_tile(
    x: Float[Array, "rows inputs"],
    kernel: Matrix,
    owners: Int[Array, " tiles"] | None,
    pairs: Int[Array, "tiles height"] | None,
    count: int,
    tiles: Tiles | None,
    out_dtype: DTypeLike | None = None,
) -> Float[Array, "count outputs"]:
    """Multiply on the tensor cores. Each row of `x` takes an equal run of the `count` results.

    With `owners`, the kernel is a stack, and a tile multiplies its `pairs` by its owner. Those
    out of range are passed over, and results that no tile has are left unwritten.
    """
    inputs, packed = x.shape[-1], isinstance(kernel, Quantized)
    outputs = math.prod(kernel.shape[owners is not None : -1])
    height = min(max(pl.next_power_of_2(count), LEAST_ROWS), MOST_ROWS)
    across, height = (pl.cdiv(count, height), height) if pairs is None else pairs.shape
    width, depth, warps, stages, programs = tiles or Tiles.usual(height, packed)
    places = codes_a_word(kernel.kind) if isinstance(kernel, Quantized) else 1
    down, steps = pl.cdiv(outputs, width), pl.cdiv(inputs, depth)
    wanted = programs * multiprocessors() // (across * down)
    splits = max(n for n in range(1, min(max(wanted, 1), 8) + 1) if steps % n == 0)
    pairs_a_row = count // len(x)

    def body(x: Ref, kernel: Ref, levels: Ref, owners: Ref, pairs: Ref, out: Ref) -> None:
        tile, split = pl.program_id(0), pl.program_id(2)
        results = tile * height + jnp.arange(height) if pairs is None else pairs[tile, :]
        rows = lax.div(jnp.minimum(results, count - 1), pairs_a_row)[:, None]
        columns = pl.program_id(1) * width + jnp.arange(width)
        ours = jnp.minimum(columns, outputs - 1) if outputs % width else columns
        index = 0 if owners is None else owners[tile]

        def multiply(step: Array, total: Array) -> Array:
            at = (step * depth + jnp.arange(depth))[None]
            if packed:
                left = Unpacker(kernel, levels, depth // places).values(index, ours, step)
            else:
                left = load(
                    kernel.at[index, ours[:, None], at], at < inputs if inputs % depth else None
                )
            return total + jnp.dot(
                left.astype(x.dtype), x[rows, at].T, preferred_element_type=jnp.float32
            )

        @pl.when(True if owners is None else index < kernel.shape[0])
        def _() -> None:
            first, start = split * (steps // splits), jnp.zeros((width, height), jnp.float32)
            total = lax.fori_loop(0, steps // splits, lambda i, t: multiply(first + i, t), start)
            real = (results < count)[None] & (columns < outputs)[:, None]
            plt.store(
                out.at[split, results[None], columns[:, None]], total.astype(out.dtype), mask=real
            )

    out_type = jax.ShapeDtypeStruct(
        (splits, count, outputs), out_dtype or x.dtype if splits == 1 else jnp.float32
    )
    call = triton_call(
        body, out_type, name="matmul", grid=(across, down, splits), warps=warps, stages=stages
    )
    return call(by_place(x, places, depth), *as_stack(kernel, outputs), owners, pairs).sum(0)
