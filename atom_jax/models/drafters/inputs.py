"""A drafter's two inputs: the embeddings of tokens, and the target's features."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float, Int

from atom_jax.kernels.norm import Norm
from atom_jax.models.context import Context
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.layers import Hidden, Linear, make_norm, param


class FeatureNorms(nnx.Module):
    """An RMS norm of its own for each of the features."""

    def __init__(self, config: DrafterConfig, *, rngs: nnx.Rngs) -> None:
        axes = (None, len(config.feature_layers)), (None, config.target_hidden_size)
        self.eps = config.norm_eps
        self.scale = param(*axes, init=initializers.ones, rngs=rngs)

    def __call__(self, x: Float[Array, "... features size"]) -> Float[Array, "... features size"]:
        return Norm(self.scale[...], None, self.eps)(x)


class DrafterInputs(nnx.Module):
    """Embeds tokens, and projects the outputs of several of the target's layers to one state."""

    def __init__(self, config: DrafterConfig, *, rngs: nnx.Rngs) -> None:
        count, width = len(config.feature_layers), config.target_hidden_size
        embed, joined = ("embed", config.hidden_size), (None, count * width)
        # The table is empty if the target's is used. No mesh splits it by rows.
        rows = config.target_vocab_size if config.own_embeddings else 0
        self.tokens = param((None, rows), embed, rngs=rngs)
        self.input_norm = make_norm(config, joined, rngs=rngs) if config.norm_before_fc else None
        self.fc_norm = FeatureNorms(config, rngs=rngs) if config.fc_norm else None
        self.fc = Linear(joined, embed, rngs=rngs)

    def __call__(
        self,
        tokens: Int[Array, " tokens"],
        target_embeddings: Float[Array, "vocab embed"],
        context: Context,
    ) -> Hidden:
        """The embeddings of tokens, which are given in the target's ids."""
        if len(table := self.tokens[...]):
            return context.ops.lookup(table, self.tokens.logical_axes, tokens)
        return context.ops.lookup(target_embeddings, ("vocab", "embed"), tokens)

    def project(self, features: Sequence[Hidden], context: Context) -> Hidden:
        """One hidden state for each token, from the outputs of `config.feature_layers`."""
        stacked = jnp.stack(features, axis=1)
        if self.fc_norm is not None:
            stacked = self.fc_norm(stacked)
        return self.fc(stacked.reshape(len(stacked), -1), context, norm=self.input_norm)
