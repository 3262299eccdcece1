"""Qwen3.5's multi-token prediction (MTP): one more layer, which is stored with the model's own.

It drafts as EAGLE-3 does, and shares that method's passes. Its one feature is the model's last
hidden state, after the final norm.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from atom_jax.cache import Cache
from atom_jax.kernels.rope_cache import Heads
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.families import qwen3_5
from atom_jax.models.layers import Hidden, Linear, make_norm, param


@dataclasses.dataclass(frozen=True, kw_only=True)
class MtpConfig(DrafterConfig, qwen3_5.Qwen35Config):
    """The model's own config, with one layer that attends."""

    @classmethod
    def beside(cls, target: ModelConfig) -> "MtpConfig":
        if type(target) is not qwen3_5.Qwen35Config:
            raise ValueError(
                f"method='mtp' is for Qwen3.5 and Qwen3-Next, not for a {target.model_type} model. "
                "Use another method, such as 'ngram'."
            )
        layer = target.layers[-1]._replace(recurrent=False, sparse=target.experts is not None)
        changes: dict[str, Any] = {
            "layers": (layer,),
            "kv_scales": (),
            "architecture": Mtp,
            "tied_embeddings": True,
        }
        return cls(
            **vars(target.unpadded) | changes,
            method="mtp",
            target_vocab_size=target.vocab_size,
            target_hidden_size=target.hidden_size,
            feature_layers=(len(target.layers) - 1,),
            norm_output=True,
        )


class MtpInputs(nnx.Module):
    """Embeds tokens with the model's table, and holds a copy of the model's final norm."""

    def __init__(self, config: MtpConfig, *, rngs: nnx.Rngs) -> None:
        self.tokens = param((None, 0), ("embed", config.hidden_size), rngs=rngs)  # it has none
        self.final_norm = make_norm(config, rngs=rngs)

    def __call__(self, tokens: Int[Array, " tokens"], table: Array, context: Context) -> Hidden:
        return context.ops.lookup(table, ("vocab", "embed"), tokens)

    def project(self, features: Sequence[Hidden], context: Context) -> Hidden:
        (last_output,) = features
        return self.final_norm(last_output)


class MtpLayer(nnx.Module):
    """One of the model's layers, whose input is projected from an embedding and a hidden state."""

    def __init__(self, config: MtpConfig, index: int, *, rngs: nnx.Rngs) -> None:
        self.embedding_norm = make_norm(config, rngs=rngs)
        self.hidden_norm = make_norm(config, rngs=rngs)
        self.fc = Linear((None, 2 * config.hidden_size), ("embed", config.hidden_size), rngs=rngs)
        self.block = qwen3_5.Qwen35Layer(config, index, rngs=rngs)
        self.cache_spec = self.block.cache_spec

    @property
    def attention(self) -> qwen3_5.GatedAttention:
        return self.block.attention

    def heads(self, embedded: Hidden, hidden: Hidden, context: Context) -> Heads:
        """An entry's query, key and value."""
        x, block = self._joined(embedded, hidden, context), self.block
        return block.attention.heads_and_gates(x, context, block.attention_norm)[0]

    def __call__(
        self, embedded: Hidden, hidden: Hidden, cache: Cache, context: Context
    ) -> tuple[Hidden, Cache]:
        return self.block(self._joined(embedded, hidden, context), cache, context)

    def _joined(self, embedded: Hidden, hidden: Hidden, context: Context) -> Hidden:
        both = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        return self.fc(both, context)


class Mtp(Decoder):
    embed_class = MtpInputs
    layer_class = MtpLayer
