"""The entry point of `flash_attention`, and the conditions of its backends."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from atom_jax.kernels.backends import Backend, Op, lazily, triton_obstacle
from atom_jax.kernels.flash_attention import cudnn, xla
from atom_jax.kernels.packing import PAGE_SIZE, Packing
from atom_jax.kernels.paged_attention import ATTENTION, AttentionVariant
from atom_jax.kernels.paged_attention import Problem as AttentionProblem
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD, WIDEST_HEAD, Queries

_LONG = 4096  # tokens, from which attention is enough of a gradient's time for cuDNN to matter


class Problem(NamedTuple):
    """What decides whether a backend of `flash_attention` can run, and which is fastest."""

    attention: AttentionProblem
    tokens: int
    sequences: int
    window: int | None = None


def _cudnn_obstacle(problem: Problem) -> str | None:
    attention = problem.attention
    if problem.sequences > 1 or problem.tokens % 128 or not jax.sharding.get_abstract_mesh().empty:
        return "it needs one sequence on one device, padded to a multiple of 128 tokens"
    if attention.features or problem.window or attention.head_dim not in (64, WIDE_HEAD):
        return f"it needs plain causal attention, with heads of 64 or {WIDE_HEAD}"
    return triton_obstacle(attention.device, attention.dtype)  # the same GPUs and types


def _mosaic_obstacle(problem: Problem) -> str | None:
    attention = problem.attention
    if obstacle := ATTENTION.named("mosaic").obstacle(attention):  # which runs the forward pass
        return obstacle
    if attention.head_dim > WIDEST_HEAD:
        return f"it needs a head size of at most {WIDEST_HEAD}, not {attention.head_dim}"
    return "it has no ALiBi" if "slopes" in attention.features else None


FLASH_ATTENTION = Op(
    "flash_attention",
    Backend("cudnn", cudnn.attend, _cudnn_obstacle, lambda problem: problem.tokens < _LONG),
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
    attention = AttentionProblem(device or jax.devices()[0], *sizes, features=variant.features)
    problem = Problem(attention, len(queries), len(packing.counts), variant.window)
    with jax.named_scope("flash_attention"):
        return FLASH_ATTENTION.choose(backend, problem).run(queries, keys_values, packing, variant)
