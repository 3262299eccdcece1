"""The entry point of `draw`, and the conditions of its backends."""

import jax
from jaxtyping import Array, Int

from atom_jax.kernels.backends import Backend, Op, lazily, triton_obstacle
from atom_jax.kernels.draw import xla
from atom_jax.kernels.draw.params import DrawParams, Logits

# Only the device decides which backend can run.
DRAW = Op[jax.Device](
    "draw",
    Backend("triton", lazily("draw.triton", "draw"), triton_obstacle),
    Backend("xla", xla.draw),
)


def draw(
    logits: Logits,
    params: DrawParams,
    *,
    num_tokens: int,
    backend: str | Backend = "auto",
    device: jax.Device | None = None,
) -> Int[Array, " rows"]:
    """Sample a token for each row of logits, among the first `num_tokens` ids.

    The filters apply in the order min-p, top-k, top-p, and keep any token that ties with the last
    one kept.

    A row with a NaN, with plus infinity, or with nothing but minus infinity gives `FAILED`.
    Backends draw from the same distribution, but use the key in different ways.
    """
    with jax.named_scope("draw"):
        run = DRAW.choose(backend, device or jax.devices()[0]).run
        return run(logits, params, num_tokens=num_tokens)
