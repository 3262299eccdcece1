"""The op's one entry point, and its backends."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from atom_jax.kernels.paged_attention import xla
from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch


class Problem(NamedTuple):
    """What decides whether a backend can run."""

    device: Any
    dtype: Any
    head_dim: int
    group: int
    page_size: int


@dataclasses.dataclass(frozen=True)
class AttentionBackend:
    """`run(queries, pages, batch, *, scale, window)`, and why it may not fit a problem."""

    name: str
    run: Callable[..., Queries]
    obstacle: Callable[[Problem], str | None] = lambda problem: None


def _run_mosaic(*arrays: Any, **options: Any) -> Queries:
    from atom_jax.kernels.paged_attention import mosaic  # Pallas is slow to import

    return mosaic.attend(*arrays, **options)


def _mosaic_obstacle(problem: Problem) -> str | None:
    device, size = problem.device, problem.page_size
    if getattr(device, "compute_capability", None) != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and the device is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or newer (so Python 3.12), and this is {jax.__version__}"
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {problem.dtype}"
    if problem.head_dim not in (64, 128):
        return f"it needs a head size of 64 or 128, not {problem.head_dim}"
    if problem.group > 64:
        return f"it serves up to 64 query heads for each KV head, not {problem.group}"
    if size not in (8, 16, 32) and size % 64:
        return f"it needs a block_size of 8, 16, 32 or a multiple of 64, not {size}"
    return None


_BUILT_IN = (  # the fastest first
    AttentionBackend("mosaic", _run_mosaic, _mosaic_obstacle),
    AttentionBackend("xla", xla.attend),
)
_backends = {backend.name: backend for backend in _BUILT_IN}


def register_backend(name: str, run: Callable[..., Queries]) -> None:
    """Make `run(queries, pages, batch, *, scale, window)` available under `name`.

    Registering a name again replaces it for engines made afterwards. "auto" never picks it.
    """
    if name == "auto" or any(name == backend.name for backend in _BUILT_IN):
        raise ValueError(f"{name!r} is a built-in attention backend; choose another name.")
    _backends[name] = AttentionBackend(name, run)


def choose_backend(name: str, problem: Problem) -> AttentionBackend:
    """The fastest built-in backend that fits for "auto"; otherwise the named one, or an error."""
    if name == "auto":
        return next(backend for backend in _BUILT_IN if backend.obstacle(problem) is None)
    if name not in _backends:
        known = ", ".join(["auto", *_backends])
        raise ValueError(f"Unknown attention backend {name!r}; choose one of {known}.")
    if obstacle := _backends[name].obstacle(problem):
        raise ValueError(f"The {name!r} attention backend cannot run: {obstacle}. Use 'auto'.")
    return _backends[name]


def paged_attention(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None = None,
    backend: str | AttentionBackend = "auto",
) -> Queries:
    """Attend each query to its sequence's tokens up to itself, or to the last `window` of them.

    The pages must already hold the queries' own keys and values. What else they hold, NaN
    included, has no effect. Padding tokens come out as zeros.
    """
    if isinstance(backend, str):
        _, _, group, head_dim = queries.shape
        problem = Problem(jax.devices()[0], queries.dtype, head_dim, group, pages.shape[3])
        backend = choose_backend(backend, problem)
    with jax.named_scope("paged_attention"):
        return backend.run(queries, pages, batch, scale=scale, window=window)
