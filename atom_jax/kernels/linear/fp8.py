"""The W8A8 backend of `linear`: inputs are rounded to FP8, which tensor cores do twice as fast."""

from typing import Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.linear import triton, xla
from atom_jax.kernels.linear.triton_norm import to_fp8
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized


def linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None,
    **epilogue: Unpack[xla.Epilogue],
) -> Array:
    """Multiply in FP8, with a scale for each token. What this cannot speed up goes to `triton`."""
    rows = x.reshape(-1, x.shape[-1])
    by_row = isinstance(kernel, Quantized) and kernel.form.scaled_by_row
    if not by_row or len(rows) == 1 or epilogue["out_dtype"] != x.dtype:
        return triton.linear(x, kernel, norm=norm, **epilogue)
    assert isinstance(kernel, Quantized)
    (codes, steps), matrix = to_fp8(rows, norm), kernel.codes.reshape(-1, x.shape[-1])
    # Unscaled sums would overflow float16, and float32 would double what is written.
    y = lax.dot_general(codes, matrix, (((1,), (1,)), ((), ())), None, jnp.bfloat16)
    y = y * steps[:, None] * kernel.scales.ravel()
    return xla.finish(y.reshape(*x.shape[:-1], *kernel.shape[:-1]), **epilogue)
