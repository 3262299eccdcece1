"""The gradients of a metric by the activations, which attribution patching needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from atom_jax.hooks import PATTERN, BatchToken, Intervention, Layers
from atom_jax.models import Params
from atom_jax.training import forward
from atom_jax.training.hooks import BatchActivations


class ActivationGradients(NamedTuple):
    """A metric, the activations that it came from, and its gradient by each of them."""

    value: Float[Array, ""]
    activations: BatchActivations
    gradients: BatchActivations


def _add(x: Array, token: BatchToken, change: Array) -> Array:
    return x + change[token.row, token.position]


def _add_to_pattern(x: Array, token: BatchToken, change: Array) -> Array:
    return x + change[token.row, :, token.position]


def activation_gradients(
    metric: Callable[[Float[Array, "batch tokens vocab"]], Float[Array, ""]],
    params: Params,
    tokens: Int[ArrayLike, "batch tokens"],
    capture: Mapping[str, Layers],
    *,
    interventions: Sequence[Intervention] = (),
    **options: Any,
) -> ActivationGradients:
    """Differentiate `metric(logits)` by the captured activations, in one pass each way.

    It returns the metric, the activations, and the metric's gradient with respect to each.

    Args:
        metric: A function from the logits, `[batch, tokens, vocab]`, to a number.
        params, tokens: As for `forward`.
        capture: From hook point to layers.
        interventions: Edits of the activations.
        **options: The other keywords of `forward`.

    Example:
        _, corrupt, slopes = activation_gradients(logit_difference, params, tokens, {"z": "all"})
        by_head = ((clean["z", 5] - corrupt["z", 5]) * slopes["z", 5]).sum((0, 1, 3))
    """
    if "experts" in capture:
        raise ValueError("The chosen experts are integers, and have no gradient. Use 'router'.")

    def run(changes: BatchActivations) -> tuple[Array, BatchActivations]:
        added = [
            Intervention(point, layer, _add_to_pattern if point == PATTERN else _add, change)
            for (point, layer), change in changes.items()
        ]
        hooks: dict[str, Any] = {"capture": capture, "interventions": [*interventions, *added]}
        logits, activations = forward(params, tokens, **hooks, **options)
        return metric(logits), activations

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, {})[1])
    (value, activations), gradients = jax.value_and_grad(run, has_aux=True)(zeros)
    return ActivationGradients(value, activations, gradients)
