"""FP8 by FP8, which the tensor cores do at twice the rate. The inputs are rounded for it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.linear import triton, xla
from atom_jax.kernels.linear.triton_norm import to_fp8
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized, scaled_by_row

EXACT_UP_TO = 16  # rows; so few are bound by reading the weights


def linear(
    x: Float[Array, "... inputs"], kernel: Matrix, *, norm: Norm | None, **after: Any
) -> Array:
    """Each row gets a scale of its own. What this cannot speed up goes to `triton`."""
    rows = x.reshape(-1, x.shape[-1])
    if not scaled_by_row(kernel) or len(rows) <= EXACT_UP_TO or after["out_dtype"] != x.dtype:
        return triton.linear(x, kernel, norm=norm, **after)
    assert isinstance(kernel, Quantized)
    (codes, steps), matrix = to_fp8(rows, norm), kernel.codes.reshape(-1, x.shape[-1])
    # Unscaled sums would overflow float16, and float32 would double what is written.
    y = lax.dot_general(codes, matrix, (((1,), (1,)), ((), ())), None, jnp.bfloat16)
    y = y * steps[:, None] * kernel.scales.ravel()
    return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **after)
