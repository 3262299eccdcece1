"""The Triton backend of `experts`. Both kernels look up their expert, so they read no other."""

from typing import Any

from jaxtyping import Array, Float, Int

from atom_jax.kernels.experts.tiling import tile_height
from atom_jax.kernels.experts.triton_tiling import tile_pairs
from atom_jax.kernels.linear.triton_row import by_row
from atom_jax.kernels.linear.triton_tiles import Tiles, by_tile
from atom_jax.kernels.linear.triton_unpack import can_unpack
from atom_jax.kernels.linear.xla import Epilogue, finish
from atom_jax.kernels.quantized import Matrix, Quantized, dense_beside


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None,
    gated: bool,
    tiles: Any = None,
) -> Float[Array, "tokens choices outputs"]:
    """A grouped matmul. `tiles` are `triton_row`'s for one token, or else `triton_tiles`'s."""
    if not can_unpack(kernel):
        x, kernel = dense_beside(x, kernel)
    if len(chosen) > 1:
        return in_tiles(x, kernel, chosen, activation, gated, tiles)
    # One token's experts all differ, so sorting would gain nothing.
    epilogue: Epilogue = {"activation": activation, "gated": gated, "out_dtype": x.dtype}
    y = by_row(x.reshape(-1, x.shape[-1]), kernel, chosen.ravel(), tiles=tiles, **epilogue)
    return y.reshape(*chosen.shape, -1)


def in_tiles(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Matrix,
    chosen: Int[Array, "tokens choices"],
    activation: str | None,
    gated: bool,
    tiles: Tiles | None,
) -> Float[Array, "tokens choices outputs"]:
    """Sort the pairs into tiles of one expert each, and multiply those on the tensor cores."""
    tiling = tile_pairs(chosen, kernel.shape[0], tile_height(chosen, kernel.shape[0]))
    y = by_tile(
        x.reshape(-1, x.shape[-1]), kernel, tiling.experts, tiling.pairs, chosen.size, tiles
    )
    y = y.reshape(*chosen.shape, *kernel.shape[1:-1])
    return finish(y, activation=activation, gated=gated, out_dtype=x.dtype)
