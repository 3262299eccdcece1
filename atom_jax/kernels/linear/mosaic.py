"""The Hopper backend of `linear`: which kernel takes which matmul. The rest go to `triton`."""

import math
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, Float

from atom_jax.kernels.linear import mosaic_decode, mosaic_quantized, triton, xla
from atom_jax.kernels.linear.op import FEW_ROWS
from atom_jax.kernels.linear.triton_norm import normed
from atom_jax.kernels.mosaic_call import ROWS
from atom_jax.kernels.mosaic_rows import FEWEST
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized


def linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None,
    prefetch: bool = False,
    tiles: Any = None,
    **epilogue: Unpack[xla.Epilogue],
) -> Array:
    """Run `linear` with the kernel that suits this many rows and this kind of matrix.

    `tiles` are those of `mosaic_quantized`, or for a plain matrix those of `mosaic_decode`. With
    them, that kernel takes even the numbers of rows for which others are faster.
    """
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(kernel, Quantized):
        if mosaic_quantized.fits(kernel, len(rows)) and epilogue["out_dtype"] == x.dtype:
            tiles = tiles or mosaic_quantized.Tiles()
            y = mosaic_quantized.matmul(normed(rows, norm), kernel, tiles)
            return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **epilogue)
    elif tiles is not None or 1 < len(rows) <= FEW_ROWS:
        outputs = kernel.shape[epilogue["gated"] : -1]
        if math.prod(outputs) % ROWS == 0 == x.shape[-1] % ROWS and kernel.dtype == x.dtype:
            y = _for_few_rows(rows, kernel, norm, prefetch, tiles, **epilogue)
            return y.reshape(*x.shape[:-1], *outputs)
    return triton.linear(x, kernel, norm=norm, **epilogue)


def _for_few_rows(
    x: Float[Array, "rows inputs"],
    kernel: Float[Array, "*outputs inputs"],
    norm: Norm | None,
    prefetch: bool,
    tiles: mosaic_decode.Tiles | None,
    **epilogue: Unpack[xla.Epilogue],
) -> Float[Array, "rows outputs"]:
    def padded(rows: Array) -> Array:
        return jnp.pad(rows.reshape(len(x), -1), ((0, -len(x) % FEWEST), (0, 0)))

    # The kernel rounds the rows before it divides them, which in float16 could overflow.
    if norm is not None and (norm.bias is not None or x.dtype != jnp.bfloat16):
        x, norm = normed(x, norm), None
    bias, residual = epilogue.get("bias"), epilogue.get("residual")
    y = mosaic_decode.linear(
        padded(x),
        kernel.reshape(-1, x.shape[-1]),
        norm,
        None if bias is None else bias.ravel(),
        None if residual is None else padded(residual),
        activation=epilogue["activation"],
        gated=epilogue["gated"],
        out_dtype=epilogue["out_dtype"],
        prefetch=prefetch,
        tiles=tiles or mosaic_decode.Tiles(),
    )
    return y[: len(x)]
