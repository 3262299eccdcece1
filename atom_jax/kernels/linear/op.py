"""The entry point of `linear`, and the conditions of its backends."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from atom_jax.kernels.backends import (
    Backend,
    Call,
    Op,
    Wanted,
    lazily,
    mosaic_obstacle,
    triton_obstacle,
)
from atom_jax.kernels.linear import xla
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Form, Matrix, Quantized, without_order

FEW_ROWS = 32  # up to here, one kernel for the whole op beats cuBLAS and the kernels around it


class Problem(NamedTuple):
    """What decides whether a backend of `linear` or `experts` can run, and which is fastest."""

    device: jax.Device
    dtype: DTypeLike
    activation: str | None
    fp8_bytes: int = 0  # the size of the weights, if they are FP8
    form: Form | None = None  # of the weights, if they are quantised

    @classmethod
    def of(
        cls, x: Array, kernel: Matrix, activation: str | None, device: jax.Device | None
    ) -> "Problem":
        form = kernel.form if isinstance(kernel, Quantized) else None
        fp8_bytes = math.prod(kernel.shape) if form and form.kind == "fp8" else 0
        return cls(device or jax.devices()[0], x.dtype, activation, fp8_bytes, form)


def matmul_obstacle(problem: Problem) -> str | None:
    """What keeps the Triton matmuls from running, if anything does."""
    if problem.activation == "gelu":
        return "it has the tanh form of gelu only"
    return triton_obstacle(problem.device, problem.dtype, problem.fp8_bytes)


def invariant_obstacle(problem: Problem) -> str | None:
    """What keeps the batch-invariant matmuls from running."""
    if problem.form is not None:
        return "it needs weights that are not quantised"
    return triton_obstacle(problem.device, problem.dtype)


LINEAR = Op[Problem](
    "linear",
    Backend(
        "fp8",
        lazily("linear.fp8", "linear"),
        lambda problem: matmul_obstacle(problem._replace(fp8_bytes=problem.fp8_bytes or 1)),
        outpaced=lambda problem: not (problem.form and problem.form.scaled_by_row),
    ),
    Backend(
        "mosaic",
        lazily("linear.mosaic", "linear"),
        lambda problem: mosaic_obstacle(problem.device) or matmul_obstacle(problem),
    ),
    Backend("triton", lazily("linear.triton", "linear"), matmul_obstacle),
    Backend(
        "invariant",
        lazily("linear.invariant", "linear"),
        invariant_obstacle,
        outpaced=lambda problem: True,
    ),
    Backend("xla", xla.linear),
)


def call_of(rows: int, kernel: Matrix, gated: bool) -> Call:
    """A matmul, as tuning knows it. For `experts`, the rows are pairs of a token and a choice."""
    *outputs, inputs = kernel.shape
    if isinstance(kernel, Quantized):
        form = f"{kernel.kind} in {kernel.form.groups} groups"
    else:
        form = f"{8 * kernel.dtype.itemsize} bits"
    return Call.of(f"{inputs} to {math.prod(outputs)}{', gated' * gated}, {form}", rows)


def linear(
    x: Float[Array, "... inputs"],
    kernel: Matrix,
    *,
    norm: Norm | None = None,
    bias: Float[Array, "*outputs"] | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Array | None = None,
    out_dtype: jnp.dtype | None = None,
    prefetch: bool = False,
    backend: Wanted = "auto",
    device: jax.Device | None = None,
) -> Array:
    """`residual + activation(norm(x) @ kernel.T + bias)`, of shape `[..., *outputs]`.

    If `gated`, the kernel is `[2, outputs, inputs]`, and the activated first half multiplies the
    second. A backend may be passed a `Quantized` kernel, but never one with an order.

    `prefetch` promises that the kernel and the norm are arguments of the program, not results of
    it. `mosaic` then starts reading them while the kernels before it still run.
    """
    kernel, order = without_order(kernel)
    if order is not None:
        x, norm = (x if norm is None else norm(x))[..., order[0]], None
    call = call_of(math.prod(x.shape[:-1]), kernel, gated)
    chosen = LINEAR.choose(backend, Problem.of(x, kernel, activation, device), call)
    hints = {"prefetch": True} if prefetch and chosen.name == "mosaic" else {}
    return chosen.run(
        x,
        kernel,
        norm=norm,
        bias=bias,
        activation=activation,
        gated=gated,
        residual=residual,
        out_dtype=jnp.dtype(out_dtype or x.dtype),
        **hints,
    )
