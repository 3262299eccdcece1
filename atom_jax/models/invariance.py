"""`batch_invariant`: which models can keep that promise, and with which kernels."""

import dataclasses
import os

import jax.numpy as jnp
from jax.typing import DTypeLike

from atom_jax.cache import PagedKV, SharedKV
from atom_jax.checks import check_switches
from atom_jax.kernels import OPS, Kernels
from atom_jax.kernels.backends import mosaic_obstacle
from atom_jax.models import paths
from atom_jax.models.graph import graph_of
from atom_jax.models.params import Params

_OPS = "attention", "linear", "experts"


def is_asked_for(batch_invariant: bool | None) -> bool:
    """The option, or by default vLLM's variable."""
    if batch_invariant is None:
        return os.environ.get("VLLM_BATCH_INVARIANT", "0").strip().lower() in ("1", "true")
    check_switches(batch_invariant=batch_invariant)
    return bool(batch_invariant)


def invariant_kernels(
    kernels: Kernels, params: Params, dtype: DTypeLike, on_a_mesh: bool
) -> Kernels:
    """The kernels that give a token the same bits in any batch; or an error that says why not."""
    if obstacle := _obstacle(kernels, params, dtype, on_a_mesh):
        raise refusal(obstacle)
    backends = {op: OPS[op].named("invariant") for op in _OPS}
    return dataclasses.replace(kernels, **backends, batch_invariant=True)  # type: ignore[arg-type]


def refusal(obstacle: str) -> ValueError:
    return ValueError(
        f"batch_invariant cannot keep its promise: {obstacle}. Change that, or pass "
        "batch_invariant=False, which also overrides VLLM_BATCH_INVARIANT."
    )


def _obstacle(kernels: Kernels, params: Params, dtype: DTypeLike, on_a_mesh: bool) -> str | None:
    graph = graph_of(params.config)
    needs = {
        "it needs bfloat16": dtype == jnp.bfloat16,
        "it needs one device": not on_a_mesh,
        "it needs weights that are not quantised": not paths.forms_of(params.weights),
        "it needs its own backends": all(getattr(kernels, op) == "auto" for op in OPS),
        "it needs a built-in architecture, whose sums it knows": graph.is_built_in,
        "it needs attention to keys and values, with no latents or recurrent state": all(
            isinstance(part, PagedKV | SharedKV) for part in graph.cache_parts
        ),
        "LongRoPE makes a token depend on its sequence's final length": not graph.rope_switch,
    }
    unmet = next((need for need, is_met in needs.items() if not is_met), None)
    return unmet or mosaic_obstacle(kernels.device)
