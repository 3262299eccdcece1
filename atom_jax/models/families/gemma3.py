"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a RoPE for windowed layers."""

import dataclasses

from flax import nnx

from atom_jax.models.decoder import Decoder
from atom_jax.models.families import gemma2, llama
from atom_jax.models.families.base import Family, HFConfig
from atom_jax.models.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(gemma2.Gemma2Config):
    sliding_rope: Rope  # of the layers with a window; the others have `rope`


def configure(hf: HFConfig) -> Gemma3Config:
    def rope_of(layer_type: str) -> Rope:
        parameters = hf.rope_parameters[layer_type]
        return Rope.from_parameters(parameters, hf.head_dim, hf.max_position_embeddings)

    fields = llama.fields_of(
        hf,
        llama.windows_of(hf),
        scale=hf.query_pre_attn_scalar**-0.5,
        rope=rope_of("full_attention"),
        context_length=hf.max_position_embeddings,  # it already counts RoPE's scaling
        activation=hf.hidden_activation,
        norm_offset=1.0,
        qk_norm=True,
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
    )
    return Gemma3Config(
        **fields,
        architecture=Gemma3,
        sliding_rope=rope_of("sliding_attention"),
        attention_soft_cap=None,  # the config has a field for one, which transformers never applies
        logits_soft_cap=hf.final_logit_softcapping,
    )


class Gemma3Layer(gemma2.Gemma2Layer):
    def __init__(self, config: Gemma3Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        if self.attention.window is not None:
            self.attention.rope = config.sliding_rope


class Gemma3(Decoder):
    embed_class = gemma2.Gemma2Embedding
    layer_class = Gemma3Layer
    head_class = gemma2.Gemma2Head


FAMILY = Family(configure, lambda config: gemma2.NAMES)
