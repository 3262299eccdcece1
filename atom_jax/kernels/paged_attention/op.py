"""The op's one entry point, and its backends."""

from typing import Any, NamedTuple

import jax

from atom_jax.kernels.backends import Backend, Op, lazily, mosaic_obstacle, triton_obstacle
from atom_jax.kernels.paged_attention import xla
from atom_jax.kernels.paged_attention.alibi import Slopes
from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch, holds_fp8


class Problem(NamedTuple):
    """What decides whether a backend can run, and which is fastest."""

    device: Any
    dtype: Any
    head_dim: int
    page_size: int
    narrow: bool = False  # the batch's hint
    fp8: bool = False  # whether the pages are


def _mosaic_obstacle(problem: Problem) -> str | None:
    device, size = problem.device, problem.page_size
    if obstacle := mosaic_obstacle(device):
        return obstacle
    if problem.head_dim not in range(64, 257, 16):
        return f"it needs a head size of 64 to 256 in steps of 16, not {problem.head_dim}"
    if size not in (8, 16, 32) and size % 64:
        return f"it needs a block_size of 8, 16, 32 or a multiple of 64, not {size}"
    return triton_obstacle(device, problem.dtype)  # for merging


def _triton_obstacle(problem: Problem) -> str | None:
    if problem.head_dim not in range(16, 257, 16):
        return f"it needs a head size of 16 to 256 in steps of 16, not {problem.head_dim}"
    if problem.fp8 and problem.head_dim == 16:
        return "with FP8 pages it needs a head size of at least 32"
    return triton_obstacle(problem.device, problem.dtype, int(problem.fp8))  # read in pairs


ATTENTION = Op(
    "attention",
    Backend(
        "mosaic",
        lazily("paged_attention.mosaic", "attend"),
        _mosaic_obstacle,
        outpaced=lambda problem: problem.narrow,  # its matmuls are never under 64 rows high
    ),
    Backend("triton", lazily("paged_attention.triton", "attend"), _triton_obstacle),
    Backend("xla", xla.attend),
)


def paged_attention(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None = None,
    slopes: Slopes | None = None,
    backend: str | Backend = "auto",
    device: Any = None,
) -> Queries:
    """Attend each query to its sequence's tokens up to itself, or to the last `window` of them.

    The pages must already hold the queries' own keys and values. What else they hold, NaN
    included, has no effect. Padding tokens come out as zeros. `slopes` are ALiBi's, and a backend
    is passed them only if there are any.
    """
    device = device or jax.devices()[0]
    alibi = {} if slopes is None else {"slopes": slopes}
    *_, page_size, head_dim = pages.shape
    problem = Problem(device, queries.dtype, head_dim, page_size, batch.narrow, holds_fp8(pages))
    with jax.named_scope("paged_attention"):
        run = ATTENTION.choose(backend, problem).run
        return run(queries, pages, batch, scale=scale, window=window, **alibi)
