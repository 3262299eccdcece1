"""The entry point of `experts`, and the conditions of its backends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.kernels.backends import Backend, Op, lazily
from atom_jax.kernels.experts import xla
from atom_jax.kernels.linear.op import Problem, matmul_obstacle
from atom_jax.kernels.quantized import Quantized, without_order

EXPERTS = Op(
    "experts",
    Backend("triton", lazily("experts.triton", "experts"), matmul_obstacle),
    Backend("xla", xla.experts),
)


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None = None,
    gated: bool = False,
    backend: str | Backend = "auto",
    device: jax.Device | None = None,
) -> Float[Array, "tokens choices outputs"]:
    """Run `linear` with `kernel[chosen]`, for each token and choice. No other expert is read.

    A choice outside the kernel's experts gives zeros: that expert lies on another device.
    """
    kernel, order = without_order(kernel)
    if order is not None:
        x = jnp.take_along_axis(x, order.at[chosen].get(mode="clip"), axis=-1)
    problem = Problem.of(x, kernel, activation, device)
    with jax.named_scope("grouped_matmul"):
        run = EXPERTS.choose(backend, problem).run
        return run(x, kernel, chosen, activation=activation, gated=gated)
