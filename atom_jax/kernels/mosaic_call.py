"""How every Mosaic GPU kernel is launched, and the layouts that they share."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

ROWS = 64  # the height of a wgmma
WGMMA = plgpu.Layout.WGMMA

Ref = Any
Scalar = Int[Array, ""]

# No sum crosses warps, so the shared memory kept for that can go to tiles.
_SETTINGS = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
kernel = functools.partial(plgpu.kernel, compiler_params=_SETTINGS)


def shared_tile(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the swizzled layout that the tensor cores read."""
    width = math.gcd(shape[-1], 64)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def div(a: Any, b: int) -> Any:
    """For operands that are not negative; `//` would spend instructions on the sign."""
    return lax.div(a, jnp.int32(b))


def rem(a: Any, b: int) -> Any:
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def along_rows(column: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(column, shape, [0])


def load_by_row(ref: Ref) -> Array:
    return plgpu.load(ref, layout=WGMMA.reduce(1), optimized=False)
