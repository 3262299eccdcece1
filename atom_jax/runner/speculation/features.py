"""What the proposers that read the target's hidden states share: EAGLE-3 and DFlash."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from atom_jax.cache import Paged
from atom_jax.models.drafters import DrafterConfig, DrafterParams
from atom_jax.models.drafters.params import BoundDrafter, head_matrix
from atom_jax.models.graph import Weights, graph_of
from atom_jax.runner.speculation.proposer import Proposer


def weights_of(drafter: DrafterParams) -> Weights:
    """A drafter's arrays, as a step takes them. Its config is in the proposer."""
    return {"weights": drafter.weights, "target_ids": drafter.target_ids}


@dataclasses.dataclass(frozen=True)
class FeatureProposer(Proposer):
    """A proposer whose keys and values are made from the target's features, after every step.

    So they lie in the same pages as the target's, and the prefix cache serves them too.
    """

    config: DrafterConfig = dataclasses.field(repr=False)

    def __repr__(self) -> str:  # whole, as the name of the stored programs depends on it
        return f"{type(self).__name__}{dataclasses.astuple(self.config)}"

    @property
    def cache_specs(self) -> tuple[Paged, ...]:
        return graph_of(self.config).cache_specs

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.config.feature_layers

    @property
    def is_built_in(self) -> bool:
        return graph_of(self.config).is_built_in

    def state_shapes(self, slots: int, max_length: int, max_drafts: int, dtype: jnp.dtype) -> Any:
        return None

    def weights_of_a_pass(self, weights: Weights) -> Any:
        own = weights["drafter"]["weights"]
        return own["layers"], head_matrix(weights) if self.config.tied_embeddings else own["head"]

    def bind(self, weights: Weights) -> BoundDrafter:
        return BoundDrafter(DrafterParams(**weights["drafter"], config=self.config), weights)


def slots_at(
    page_ids: Int[Array, " entries"],
    page_starts: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    page_size: int,
) -> Int[Array, " tokens"]:
    """The slot mapping of tokens at these positions of their sequences."""
    return page_ids[page_starts + positions // page_size] * page_size + positions % page_size
