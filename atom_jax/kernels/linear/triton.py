"""The whole op as one kernel, for steps so small that each launch costs as much as a matmul."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.linear.xla import ACTIVATIONS
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.triton_call import Ref, triton_call


class Tiles(NamedTuple):
    """Settings that change the speed but not the result."""

    rows: int  # 1 multiplies without the tensor cores
    outputs: int
    inputs: int
    warps: int
    stages: int


def tiles_for(rows: int, outputs: int, inputs: int, gated: bool) -> Tiles:
    if rows == 1:
        return Tiles(1, 4, math.gcd(inputs, 1024), 4, 1)
    height = min(max(pl.next_power_of_2(rows), 16), 64)
    width = 16 if outputs < 32 * multiprocessors() else 32
    return Tiles(height, width, math.gcd(inputs, 128), 4, 4)


def linear(
    x: Float[Array, "... inputs"],
    kernel: Float[Array, "*outputs inputs"],
    *,
    norm: Norm | None,
    bias: Float[Array, "*outputs"] | None,
    activation: str | None,
    gated: bool,
    residual: Array | None,
    out_dtype: jnp.dtype,
    tiles: Tiles | None = None,
) -> Array:
    dtype, inputs, halves = x.dtype, x.shape[-1], 1 + gated
    rows, outputs = x.size // inputs, kernel.size // inputs // halves
    height, width, depth, warps, stages = tiles or tiles_for(rows, outputs, inputs, gated)
    # An RMS norm's divisor can wait until after the matmul, unless float16 overflows first.
    if norm is not None and (norm.bias is not None or dtype == jnp.float16):
        x, norm = norm(x), None

    def body(x: Ref, kernel: Ref, scale: Ref, bias: Ref, residual: Ref, out: Ref) -> None:
        row = pl.program_id(0) * height + jnp.arange(height)
        column = pl.program_id(1) * width + jnp.arange(width)
        inside = (row < rows)[:, None] & (column < outputs)
        # Past an edge the last row is read again, so that only the store needs a mask.
        from_row = jnp.minimum(row, rows - 1) if rows % height else row
        from_column = jnp.minimum(column, outputs - 1) if outputs % width else column
        if residual is not None:  # asked for first, so that the loop hides the wait
            earlier = residual[from_row[:, None], from_column[None]]

        def multiply(step: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            (totals, squares), part = carry, pl.ds(step * depth, depth)
            weights = [kernel[half, from_column, part].astype(dtype) for half in range(halves)]
            left = x[from_row, part]
            if scale is not None:
                left = left.astype(jnp.float32)
                squares, left = squares + left * left, (left * scale[part]).astype(dtype)
            if height == 1:
                products = [left.astype(jnp.float32) * right for right in weights]
            else:
                products = [jnp.dot(left, w.T, preferred_element_type=jnp.float32) for w in weights]
            return [a + b for a, b in zip(totals, products, strict=True)], squares

        zeros = jnp.zeros((width, depth) if height == 1 else (height, width), jnp.float32)
        start = [zeros] * halves, jnp.zeros((height, depth), jnp.float32)
        ys, squares = lax.fori_loop(0, inputs // depth, multiply, start)
        if height == 1:
            ys = [y.sum(1)[None] for y in ys]
        if norm is not None:
            ys = [y * lax.rsqrt(squares.sum(1) / inputs + norm.eps)[:, None] for y in ys]
        if bias is not None:
            ys = [y + bias[half, from_column] for half, y in enumerate(ys)]
        y = ys[0] if activation is None else ACTIVATIONS[activation](ys[0])
        y = y * ys[1] if gated else y
        y = y if residual is None else y + earlier
        plt.store(out.at[row[:, None], column[None]], y.astype(out_dtype), mask=inside)

    def shaped(array: Array | None, *shape: int) -> Any:
        return None if array is None else array.reshape(shape)

    out = triton_call(
        body,
        jax.ShapeDtypeStruct((rows, outputs), out_dtype),
        name="linear",
        grid=(pl.cdiv(rows, height), pl.cdiv(outputs, width)),
        warps=warps,
        stages=stages,
    )(
        x.reshape(rows, inputs),
        kernel.reshape(halves, outputs, inputs),
        None if norm is None else norm.scale,
        shaped(bias, halves, outputs),
        shaped(residual, rows, outputs),
    )
    return out.reshape(*x.shape[:-1], *kernel.shape[gated:-1])
