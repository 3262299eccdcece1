"""Gemma 2: a norm before and after each half of a layer, scaled embeddings, and soft caps."""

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
from atom_jax.models.layers import Embedding, Hidden, LMHead, Logits, make_norm, normed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma2Config(ModelConfig):
    attention_soft_cap: float | None
    logits_soft_cap: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logits_soft_cap is not None and self.logits_soft_cap <= 0:
            raise ValueError("final_logit_softcapping must be positive, or None for no cap.")


def configure(hf: HFConfig) -> Gemma2Config:
    fields = llama.fields_of(
        hf,
        llama.windows_of(hf),
        scale=hf.query_pre_attn_scalar**-0.5,
        activation=hf.hidden_activation,
        norm_offset=1.0,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
    )
    return Gemma2Config(
        **fields,
        architecture=Gemma2,
        attention_soft_cap=hf.attn_logit_softcapping,
        logits_soft_cap=hf.final_logit_softcapping,
    )


class Gemma2Embedding(Embedding):
    """Embeddings times the root of their width."""

    def __call__(self, tokens: Int[Array, " tokens"], context: Context) -> Hidden:
        x = super().__call__(tokens, context)
        # Rounded as in training: in bfloat16, the root of 3,584 is 59.75 and not 59.87.
        return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)


class Gemma2Layer(DecoderLayer):
    """Llama's layer, with a norm on each half's output before it joins the stream."""

    def __init__(self, config: Gemma2Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.attention.soft_cap = config.attention_soft_cap
        self.post_attention_norm = make_norm(config, rngs=rngs)
        self.post_mlp_norm = make_norm(config, rngs=rngs)

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        attended, cache = self.attention(x, cache, context, norm=self.attention_norm)
        x = normed(attended, self.post_attention_norm, context, residual=x)
        fed = self.feed_forward(x, context, norm=self.mlp_norm)
        return normed(fed, self.post_mlp_norm, context, residual=x), cache


class Gemma2Head(LMHead):
    """Logits squashed to between minus and plus the cap, if there is one."""

    def __init__(self, config: Gemma2Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.soft_cap = config.logits_soft_cap

    def __call__(
        self, x: Hidden, embeddings: Float[Array, "vocab embed"], context: Context
    ) -> Logits:
        logits = super().__call__(x, embeddings, context)
        if self.soft_cap is None:
            return logits
        return self.soft_cap * jnp.tanh(logits / self.soft_cap)


class Gemma2(Decoder):
    embed_class = Gemma2Embedding
    layer_class = Gemma2Layer
    head_class = Gemma2Head


NAMES = llama.NAMES | {
    "post_attention_norm": "layers.{layer}.post_attention_layernorm",
    "mlp_norm": "layers.{layer}.pre_feedforward_layernorm",
    "post_mlp_norm": "layers.{layer}.post_feedforward_layernorm",
}

FAMILY = Family(configure, lambda config: NAMES)
