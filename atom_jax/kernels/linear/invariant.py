"""The batch-invariant backend of `linear`. Each output sums its inputs from the first to the last.

The tensor cores then give a row the same bits in a tile of any size.
"""

from typing import Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels import fixed_order
from atom_jax.kernels.backends import mosaic_obstacle, target_device
from atom_jax.kernels.linear import mosaic_unsplit, xla
from atom_jax.kernels.linear.triton_norm import normed
from atom_jax.kernels.linear.triton_tiles import MOST_ROWS, Tiles, by_tile
from atom_jax.kernels.mosaic_call import ROWS
from atom_jax.kernels.norm import Norm

_FILLS_THE_GPU = 1024  # rows, from which wide tiles are still enough tiles


def unsplit_tiles(rows: int) -> Tiles:
    """Tiles in which no two programs share a sum."""
    tiles = Tiles.usual(MOST_ROWS, packed=False) if rows >= _FILLS_THE_GPU else Tiles(stages=4)
    return tiles._replace(programs_per_multiprocessor=0)


def linear(
    x: Float[Array, "... inputs"],
    kernel: Float[Array, "*outputs inputs"],
    *,
    norm: Norm | None,
    tiles: mosaic_unsplit.Tiles | None = None,
    **epilogue: Unpack[xla.Epilogue],
) -> Array:
    """Both kernels give the same bits. An activation is left to XLA, as it is with an adapter."""
    with fixed_order.tracing(True):  # a gradient may trace this later, and by itself
        rows = normed(x, norm).reshape(-1, x.shape[-1])
    matrix, out_dtype = kernel.reshape(-1, x.shape[-1]), jnp.dtype(epilogue["out_dtype"])
    residual = lax.optimization_barrier(epilogue.get("residual"))
    has_partial_tiles = len(rows) < ROWS or any(size % ROWS for size in matrix.shape)
    if has_partial_tiles or mosaic_obstacle(target_device()):
        y = by_tile(rows, kernel, None, None, len(rows), unsplit_tiles(len(rows)), out_dtype)
    else:
        added, is_last = None, epilogue["activation"] is None and epilogue.get("bias") is None
        if residual is not None and is_last and residual.dtype == out_dtype:
            added, residual = residual.reshape(len(rows), -1), None
        y = mosaic_unsplit.matmul(rows, matrix, added, out_dtype=out_dtype, tiles=tiles)
    epilogue["residual"] = residual
    return lax.optimization_barrier(
        xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **epilogue)
    )
