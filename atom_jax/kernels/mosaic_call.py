"""How every Mosaic GPU kernel is launched, and the layouts that they share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int

ROWS = 64  # the height of a wgmma
WGMMA = plgpu.Layout.WGMMA
SHARED_BYTES = 224 << 10  # that a block's tiles may take

Ref = Any  # a kernel's view of memory, or a pytree of them
Scalar = Int[Array, ""]


def kernel(body: Callable[..., None], *, reduction_bytes: int = 0, **options: Any) -> Any:
    """A function that launches `body`. Only sums across warps need `reduction_bytes`."""
    settings = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=reduction_bytes)
    return plgpu.kernel(body, compiler_params=settings, **options)


def wait_for_inputs() -> None:
    """Programmatic dependent launch: wait for the kernel before, and let the next one start.

    Up to here a kernel may read only what no kernel writes. In this order at most two kernels run
    at once, as with XLA's own.
    """
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()


def input_type() -> plgpu.RefType:
    """A kernel's input, for `inline_mgpu`. From 0.12 on, JAX must be told that it is only read."""
    read_only: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(**read_only)


def shared_tile(shape: tuple[int, ...], dtype: DTypeLike, widest: int = 64) -> pl.MemoryRef:
    """Shared memory in the swizzled layout that the tensor cores read.

    A wgmma sums over a multiple of the swizzle's width, which is at most `widest`.
    """
    width = math.gcd(shape[-1], widest)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def div(a: Scalar, b: int) -> Scalar:
    """`a // b` for operands that are not negative, with no instructions spent on the sign."""
    return lax.div(a, jnp.int32(b))


def rem(a: Scalar, b: int) -> Scalar:
    """`a % b` for operands that are not negative."""
    return lax.rem(a, jnp.int32(b))


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    """Each element's index along `axis`, in the tensor cores' layout."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def along_rows(column: Array, shape: tuple[int, ...]) -> Array:
    """A number for each row, broadcast to `shape`."""
    return lax.broadcast_in_dim(column, shape, [0])


def load_by_row(ref: Ref) -> Array:
    """Load a number for each row, into the threads that hold that row."""
    return plgpu.load(ref, layout=WGMMA.reduce(1), optimized=False)
