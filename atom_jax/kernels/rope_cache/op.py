"""The entry point of `rope_cache`, and the conditions of its backends."""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from atom_jax.kernels.backends import Backend, Op, lazily, triton_obstacle
from atom_jax.kernels.paged_attention.layout import Pages, Queries, holds_fp8
from atom_jax.kernels.rope_cache import xla
from atom_jax.kernels.rope_cache.xla import Heads


class Problem(NamedTuple):
    """What decides whether a backend of `rope_cache` can run."""

    device: jax.Device
    dtype: DTypeLike
    head_dim: int
    centred: bool  # whether the heads have layer norms
    fp8_bytes: int = 0  # the size of the pages, if they are FP8


def _triton_obstacle(problem: Problem) -> str | None:
    if problem.head_dim % 2:
        return f"it needs an even head size, not {problem.head_dim}"
    if problem.centred:
        return "it has RMS norms only"
    return triton_obstacle(problem.device, problem.dtype, problem.fp8_bytes)


ROPE_CACHE = Op(
    "rope_cache",
    Backend("triton", lazily("rope_cache.triton", "rope_cache"), _triton_obstacle),
    Backend("xla", xla.rope_cache),
)


def rope_cache(
    heads: Heads,
    pages: Pages,
    slots: Int[Array, " tokens"],
    *,
    backend: str | Backend = "auto",
    device: jax.Device | None = None,
) -> tuple[Queries, Pages]:
    """Apply the head norms and RoPE, and write each token's key and value to the KV cache.

    Args:
        heads: The fused QKV projection's output, with its norms and rotation.
        pages: One layer's KV cache. Donate it, and it is updated in place.
        slots: vLLM's slot mapping: each token's place in the pages, or -1 to store nothing.
        backend: "auto" takes the fastest that can run. One that is named runs or raises.
        device: The device that the backend is chosen for, by default the first.

    Returns:
        The queries, and the updated pages.
    """
    centred = heads.norms is not None and heads.norms[0].bias is not None
    head_dim, fp8_bytes = pages.shape[-1], pages.size if holds_fp8(pages) else 0
    problem = Problem(device or jax.devices()[0], heads.fused.dtype, head_dim, centred, fp8_bytes)
    with jax.named_scope("rope_cache"):
        return ROPE_CACHE.choose(backend, problem).run(heads, pages, slots)
