"""The entry point of `recur`, and the conditions of the delta rule's backends."""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from atom_jax.kernels.backends import Backend, Call, Op, Wanted, lazily, triton_obstacle
from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.kernels.recurrence import xla
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.recurrence.layout import (
    InputParts,
    Inputs,
    Outputs,
    Rule,
    StateRows,
    floats_a_page,
)

_HEAD_SIZES = 16, 32, 64, 128


class Problem(NamedTuple):
    """What decides whether a backend of `delta_rule` can run."""

    device: jax.Device
    dtype: DTypeLike
    key_dim: int
    value_dim: int
    floats_a_page: float


def _triton_obstacle(problem: Problem) -> str | None:
    _, _, key_dim, value_dim, floats = problem
    if key_dim not in _HEAD_SIZES or value_dim != key_dim:
        return f"it needs keys and values both of 16, 32, 64 or 128, not {key_dim} and {value_dim}"
    if floats % value_dim:
        return f"a page must hold whole rows of {value_dim} float32 numbers"
    return triton_obstacle(problem.device, problem.dtype)


DELTA_RULE = Op(
    "delta_rule",
    Backend("triton", lazily("recurrence.triton", "recur"), _triton_obstacle),
    Backend("xla", xla.recur),
)


def call_of(rule: GatedDeltaRule, tokens: int, batch: RaggedBatch) -> Call:
    """A step of the delta rule, as tuning knows it."""
    (heads, group), step = rule.log_rate.shape, "decodes" if batch.decode_only else "prompts"
    return Call.of(f"{step}, {heads} x {group} heads of {rule.key_dim}", tokens)


def recur(
    rule: Rule,
    inputs: Inputs | InputParts,
    pages: Pages,
    rows: StateRows,
    *,
    backend: Wanted = "auto",
    device: jax.Device | None = None,
) -> tuple[Outputs, Pages]:
    """Take each sequence's state through its tokens of this step.

    Args:
        rule: The recurrence, with its weights. Any but a `GatedDeltaRule` runs in plain JAX.
        inputs: One sequence's tokens after another's. A `GatedDeltaRule` takes its two parts.
        pages: The array that holds this layer's states. Donate it, and it is updated in place.
        rows: Each sequence's lengths and state pages.
        backend: Of `delta_rule`. "auto" takes the fastest that can run.
        device: The device that the backend is chosen for, by default the first.

    Returns:
        Each token's outputs, with zeros for padding; and the updated pages.
    """
    with jax.named_scope("recurrence"):
        if type(rule) is not GatedDeltaRule:
            return xla.recur(rule, inputs, pages, rows)
        sizes = rule.key_dim, rule.value_dim, floats_a_page(pages)
        problem = Problem(device or jax.devices()[0], inputs[0].dtype, *sizes)
        run = DELTA_RULE.choose(backend, problem, call_of(rule, len(inputs[0]), rows.ragged)).run
        return run(rule, inputs, pages, rows)
