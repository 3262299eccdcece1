"""The reference backend of `linear`: XLA's own matmul, in the form that it runs fastest."""

import functools
from collections.abc import Callable
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, dense_beside


def _relu(x: Array) -> Array:
    """`jax.nn.relu`, without the custom gradient that JAX 0.11 cannot lower in a Mosaic kernel."""
    return jnp.where(x <= 0, 0, x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": _relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}
_FEW_ROWS = 128
_BY_LAST_AXES = ((1,), (1,)), ((), ())


class Epilogue(TypedDict):
    """The keywords of `linear` for what follows the matmul. `finish` applies them."""

    activation: str | None
    gated: bool
    out_dtype: jnp.dtype
    bias: NotRequired[Float[Array, "*outputs"] | None]
    residual: NotRequired[Array | None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _widening(rows: Array, matrix: Array, out_dtype: jnp.dtype) -> Array:
    """A 16-bit matmul with wider results. Left to JAX, its gradient would widen the matrix."""
    return lax.dot_general(rows, matrix, _BY_LAST_AXES, preferred_element_type=out_dtype)


@_widening.defjvp
def _widening_jvp(out_dtype: jnp.dtype, operands: tuple, tangents: tuple) -> tuple[Array, Array]:
    narrow = functools.partial(lax.dot_general, dimension_numbers=_BY_LAST_AXES)
    return _widening(*operands, out_dtype), jax.jvp(narrow, operands, tangents)[1].astype(out_dtype)


def _matmul(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    bias: Float[Array, "*outputs"] | None,
    out_dtype: jnp.dtype,
) -> Array:
    """`[..., inputs]` by `[*outputs, inputs]` gives `[..., *outputs]`."""
    # A GPU would otherwise round float32 operands to TF32.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def plain(rows: Array, matrix: Array) -> Array:
        if len(rows) == 1 and out_dtype != x.dtype:  # a GPU would widen the whole matrix first
            return plain(jnp.pad(rows, ((0, 7), (0, 0))), matrix)[:1]
        if out_dtype != x.dtype:
            return _widening(rows, matrix, out_dtype)
        return lax.dot_general(rows, matrix, _BY_LAST_AXES, precision)

    def weights_first(rows: Array, matrix: Array) -> Array:
        # A CPU repacks the right operand on every call, so that should be the small one. The
        # barriers keep the compiler from swapping them back.
        columns = lax.optimization_barrier(rows.T)
        product = lax.dot(matrix, columns, precision=precision, preferred_element_type=out_dtype)
        return lax.optimization_barrier(product).T

    # Given more than two axes, the CPU compiler transposes the kernel on every call.
    rows, matrix = (each.reshape(-1, x.shape[-1]) for each in dense_beside(x, kernel))
    if len(rows) <= _FEW_ROWS:
        y = lax.platform_dependent(rows, matrix, cpu=weights_first, default=plain)
    else:
        y = plain(rows, matrix)
    if bias is not None:  # while it is a matrix, so that cuBLAS adds it
        y += bias.astype(y.dtype).ravel()
    return y.reshape(*x.shape[:-1], *kernel.shape[:-1])


def finish(
    y: Float[Array, "..."],
    *,
    activation: str | None,
    gated: bool,
    out_dtype: jnp.dtype,
    bias: Float[Array, "*outputs"] | None = None,
    residual: Array | None = None,
) -> Array:
    """Apply a matmul's epilogue: the bias, the activation or gate, and the residual."""
    y = y if bias is None else y + bias.astype(y.dtype)
    if activation is not None:
        activate, y = ACTIVATIONS[activation], y.astype(jnp.float32)
        y = activate(y[..., 0, :]) * y[..., 1, :] if gated else activate(y)
    return y.astype(out_dtype) if residual is None else residual + y.astype(out_dtype)


def linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None,
    bias: Float[Array, "*outputs"] | None,
    activation: str | None,
    gated: bool,
    residual: Array | None,
    out_dtype: jnp.dtype,
) -> Array:
    y = _matmul(x if norm is None else norm(x), kernel, bias, out_dtype)
    return finish(y, activation=activation, gated=gated, out_dtype=out_dtype, residual=residual)
