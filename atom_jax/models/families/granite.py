"""Granite: Llama with multipliers on the embeddings, the scores, each branch and the logits."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig
from atom_jax.models.layers import Embedding, Hidden, LMHead, Logits


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteConfig(ModelConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float


def configure(hf: HFConfig) -> GraniteConfig:
    fields = llama.fields_of(
        hf,
        scale=float(hf.attention_multiplier),
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        mlp_bias=hf.mlp_bias,
    )
    return GraniteConfig(
        **fields,
        architecture=Granite,
        embedding_multiplier=hf.embedding_multiplier,
        residual_multiplier=hf.residual_multiplier,
        logits_divisor=hf.logits_scaling,
    )


def _times(x: Hidden, multiplier: float) -> Hidden:
    """The product, taken in float32. JAX would otherwise round the multiplier to `x`'s type."""
    return (x.astype(jnp.float32) * multiplier).astype(x.dtype)


class GraniteEmbedding(Embedding):
    def __init__(self, config: GraniteConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.multiplier = config.embedding_multiplier

    def __call__(self, tokens: Int[Array, " tokens"], context: Context) -> Hidden:
        return _times(super().__call__(tokens, context), self.multiplier)


class GraniteLayer(DecoderLayer):
    def __init__(self, config: GraniteConfig, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.multiplier = config.residual_multiplier

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        attended, cache = self.attention(x, cache, context, norm=self.attention_norm)
        x = x + _times(attended, self.multiplier)
        x = x + _times(self.feed_forward(x, context, norm=self.mlp_norm), self.multiplier)
        return x, cache


class GraniteHead(LMHead):
    def __init__(self, config: GraniteConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.divisor = config.logits_divisor

    def __call__(
        self, x: Hidden, embeddings: Float[Array, "vocab embed"], context: Context
    ) -> Logits:
        return super().__call__(x, embeddings, context) / self.divisor


class Granite(Decoder):
    embed_class = GraniteEmbedding
    layer_class = GraniteLayer
    head_class = GraniteHead


FAMILY = Family(configure, lambda config: llama.NAMES)
