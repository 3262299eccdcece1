"""The entry point of `experts`, and the conditions of its backends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.kernels.backends import Backend, Op, Wanted, lazily, mosaic_obstacle
from atom_jax.kernels.experts import xla
from atom_jax.kernels.linear.op import Problem, call_of, invariant_obstacle, matmul_obstacle
from atom_jax.kernels.quantized import Quantized, without_order

EXPERTS = Op[Problem](
    "experts",
    Backend(
        "mosaic",
        lazily("experts.mosaic", "experts"),
        lambda problem: mosaic_obstacle(problem.device) or matmul_obstacle(problem),
    ),
    Backend("triton", lazily("experts.triton", "experts"), matmul_obstacle),
    Backend(
        "invariant",
        lazily("experts.invariant", "experts"),
        lambda problem: mosaic_obstacle(problem.device) or invariant_obstacle(problem),
        outpaced=lambda problem: True,
    ),
    Backend("xla", xla.experts),
)


def experts(
    x: Float[Array, "tokens #choices inputs"],
    kernel: Float[Array, "experts *halves outputs inputs"] | Quantized,
    chosen: Int[Array, "tokens choices"],
    *,
    activation: str | None = None,
    gated: bool = False,
    zeros_elsewhere: bool = True,
    backend: Wanted = "auto",
    device: jax.Device | None = None,
) -> Float[Array, "tokens choices outputs"]:
    """Run `linear` with `kernel[chosen]`, for each token and choice. No other expert is read.

    A choice outside the kernel's experts is of one on another device, and gives zeros. Without
    `zeros_elsewhere` it may give anything, which saves a pass over the results.
    """
    kernel, order = without_order(kernel)
    if order is not None:
        x = jnp.take_along_axis(x, order.at[chosen].get(mode="clip"), axis=-1)
    problem = Problem.of(x, kernel, activation, device)
    with jax.named_scope("grouped_matmul"):
        run = EXPERTS.choose(backend, problem, call_of(chosen.size, kernel, gated)).run
        y = run(x, kernel, chosen, activation=activation, gated=gated)
    is_here = (chosen >= 0) & (chosen < kernel.shape[0])
    return jnp.where(is_here[..., None], y, 0) if zeros_elsewhere else y
