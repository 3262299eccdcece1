"""The Triton backend of `experts`. Both kernels look up their expert, so they read no other."""

from typing import Any

from jaxtyping import Array, Float, Int

from atom_jax.kernels.experts.tiling import tile_height
from atom_jax.kernels.experts.triton_tiling import tile_pairs
from atom_jax.kernels.linear.triton_row import by_row
from atom_jax.kernels.linear.triton_tiles import by_tile
from atom_jax.kernels.linear.triton_unpack import can_unpack
from atom_jax.kernels.linear.xla import Epilogue, finish
from atom_jax.kernels.quantized import Quantized, dense_beside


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
    count, rows = kernel.shape[0], x.reshape(-1, x.shape[-1])
    epilogue: Epilogue = {"activation": activation, "gated": gated, "out_dtype": x.dtype}
    if not can_unpack(kernel):
        rows, kernel = dense_beside(rows, kernel)
    if len(chosen) == 1:  # its experts all differ, so sorting would gain nothing
        return by_row(rows, kernel, chosen.ravel(), tiles=tiles, **epilogue).reshape(
            *chosen.shape, -1
        )
    tiling = tile_pairs(chosen, count, tile_height(chosen, count))
    y = by_tile(rows, kernel, *tiling, chosen.size, tiles)
    return finish(y.reshape(*chosen.shape, *kernel.shape[1:-1]), **epilogue)
