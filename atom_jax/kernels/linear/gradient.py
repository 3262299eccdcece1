"""`linear` for the differentiable pass."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from atom_jax.kernels.backends import Wanted
from atom_jax.kernels.fixed_order import with_gradient_of
from atom_jax.kernels.linear.op import linear
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized


def differentiable_linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    backend: Wanted,
    **options: Any,
) -> Array:
    """As `linear`, with the gradient of `xla`. "auto" is `xla` too: kernels gain for few rows."""

    def run(backend: Wanted, x: Array, kernel: Matrix, around: dict[str, Any]) -> Array:
        return linear(x, kernel, backend=backend, **around, **options)

    function: Any = functools.partial(run, "xla")
    if getattr(backend, "name", backend) not in ("auto", "xla"):
        function = with_gradient_of(function, functools.partial(run, backend))
    elif isinstance(kernel, Quantized):  # or the gradient would keep a plain copy of the model
        function = jax.checkpoint(function)
    return function(x, kernel, {"norm": norm, "bias": bias, "residual": residual})
