"""`experts` with a gradient that is two more grouped matmuls, on any backend."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.kernels.backends import Wanted, lazily
from atom_jax.kernels.experts import xla
from atom_jax.kernels.experts.op import experts
from atom_jax.kernels.fixed_order import with_gradient_of
from atom_jax.kernels.linear.op import Problem, matmul_obstacle
from atom_jax.kernels.linear.xla import finish
from atom_jax.kernels.quantized import Quantized, dense_beside

Inputs = Float[Array, "tokens #choices inputs"]
Matrices = Float[Array, "experts outputs inputs"]
Chosen = Int[Array, "tokens choices"]
Outputs = Float[Array, "tokens choices outputs"]


def differentiable_experts(
    x: Inputs,
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Chosen,
    *,
    activation: str | None = None,
    gated: bool = False,
    zeros_elsewhere: bool = True,
    backend: Wanted = "auto",
    device: jax.Device | None = None,
) -> Outputs:
    """As `experts`, but always with zeros elsewhere: the gradient would multiply what is there.

    If `xla` is asked for by name, JAX differentiates it itself, slowly but in any mode.
    """
    options: dict[str, Any] = {"activation": activation, "gated": gated, "device": device}
    whole_op = functools.partial(experts, backend=backend, **options)
    if (name := getattr(backend, "name", backend)) == "xla":
        return experts(x, kernel, chosen, backend=backend, **options)
    if name == "invariant":  # the activation too must be the engine's
        reference = functools.partial(differentiable_experts, **options)
        return with_gradient_of(reference, whole_op)(x, kernel, chosen)

    def multiply(x: Inputs, kernel: Array | Quantized) -> Outputs:
        x, matrices = dense_beside(x, kernel)
        matrices = matrices.reshape(len(matrices), -1, x.shape[-1])
        return _multiply(x, matrices, chosen, backend, device)

    # A gradient dequantises the matrices again, or it would keep a plain copy of the model.
    y = (jax.checkpoint(multiply) if isinstance(kernel, Quantized) else multiply)(x, kernel)
    y = y.reshape(*chosen.shape, *kernel.shape[1:-1])
    return finish(y, activation=activation, gated=gated, out_dtype=x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _multiply(
    x: Inputs, matrices: Matrices, chosen: Chosen, backend: Wanted, device: jax.Device | None
) -> Outputs:
    return experts(x, matrices, chosen, backend=backend, device=device)


def _forward(
    x: Inputs, matrices: Matrices, chosen: Chosen, backend: Wanted, device: jax.Device | None
) -> tuple[Outputs, tuple[Inputs, Matrices, Chosen]]:
    return _multiply(x, matrices, chosen, backend, device), (x, matrices, chosen)


def _backward(
    backend: Wanted,
    device: jax.Device | None,
    saved: tuple[Inputs, Matrices, Chosen],
    d_y: Outputs,
) -> tuple[Inputs, Matrices, None]:
    x, matrices, chosen = saved
    d_x = _multiply(d_y, matrices.swapaxes(1, 2), chosen, backend, device)
    if x.shape != d_x.shape:
        d_x = d_x.sum(1, keepdims=True, dtype=jnp.float32).astype(x.dtype)
    has_kernel = matmul_obstacle(Problem.of(x, matrices, None, device)) is None
    run = lazily("experts.triton_gradient", "of_matrices") if has_kernel else xla.of_matrices
    return d_x, run(x, d_y, chosen, len(matrices)), None


_multiply.defvjp(_forward, _backward)
