"""The entry point of `paged_attention`, and the conditions of its backends."""

import dataclasses
from typing import NamedTuple, Unpack

import jax
from jax.typing import DTypeLike

from atom_jax.kernels.backends import (
    Backend,
    Call,
    Op,
    Wanted,
    dtype_obstacle,
    lazily,
    mosaic_obstacle,
    triton_obstacle,
)
from atom_jax.kernels.paged_attention import xla
from atom_jax.kernels.paged_attention.layout import (
    WIDER_HEADS,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
    holds_latents,
)
from atom_jax.kernels.paged_attention.variant import AttentionVariant, VariantFields


class Problem(NamedTuple):
    """What decides whether an attention backend can run, and which is fastest."""

    device: jax.Device
    dtype: DTypeLike
    head_dim: int
    page_size: int
    narrow: bool = False  # `RaggedBatch.narrow`
    fp8: bool = False  # whether the pages hold FP8
    features: tuple[str, ...] = ()  # `AttentionVariant.features`
    latent: bool = False  # whether the pages hold latents

    @classmethod
    def of(
        cls,
        queries: jax.Array,
        pages: Pages,
        batch: RaggedBatch,
        variant: AttentionVariant,
        device: jax.Device | None,
    ) -> "Problem":
        *_, page_size, head_dim = pages.shape
        return cls(
            device=device or jax.devices()[0],
            dtype=queries.dtype,
            head_dim=head_dim,
            page_size=page_size,
            narrow=batch.narrow,
            fp8=holds_fp8(pages),
            features=variant.features,
            latent=holds_latents(pages),
        )


def _mosaic_obstacle(problem: Problem) -> str | None:
    device, size = problem.device, problem.page_size
    if obstacle := mosaic_obstacle(device):
        return obstacle
    if problem.head_dim in WIDER_HEADS:
        if problem.fp8:
            return "with FP8 pages it needs a head size of at most 256"
    elif problem.latent:
        return f"it needs latents of 512 or 576, not {problem.head_dim}"
    elif problem.head_dim not in range(64, 257, 16):
        return f"it needs heads of 64 to 256 in steps of 16, 512 or 576, not {problem.head_dim}"
    if size not in (8, 16, 32) and size % 64:
        return f"it needs a block_size of 8, 16, 32 or a multiple of 64, not {size}"
    return dtype_obstacle(problem.dtype)


def _triton_obstacle(problem: Problem) -> str | None:
    if problem.head_dim not in (*range(16, 257, 16), *WIDER_HEADS):
        return f"it needs heads of 16 to 256 in steps of 16, 512 or 576, not {problem.head_dim}"
    if problem.fp8 and problem.head_dim == 16:
        return "with FP8 pages it needs a head size of at least 32"
    return triton_obstacle(problem.device, problem.dtype, int(problem.fp8))  # read in pairs


class _AttentionOp(Op[Problem]):
    """A backend supports the features of a variant that its function takes as keywords."""

    def obstacle(self, backend: Backend[Problem], problem: Problem) -> str | None:
        if problem.latent and backend.name not in ("mosaic", "triton", "xla"):
            return "the model's cache holds latents, not keys and values"
        if "stripes" in problem.features and backend.name not in ("triton", "xla"):
            return "the context is split among devices, which only 'triton' and 'xla' can merge"
        for feature in problem.features:
            if not backend.takes(feature):
                return f"the model's attention has {feature}, and it takes no `{feature}` keyword"
        return super().obstacle(backend, problem)


ATTENTION = _AttentionOp(
    "attention",
    Backend(
        "mosaic",
        lazily("paged_attention.mosaic", "attend"),
        _mosaic_obstacle,
        # The stream kernel's matmuls are never under 64 rows high.
        outpaced=lambda problem: problem.narrow and not _triton_obstacle(problem),
    ),
    Backend("triton", lazily("paged_attention.triton", "attend"), _triton_obstacle),
    Backend(
        "invariant",
        lazily("paged_attention.invariant", "attend"),
        lambda problem: "it needs 16-bit pages" if problem.fp8 else _triton_obstacle(problem),
        outpaced=lambda problem: True,
    ),
    Backend("xla", xla.attend),
)


def call_of(queries: Queries, pages: Pages, batch: RaggedBatch) -> Call:
    """A step's attention, as tuning knows it."""
    tokens, kv_heads, group, head_dim = queries.shape
    step = "narrow" if batch.narrow else "decodes" if batch.decode_only else "prompts"
    held = f"{8 * pages.dtype.itemsize} bits{', latent' * holds_latents(pages)}"
    return Call.of(f"{step}, {kv_heads} x {group} heads of {head_dim}, {held}", tokens)


def paged_attention(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    variant: AttentionVariant | None = None,
    *,
    backend: Wanted = "auto",
    device: jax.Device | None = None,
    **fields: Unpack[VariantFields],
) -> Queries:
    """Attend each query to its sequence's tokens up to itself, or to the last `window` of them.

    Args:
        queries: `[tokens, kv_heads, group, head_dim]`, one sequence's after another's.
        pages: One layer's KV cache, which already holds the queries' own keys and values.
            What else it holds, NaN included, has no effect. That goes for pages wholly behind
            the window of a sequence's first query too: their entries may be any page's id.
        batch: Each sequence's lengths and page table.
        variant: The scale, and any window, soft cap, ALiBi slopes or sinks.
        backend: "auto" takes the fastest that can run. One that is named runs or raises.
        device: The device that the backend is chosen for, by default the first.
        **fields: The variant's fields as keywords, such as `scale=0.125, window=512`.

    Returns:
        An array like `queries`, cut to any `value_dim`, with zeros for padding tokens.
    """
    if variant is None:
        variant = AttentionVariant(**fields)
    else:
        variant = dataclasses.replace(variant, **fields)
    problem = Problem.of(queries, pages, batch, variant, device)
    with jax.named_scope("paged_attention"):
        run = ATTENTION.choose(backend, problem, call_of(queries, pages, batch)).run
        return run(queries, pages, batch, **variant.keywords())
