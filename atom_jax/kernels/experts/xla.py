"""The reference backend of `experts`. On a CPU, `lax.ragged_dot` would run every expert."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.experts.tiling import Tiling, tile_pairs, usual_share
from atom_jax.kernels.linear import linear
from atom_jax.kernels.quantized import Quantized

_LEAST_ROWS = 8  # so few cost little more than reading the expert


def _tile_rows(chosen: Int[Array, "tokens choices"], experts: int) -> int:
    return min(max(usual_share(chosen, experts), _LEAST_ROWS), len(chosen))


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None,
    gated: bool,
) -> Float[Array, "tokens choices outputs"]:
    count, outputs = kernel.shape[0], kernel.shape[-2]
    rows = _tile_rows(chosen, count)
    flat, pairs_a_row = x.reshape(-1, x.shape[-1]), chosen.shape[1] // x.shape[1]

    def multiply(tile: Tiling) -> Float[Array, "rows outputs"]:
        matrix = jax.tree.map(lambda part: part[tile.experts], kernel)
        left = flat.at[tile.pairs // pairs_a_row].get(mode="fill", fill_value=0)
        return linear(left, matrix, activation=activation, gated=gated, backend="xla")

    def multiply_unless_spare(tile: Tiling) -> Float[Array, "rows outputs"]:
        spare = jnp.zeros((rows, outputs), x.dtype)
        return lax.cond(tile.experts < count, multiply, lambda _: spare, tile)

    tiling = tile_pairs(chosen, count, rows)
    out = jnp.zeros((chosen.size, outputs), x.dtype)
    out = out.at[tiling.pairs].set(lax.map(multiply_unless_spare, tiling), mode="drop")
    return out.reshape(*chosen.shape, outputs)


def of_matrices(
    x: Float[Array, "tokens #choices inputs"],
    d_y: Float[Array, "tokens choices outputs"],
    chosen: Int[Array, "tokens choices"],
    experts: int,
) -> Float[Array, "experts outputs inputs"]:
    """The gradient of the matrices: for each expert, the sum of its pairs' outer products."""
    rows, pairs_a_row = _tile_rows(chosen, experts), chosen.shape[1] // x.shape[1]
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None  # and not TF32

    def add_tile(total: Array, tile: Tiling) -> tuple[Array, None]:
        left, right = (
            each.reshape(-1, each.shape[-1]).at[pairs].get(mode="fill", fill_value=0)
            for each, pairs in ((d_y, tile.pairs), (x, tile.pairs // pairs_a_row))
        )
        product = jnp.dot(left.T, right, precision=precision, preferred_element_type=jnp.float32)
        return total.at[tile.experts].add(product, mode="drop"), None

    zeros = jnp.zeros((experts, d_y.shape[-1], x.shape[-1]), jnp.float32)
    return lax.scan(add_tile, zeros, tile_pairs(chosen, experts, rows))[0].astype(x.dtype)
