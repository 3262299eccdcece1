"""`linear` for the differentiable pass."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from atom_jax.kernels.backends import Backend
from atom_jax.kernels.linear.op import linear
from atom_jax.kernels.quantized import Matrix, Quantized


def differentiable_linear(
    x: Float[Array, "... inputs"], kernel: Matrix, *, backend: str | Backend, **options: Any
) -> Array:
    """As `linear`. The kernels have no gradients, and gain only for few rows, so "auto" is `xla`."""
    run = functools.partial(linear, backend="xla" if backend == "auto" else backend, **options)
    # A gradient dequantises the matrix again, or it would keep a plain copy of the model.
    return (jax.checkpoint(run) if isinstance(kernel, Quantized) else run)(x, kernel)
