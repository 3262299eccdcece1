"""The Hopper backend of `experts`: which matmuls its kernel takes. The rest go to `triton`."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.kernels.experts import triton
from atom_jax.kernels.experts.mosaic_matmul import STRIPS, Tiles, matmul
from atom_jax.kernels.experts.mosaic_weights import can_read
from atom_jax.kernels.experts.tiling import tile_height
from atom_jax.kernels.experts.triton_tiling import tile_pairs
from atom_jax.kernels.mosaic_call import ROWS
from atom_jax.kernels.quantized import Matrix, Quantized


def usual_tiles(height: int, kind: str | None) -> Tiles:
    """High tiles are bound by arithmetic, and need the room. Low ones read longer runs."""
    if height == 128:
        return Tiles(height, chunk=64)
    return Tiles(height, chunk=192 if kind else 128)


def fits(kernel: Matrix, dtype: DTypeLike, gated: bool, tiles: Tiles) -> bool:
    """Whether the kernel can take these matrices."""
    outputs, width = kernel.shape[-2], tiles.consumers * ROWS * (1 if gated else STRIPS)
    return outputs >= width and outputs % ROWS == 0 and can_read(kernel, dtype)


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None,
    gated: bool,
    tiles: Tiles | None = None,
) -> Float[Array, "tokens choices outputs"]:
    """A grouped matmul. With `tiles`, the kernel takes even one token, for which it is slower."""
    count, outputs = kernel.shape[0], kernel.shape[-2]
    is_wanted = tiles is not None or len(chosen) > 1
    kind = kernel.kind if isinstance(kernel, Quantized) else None
    tiles = tiles or usual_tiles(tile_height(chosen, count), kind)
    if not (is_wanted and fits(kernel, x.dtype, gated, tiles)):
        return triton.experts(x, kernel, chosen, activation=activation, gated=gated)
    y = matmul(
        x.reshape(-1, x.shape[-1]),
        kernel,
        tile_pairs(chosen, count, tiles.height),
        pairs=chosen.size,
        activation=activation,
        gated=gated,
        tiles=tiles,
    )
    return y.reshape(*chosen.shape, outputs)
