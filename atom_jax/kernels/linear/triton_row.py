"""A GEMV with its norm and epilogue, as one Triton kernel. It uses no tensor core."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from atom_jax.kernels.linear.triton_runs import Runs, run_length
from atom_jax.kernels.linear.triton_unpack import as_stack
from atom_jax.kernels.linear.xla import ACTIVATIONS
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized
from atom_jax.kernels.triton_call import Ref, load, multiply_add, own_rows, triton_call

_Sums = tuple[list[Array], Array]  # of each half's products, and of the inputs' squares


class Tiles(NamedTuple):
    """How a program takes a matrix. It changes the speed but not the result."""

    outputs: int
    inputs: int  # or runs, if the matrix is quantised
    warps: int


def _tiles_for(kernel: Matrix, with_norm: bool, gated: bool, stacked: bool) -> Tiles:
    """The default tiles. Small programs keep the most reads in flight; two outputs share a norm."""
    outputs = math.prod(kernel.shape[gated:-1])
    if not isinstance(kernel, Quantized):
        if stacked and kernel.shape[-1] <= 1024:  # programs of one short row start too slowly
            return Tiles(math.gcd(outputs, 2 - gated), 256, 1)
        width = 2 if with_norm and not gated and outputs % 2 == 0 else 1
        return Tiles(width, min(pl.next_power_of_2(kernel.shape[-1]), 1024), 4)
    # With so few bytes a row, several must share each read of the inputs.
    inputs, width = kernel.shape[-1], 2 if kernel.kind == "fp8" else 4
    runs = min(pl.next_power_of_2(inputs // run_length(kernel)), 256 if inputs > 8192 else 128)
    return Tiles(math.gcd(outputs, width), runs, max(runs // 32, 1))


def by_row(
    x: Float[Array, "rows inputs"],
    kernel: Matrix,
    chosen: Int[Array, " pairs"] | None,
    *,
    activation: str | None,
    gated: bool,
    out_dtype: jnp.dtype,
    norm: Norm | None = None,
    bias: Float[Array, "*outputs"] | None = None,
    residual: Array | None = None,
    tiles: Tiles | None = None,
) -> Float[Array, " results"]:
    """Run `linear` for a single row, or for each of a few rows with the experts that it chose.

    With `chosen`, the kernel is a stack, and each row takes an equal run of the choices.
    """
    inputs, halves, pairs = x.shape[-1], 1 + gated, 1 if chosen is None else len(chosen)
    one = kernel if chosen is None else jax.eval_shape(lambda: jax.tree.map(lambda a: a[0], kernel))
    outputs, pairs_a_row = math.prod(one.shape[gated:-1]), pairs * inputs // x.size
    width, depth, warps = tiles or _tiles_for(one, norm is not None, gated, chosen is not None)
    length = run_length(kernel) if isinstance(kernel, Quantized) else 1

    def body(x: Ref, kernel: Ref, levels: Ref, chosen: Ref, *rest: Ref) -> None:
        scale, bias, residual, out = rest
        results = ours = own_rows(width)
        row: tuple[Array, ...] = ()
        matrices: list[Array | int] = list(range(halves))
        steps = pl.cdiv(inputs, depth * length)
        if chosen is not None:
            pair = pl.program_id(1)
            row, results = (lax.div(pair, pairs_a_row),), pair * outputs + ours
            matrices = [chosen[pair] * halves + half for half in matrices]
            steps *= ((matrices[0] >= 0) & (matrices[0] < kernel.shape[0])).astype(jnp.int32)
        earlier = None if residual is None else residual[ours]  # early, so the loop hides the wait

        def multiply(step: Array, sums: _Sums) -> _Sums:
            (totals, squares), part = sums, (step * depth + jnp.arange(depth))[None]
            inside = part < inputs if inputs % depth else None
            rows = [load(kernel.at[index, ours[:, None], part], inside) for index in matrices]
            left = load(x.at[*row, part], inside).astype(jnp.float32)
            if norm is not None:  # the norm's divisor can wait until after the sum
                squares += left * left
                left *= norm.gain(load(scale.at[part], inside))
            return [total + left * each for total, each in zip(totals, rows, strict=True)], squares

        def multiply_codes(step: Array, sums: _Sums) -> _Sums:
            (totals, squares), starts = sums, (step * depth + jnp.arange(depth))[None] * length
            inside = starts < inputs if inputs % (depth * length) else None
            runs = Runs(kernel, starts, inside)
            lefts = runs.inputs(x, *row)
            if norm is not None:
                for place, part in enumerate(runs.inputs(scale)):
                    squares = multiply_add(lefts[place], lefts[place], squares)
                    lefts[place] *= norm.gain(part)
            pairs = zip((runs.codes(index, ours) for index in matrices), totals, strict=True)
            return [each.add_products(lefts, levels, total) for each, total in pairs], squares

        add_step = multiply_codes if isinstance(kernel, Quantized) else multiply
        start = (
            [jnp.zeros((width, depth), jnp.float32)] * halves,
            jnp.zeros((1, depth), jnp.float32),
        )
        totals, squares = lax.fori_loop(0, steps, add_step, start)
        ys = [total.sum(1) for total in totals]
        if norm is not None:
            ys = [y * lax.rsqrt(squares.sum(1) / inputs + norm.eps) for y in ys]
        if bias is not None:
            ys = [y + bias[half, ours] for half, y in enumerate(ys)]
        y = ys[0] if activation is None else ACTIVATIONS[activation](ys[0])
        y = y * ys[1] if gated else y
        out[results] = (y if earlier is None else y + earlier).astype(out_dtype)

    out_type = jax.ShapeDtypeStruct((pairs * outputs,), out_dtype)
    grid = (outputs // width,) if chosen is None else (outputs // width, pairs)
    return triton_call(body, out_type, name="linear", grid=grid, warps=warps)(
        x.ravel() if chosen is None else x,
        *as_stack(kernel, outputs),
        chosen,
        None if norm is None else norm.scale,
        None if bias is None else bias.reshape(halves, outputs),
        None if residual is None else residual.ravel(),
    )
