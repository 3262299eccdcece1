"""OLMo 3: OLMo 2 with a window on most layers. Only the others have their RoPE scaled."""

import dataclasses

from flax import nnx

from atom_jax.models.config import ModelConfig
from atom_jax.models.decoder import Decoder
from atom_jax.models.families import llama, olmo2
from atom_jax.models.families.base import Family, HFConfig
from atom_jax.models.rope import Rope, extended_context


@dataclasses.dataclass(frozen=True, kw_only=True)
class Olmo3Config(ModelConfig):
    sliding_rope: Rope  # of the layers with a window; the others have `rope`


def configure(hf: HFConfig) -> Olmo3Config:
    full, sliding = hf.rope_parameters["full_attention"], hf.rope_parameters["sliding_attention"]
    head_dim, context = llama.head_dim_of(hf), hf.max_position_embeddings
    fields = llama.fields_of(
        hf,
        llama.windows_of(hf),
        rope=Rope.from_parameters(full, head_dim, context),
        context_length=extended_context(full, context),
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
    )
    sliding_rope = Rope.from_parameters(sliding, head_dim, context)
    return Olmo3Config(**fields, architecture=Olmo3, sliding_rope=sliding_rope)


class Olmo3Layer(olmo2.Olmo2Layer):
    def __init__(self, config: Olmo3Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        if self.attention.window is not None:
            self.attention.rope = config.sliding_rope


class Olmo3(Decoder):
    layer_class = Olmo3Layer


FAMILY = Family(configure, olmo2.names)
