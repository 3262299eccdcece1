"""The two ends of a model: from token ids to hidden states, and from those to logits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.hooks import EMBED
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import fusible, make_norm
from atom_jax.models.layers.param import Axis, Hidden, param

Logits = Float[Array, "tokens vocab"]


def _table_axes(config: ModelConfig) -> tuple[Axis, Axis]:
    vocab = "vocab", config.vocab_size + config.vocab_padding
    return vocab, ("embed", config.embedding_size or config.hidden_size)


class Embedding(nnx.Module):
    """Token embeddings, with learned positions if the model has neither RoPE nor ALiBi."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        embed, narrow = ("embed", config.hidden_size), config.embedding_size
        positions = "positions", config.context_length
        learned = config.rope is None and not config.alibi
        self.tokens = param(*_table_axes(config), rngs=rngs)
        self.project = Linear((None, narrow), embed, rngs=rngs) if narrow else None
        self.positions = param(positions, embed, rngs=rngs) if learned else None

    def __call__(self, tokens: Int[Array, " tokens"], context: Context) -> Hidden:
        x = context.ops.lookup(self.tokens[...], ("vocab", "embed"), tokens)
        if self.project is not None:
            x = self.project(x, context)
        if self.positions is not None:
            x = context.hooks(EMBED, x)  # in other models it comes after this whole module
            table, axes = self.positions[...], ("positions", "embed")
            x += context.ops.lookup(table, axes, context.positions).astype(x.dtype)
        return x


class LMHead(nnx.Module):
    """The final norm, and the matmul that gives float32 logits."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        embed, narrow = ("embed", config.hidden_size), config.embedding_size
        self.vocab_size = config.vocab_size
        self.norm = make_norm(config, rngs=rngs) if config.final_norm else None
        self.project = Linear(embed, (None, narrow), rngs=rngs) if narrow else None
        axes, tied = _table_axes(config), config.tied_embeddings
        self.kernel = None if tied else param(*axes, rngs=rngs, quantizable=True)
        if labels := config.pooling.num_labels:
            self.score = Linear(axes[1], (None, labels), quantizable=False, rngs=rngs)

    def final_states(self, x: Hidden, context: Context) -> Hidden:
        """transformers' `last_hidden_state`, which pooling reads."""
        x = x if self.norm is None else self.norm(x)
        return x if self.project is None else self.project(x, context)

    def __call__(
        self, x: Hidden, embeddings: Float[Array, "vocab embed"], context: Context
    ) -> Logits:
        """`embeddings` is the token table, which a tied head multiplies by."""
        kernel = embeddings if self.kernel is None else self.kernel.get_value()
        norm = fusible(self.norm)
        if self.project is not None:
            x, norm = self.project(x, context, norm=self.norm), None
        elif self.norm is not None and norm is None:
            x = self.norm(x)
        with jax.named_scope("logits"):
            logits = context.ops.linear(
                x,
                kernel,
                ("vocab", "embed"),
                split_tokens=False,
                norm=norm,
                out_dtype=jnp.dtype("float32"),
            )
            # In an engine every device gets all of them, and so draws the same token.
            split = context.ops.split
            return split.constrain(logits, split.rows(len(x), "batch"), "logits")[
                :, : self.vocab_size
            ]
