"""The batch-invariant backend of `experts`: the Hopper kernel for any number of tokens."""

from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels import triton_call
from atom_jax.kernels.experts import mosaic, triton
from atom_jax.kernels.experts.tiling import tile_height
from atom_jax.kernels.linear.invariant import unsplit_tiles


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"],
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None,
    gated: bool,
) -> Float[Array, "tokens choices outputs"]:
    """Which kernel runs depends on the matrix alone. Both sum its inputs from first to last."""
    tiles = mosaic.usual_tiles(tile_height(chosen, len(kernel)), kind=None)
    if mosaic.fits(kernel, x.dtype, gated, tiles) and not triton_call.interpreted():
        return mosaic.experts(x, kernel, chosen, activation=activation, gated=gated, tiles=tiles)
    y = triton.in_tiles(x, kernel, chosen, activation, gated, unsplit_tiles(0))
    return lax.optimization_barrier(y)
