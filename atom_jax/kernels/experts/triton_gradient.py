"""The gradient of the experts' matrices. A program sums one tile of it over its expert's pairs."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from atom_jax.kernels.triton_call import Ref, load, triton_call

_SIDE = 128
_PAIRS_AT_ONCE = 32


def of_matrices(
    x: Float[Array, "tokens #choices inputs"],
    d_y: Float[Array, "tokens choices outputs"],
    chosen: Int[Array, "tokens choices"],
    experts: int,
) -> Float[Array, "experts outputs inputs"]:
    """`xla.of_matrices`, on the tensor cores."""
    (inputs, outputs), pairs_a_row = (x.shape[-1], d_y.shape[-1]), chosen.shape[1] // x.shape[1]
    order = jnp.argsort(chosen.ravel())
    edges = (chosen.ravel() < jnp.arange(experts + 1)[:, None]).sum(1)

    def kernel(x: Ref, d_y: Ref, order: Ref, edges: Ref, out: Ref) -> None:
        column, row = (pl.program_id(axis) * _SIDE + jnp.arange(_SIDE) for axis in range(2))
        expert = pl.program_id(2)
        first, end = edges[expert], edges[expert + 1]

        def add_pairs(step: Array, total: Array) -> Array:
            at = (first + step * _PAIRS_AT_ONCE + jnp.arange(_PAIRS_AT_ONCE))[:, None]
            pair = order[jnp.minimum(at, end - 1)]
            left = load(d_y.at[pair, row[None]], (at < end) & (row < outputs)[None])
            place = x.at[lax.div(pair, pairs_a_row), column[None]]
            right = load(place, (at < end) & (column < inputs)[None])
            return total + jnp.dot(left.T, right, preferred_element_type=jnp.float32)

        steps = lax.div(end - first + _PAIRS_AT_ONCE - 1, _PAIRS_AT_ONCE)
        total = lax.fori_loop(0, steps, add_pairs, jnp.zeros((_SIDE, _SIDE), jnp.float32))
        inside = (row < outputs)[:, None] & (column < inputs)[None]
        plt.store(out.at[expert, row[:, None], column[None]], total.astype(out.dtype), mask=inside)

    out_type = jax.ShapeDtypeStruct((experts, outputs, inputs), x.dtype)
    grid = pl.cdiv(inputs, _SIDE), pl.cdiv(outputs, _SIDE), experts
    call = triton_call(kernel, out_type, name="experts_gradient", grid=grid, warps=4, stages=5)
    return call(x.reshape(-1, inputs), d_y.reshape(-1, outputs), order, edges)
