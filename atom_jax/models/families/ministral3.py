"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position, as in Llama 4."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig
from atom_jax.models.layers import QKV, AnyNorm, Attention, Hidden


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ministral3Config(ModelConfig):
    query_growth: float
    original_context_length: int  # the queries grow by a step at each multiple of it


def configure(hf: HFConfig) -> Ministral3Config:
    rope, context = hf.rope_parameters, hf.max_position_embeddings
    return Ministral3Config(
        **llama.fields_of(hf, [hf.sliding_window] * hf.num_hidden_layers),
        architecture=Ministral3,
        query_growth=rope.get("llama_4_scaling_beta") or 0.0,
        original_context_length=rope.get("original_max_position_embeddings") or context,
    )


class Ministral3Attention(Attention):
    def __init__(self, config: Ministral3Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.query_growth = config.query_growth
        self.original_context_length = config.original_context_length

    def project(self, x: Hidden, context: Context, norm: AnyNorm | None) -> QKV:
        qkv = super().project(x, context, norm)
        steps = context.positions // self.original_context_length
        scale = 1 + self.query_growth * jnp.log1p(steps.astype(jnp.float32))
        # RoPE only turns the queries, so they may as well be scaled before it.
        queries = qkv[:, :, :-2] * scale[:, None, None, None]
        return jnp.concatenate([queries, qkv[:, :, -2:]], axis=2, dtype=qkv.dtype)


class Ministral3Layer(DecoderLayer):
    def __init__(self, config: Ministral3Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.attention = Ministral3Attention(config, index, rngs=rngs)


class Ministral3(Decoder):
    layer_class = Ministral3Layer


FAMILY = Family(configure, lambda config: llama.NAMES)
