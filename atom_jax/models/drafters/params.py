"""`DrafterParams`: a drafter's weights as a pytree, and its modules with those weights in them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from atom_jax.models.context import Context
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.graph import Weights, graph_of
from atom_jax.models.layers import Hidden, Logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DrafterParams:
    """An EAGLE-3, DFlash or MTP drafter, as `atom_jax.load_drafter` returns it.

    Attributes:
        weights: Laid out as those of `Params`. These are what training changes.
        target_ids: The target's id of each token that the head knows; `None` if it knows all.
        config: Its sizes, and which of the target's layers it reads.
    """

    weights: Weights
    target_ids: Int[Array, " draft_vocab"] | None
    config: DrafterConfig = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"DrafterParams({self.config.method}, reads layers {self.config.feature_layers})"


def head_matrix(target_weights: Weights) -> Any:
    """What the target's logits are a product with. It may be quantised."""
    return target_weights["head"].get("kernel", target_weights["embed"]["tokens"])


class BoundDrafter:
    """A drafter's Flax modules, with its weights and those that it borrows from the target."""

    def __init__(self, drafter: DrafterParams, target_weights: Weights) -> None:
        graph, weights = graph_of(drafter.config), drafter.weights
        self.config = drafter.config
        self.inputs = graph.embed.bind(weights["embed"])
        self.layers = [
            layer.bind(held) for layer, held in zip(graph.layers, weights["layers"], strict=True)
        ]
        self.head = graph.head.bind(weights["head"])
        self._target_ids, self._target_weights = drafter.target_ids, target_weights

    def embed(self, tokens: Int[Array, " tokens"], context: Context) -> Hidden:
        return self.inputs(tokens, self._target_weights["embed"]["tokens"], context)

    def logits(self, x: Hidden, context: Context) -> Logits:
        """Float32 logits over the drafter's own vocabulary."""
        return self.head(x, head_matrix(self._target_weights), context)

    def likeliest(self, logits: Float[Array, "... draft_vocab"]) -> Int[Array, "..."]:
        """The greedy drafts, in the target's ids."""
        own_ids = jnp.argmax(logits, axis=-1).astype(jnp.int32)
        return own_ids if self._target_ids is None else self._target_ids[own_ids]
