"""SmolLM3: Llama in which some layers have no RoPE, and so no positions at all."""

import dataclasses

from flax import nnx

from atom_jax.models.config import ModelConfig
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3Config(ModelConfig):
    layers_without_rope: tuple[int, ...]


def configure(hf: HFConfig) -> SmolLM3Config:
    has_rope = hf.no_rope_layers  # in spite of its name, 1 stands for a layer with RoPE
    if len(has_rope) < hf.num_hidden_layers:
        raise ValueError("no_rope_layers needs an entry for each layer. Check config.json.")
    fields = llama.fields_of(
        hf,
        llama.windows_of(hf),
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        mlp_bias=hf.mlp_bias,
    )
    without_rope = tuple(index for index in range(hf.num_hidden_layers) if not has_rope[index])
    return SmolLM3Config(**fields, architecture=SmolLM3, layers_without_rope=without_rope)


class SmolLM3Layer(DecoderLayer):
    def __init__(self, config: SmolLM3Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        if index in config.layers_without_rope:
            self.attention.rope = None


class SmolLM3(Decoder):
    layer_class = SmolLM3Layer


FAMILY = Family(configure, lambda config: llama.NAMES)
