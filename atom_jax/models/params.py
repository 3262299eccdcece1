"""`Params`: a model's weights as a pytree that knows which model it is."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int

from atom_jax.models import transformer
from atom_jax.models.attending import Dense
from atom_jax.models.config import GenerationDefaults, ModelConfig
from atom_jax.models.transformer import Weights
from atom_jax.sharding import TENSOR_PARALLEL, Rules, sharding_for


@dataclasses.dataclass(frozen=True)
class _Metadata:
    config: ModelConfig
    generation: GenerationDefaults
    # Two loads of one tokenizer are unequal, and their weights should still make one tree.
    tokenizer: Any = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Params:
    """The leaves are the weights; the rest rides along as static metadata."""

    weights: Weights
    config: ModelConfig
    generation: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)
    tokenizer: Any = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Weights]], _Metadata]:
        metadata = _Metadata(self.config, self.generation, self.tokenizer)
        return [(jax.tree_util.GetAttrKey("weights"), self.weights)], metadata

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, children: tuple[Weights]) -> "Params":
        return cls(children[0], metadata.config, metadata.generation, metadata.tokenizer)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that the model computes in: that of its token embeddings."""
        return self.weights["embed"]["tokens"].dtype

    def logical_axes(self) -> Weights:
        """A tree like `weights`, with a tuple of axis names for each array."""
        return transformer.map_layout(lambda weight: weight.logical_axes, self.config)

    def shardings(self, mesh: Mesh, rules: Rules = TENSOR_PARALLEL) -> "Params":
        """A tree like this one, for `jax.device_put(params, params.shardings(mesh))`."""
        tree = transformer.map_layout(
            lambda weight: sharding_for(weight.logical_axes, mesh, rules), self.config
        )
        return dataclasses.replace(self, weights=tree)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self.weights)
        summary = f"{self.config.model_type}, {len(self.config.layers)} layers"
        if not leaves or not all(hasattr(leaf, "dtype") for leaf in leaves):
            return f"Params({summary}, {self.weights!r})"
        return f"Params({summary}, {sum(leaf.size for leaf in leaves):,} {self.dtype} weights)"


@jax.jit
def forward(
    params: Params, tokens: Int[ArrayLike, "batch tokens"]
) -> Float[Array, "batch tokens vocab"]:
    """Logits at every position, from the engine's own layers with no cache. Pad on the right."""
    config, weights, tokens = params.config, params.weights, jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.shape[1] > config.context_length:
        raise ValueError(
            f"tokens must be [batch, at most {config.context_length}]; got shape {tokens.shape}"
        )
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    x, rotation = transformer.embed(config, weights, tokens, positions)
    x, _ = transformer.run_layers(config, weights, x, rotation, Dense())
    return transformer.head(config, weights, x, Dense.kernels)
