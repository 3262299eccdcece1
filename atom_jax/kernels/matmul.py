"""Activations times weights: XLA's own matmul, in the form that it runs fastest."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_FEW_ROWS = 128


def matmul(
    x: Float[Array, "... inputs"], kernel: Float[Array, "*outputs inputs"], out_dtype: jnp.dtype
) -> Array:
    """`[..., inputs]` by `[*outputs, inputs]` gives `[..., *outputs]`."""
    # A GPU would otherwise round float32 operands to TF32.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def plain(rows: Array, matrix: Array) -> Array:
        return lax.dot_general(rows, matrix, (((1,), (1,)), ((), ())), precision, out_dtype)

    def weights_first(rows: Array, matrix: Array) -> Array:
        # A CPU repacks the right operand on every call, so that should be the small one. The
        # barriers keep the compiler from swapping them back.
        columns = lax.optimization_barrier(rows.T)
        product = lax.dot(matrix, columns, precision=precision, preferred_element_type=out_dtype)
        return lax.optimization_barrier(product).T

    # Given more than two axes, the CPU compiler transposes the kernel on every call.
    rows, matrix = x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype).reshape(-1, x.shape[-1])
    if len(rows) <= _FEW_ROWS:
        y = lax.platform_dependent(rows, matrix, cpu=weights_first, default=plain)
    else:
        y = plain(rows, matrix)
    return y.reshape(*x.shape[:-1], *kernel.shape[:-1])
