"""The Triton backend of `linear`: which kernel takes which matmul.

For one row the whole op is one kernel, since there a launch costs as much as a matmul.
For more rows cuBLAS is faster, and only the norm is a kernel of ours: XLA makes it two or three.
A quantised matrix is unpacked in a kernel, until there are rows enough to pay for a plain copy.
"""

from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, Float

from atom_jax.kernels.linear import xla
from atom_jax.kernels.linear.triton_norm import normed
from atom_jax.kernels.linear.triton_row import by_row
from atom_jax.kernels.linear.triton_tiles import by_tile
from atom_jax.kernels.linear.triton_unpack import can_unpack
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import LEVELS, Matrix, Quantized

_UNPACK_UP_TO = 128  # rows
_FEW_RESULTS = 256 * 512  # so few that cuBLAS would leave most of the GPU idle
_PART = 512  # inputs, in each of such a matmul's partial sums


def _beats_a_copy(kernel: Matrix, rows: int) -> bool:
    """Whether unpacking in the kernel is faster than dequantising a copy for cuBLAS.

    Looking levels up beside the tensor cores is several times slower than the copy.
    """
    return isinstance(kernel, Quantized) and kernel.kind not in LEVELS and rows <= _UNPACK_UP_TO


def _gains_from_parts(rows: Float[Array, "rows inputs"], kernel: Array) -> bool:
    """Whether a matmul has long sums and few results, as an adapter's first factor has."""
    count, inputs = rows.shape
    outputs = kernel.size // inputs
    is_long = inputs % _PART == 0 and inputs >= 8 * _PART
    return is_long and outputs <= 512 and count * outputs <= _FEW_RESULTS


def _in_parts(rows: Float[Array, "rows inputs"], kernel: Array) -> Float[Array, "rows outputs"]:
    """Split-K, as one batched matmul and a sum that XLA fuses with what follows."""
    parts = (each.reshape(-1, rows.shape[1] // _PART, _PART) for each in (rows, kernel))
    return jnp.einsum("rpi,opi->pro", *parts, preferred_element_type=jnp.float32).sum(0)


def linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None,
    tiles: Any = None,
    **epilogue: Unpack[xla.Epilogue],
) -> Array:
    """Run `linear` with the kernels that suit this many rows and this kind of matrix.

    `tiles` are those of `triton_row` for one row, and otherwise of `triton_tiles`. With them, a
    quantised matrix is unpacked in the kernel even where a copy would be faster.
    """
    rows, unpacks = x.reshape(-1, x.shape[-1]), can_unpack(kernel)
    if norm is not None and norm.bias is not None:
        return linear(norm(x), kernel, norm=None, tiles=tiles, **epilogue)
    if len(rows) == 1 and (unpacks or not isinstance(kernel, Quantized)):
        y = by_row(x, kernel, None, norm=norm, tiles=tiles, **epilogue)
        return y.reshape(*x.shape[:-1], *kernel.shape[epilogue["gated"] : -1])
    wanted = tiles is not None or _beats_a_copy(kernel, len(rows))
    if wanted and unpacks and epilogue["out_dtype"] == x.dtype:
        y = by_tile(normed(rows, norm), kernel, None, None, len(rows), tiles)
        return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **epilogue)
    if not isinstance(kernel, Quantized) and _gains_from_parts(rows, kernel):
        y = _in_parts(normed(rows, norm), kernel).astype(epilogue["out_dtype"])
        return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **epilogue)
    return xla.linear(normed(x, norm), kernel, norm=None, **epilogue)
