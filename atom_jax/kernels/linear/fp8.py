"""FP8 by FP8, which the tensor cores do at twice the rate. The inputs are rounded for it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.linear import triton, xla
from atom_jax.kernels.linear.triton_norm import to_fp8
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized


def linear(
    x: Float[Array, "... inputs"], kernel: Matrix, *, norm: Norm | None, **after: Any
) -> Array:
    """Each row gets a scale of its own. What this cannot speed up goes to `triton`."""
    rows = x.reshape(-1, x.shape[-1])
    by_row = isinstance(kernel, Quantized) and kernel.form.scaled_by_row
    if not by_row or len(rows) == 1 or after["out_dtype"] != x.dtype:
        return triton.linear(x, kernel, norm=norm, **after)
    assert isinstance(kernel, Quantized)
    (codes, steps), matrix = to_fp8(rows, norm), kernel.codes.reshape(-1, x.shape[-1])
    # Unscaled sums would overflow float16, and float32 would double what is written.
    y = lax.dot_general(codes, matrix, (((1,), (1,)), ((), ())), None, jnp.bfloat16)
    y = y * steps[:, None] * kernel.scales.ravel()
    return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **after)
