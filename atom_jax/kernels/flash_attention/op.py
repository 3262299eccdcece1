"""The entry point of `flash_attention`, and the conditions of its backends."""

import jax
from jaxtyping import Array, Float

from atom_jax.kernels.backends import Backend, Op, lazily
from atom_jax.kernels.flash_attention import xla
from atom_jax.kernels.packing import PAGE_SIZE, Packing
from atom_jax.kernels.paged_attention import ATTENTION, AttentionVariant, Problem
from atom_jax.kernels.paged_attention.layout import WIDEST_HEAD, Queries


def _mosaic_obstacle(problem: Problem) -> str | None:
    if obstacle := ATTENTION.named("mosaic").obstacle(problem):  # which runs the forward pass
        return obstacle
    if problem.head_dim > WIDEST_HEAD:
        return f"it needs a head size of at most {WIDEST_HEAD}, not {problem.head_dim}"
    return "it has no ALiBi" if "slopes" in problem.features else None


FLASH_ATTENTION = Op(
    "flash_attention",
    Backend("mosaic", lazily("flash_attention.mosaic", "attend"), _mosaic_obstacle),
    Backend("xla", xla.attend),
)


def flash_attention(
    queries: Queries,
    keys_values: Float[Array, "tokens kv_heads 2 head_dim"],
    packing: Packing,
    variant: AttentionVariant,
    *,
    backend: str | Backend = "auto",
    device: jax.Device | None = None,
) -> Queries:
    """Attend each token to its sequence up to itself. No backend keeps a matrix of scores.

    Args:
        queries: `[tokens, kv_heads, group, head_dim]`.
        keys_values: Each token's keys, stacked on its values.
        packing: Which sequence each token belongs to, and which prefix that shares.
        variant: The scale, and any window, soft cap, ALiBi slopes or sinks.
        backend: "auto" takes the fastest that can run. Only `xla` has a forward-mode derivative.
        device: The device that the backend is chosen for, by default the first.
    """
    sizes = queries.dtype, queries.shape[-1], PAGE_SIZE
    problem = Problem(device or jax.devices()[0], *sizes, features=variant.features)
    with jax.named_scope("flash_attention"):
        return FLASH_ATTENTION.choose(backend, problem).run(queries, keys_values, packing, variant)
