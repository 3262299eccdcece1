"""The entry point of `routing`."""

import jax

from atom_jax.kernels.backends import Backend, Op, lazily, triton_obstacle
from atom_jax.kernels.routing import xla
from atom_jax.kernels.routing.xla import Routes, Scores

# Only the device decides which backend can run.
ROUTING = Op[jax.Device](
    "routing",
    Backend("triton", lazily("routing.triton", "choose_experts"), triton_obstacle),
    Backend("xla", xla.choose_experts),
)


def choose_experts(
    scores: Scores,
    *,
    count: int,
    renormalise: bool,
    backend: str | Backend = "auto",
    device: jax.Device | None = None,
) -> Routes:
    """Each token's `count` best experts, best first, and their softmax: vLLM's `topk_softmax`.

    With `renormalise`, a token's shares add up to 1. Only the `xla` backend has a gradient.
    """
    with jax.named_scope("routing"):
        run = ROUTING.choose(backend, device or jax.devices()[0]).run
        return run(scores, count=count, renormalise=renormalise)
