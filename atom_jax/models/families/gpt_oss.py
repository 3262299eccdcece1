"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from atom_jax.models.config import ExpertsConfig, ModelConfig
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    NameOrSource,
    Path,
    Shape,
    Source,
    whole_tensor,
)
from atom_jax.models.families.experts import with_experts
from atom_jax.models.layers import Attention, Linear, MoE
from atom_jax.models.ops import Experts


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig(ModelConfig):
    swiglu_alpha: float
    swiglu_limit: float


def configure(hf: HFConfig) -> GptOssConfig:
    bias = hf.attention_bias
    fields = llama.fields_of(hf, llama.windows_of(hf), qkv_bias=bias, out_bias=bias)
    dense = GptOssConfig(
        **fields,
        architecture=GptOss,
        swiglu_alpha=getattr(hf, "swiglu_alpha", 1.702),
        swiglu_limit=getattr(hf, "swiglu_limit", 7.0),
    )
    experts = ExpertsConfig(
        total=hf.num_local_experts,
        chosen=hf.num_experts_per_tok,
        width=hf.intermediate_size,
        renormalise=True,
    )
    return with_experts(dense, experts, range(hf.num_hidden_layers))


class GptOssMoE(MoE):
    """Experts with biases and a clamped SwiGLU. In `up`, each gate is followed by its value."""

    def __init__(self, config: GptOssConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.alpha, self.limit = config.swiglu_alpha, config.swiglu_limit
        total, width, embed = self.routing.total, self.routing.width, ("embed", config.hidden_size)
        self.router = Linear(embed, (None, total), bias=True, quantizable=False, rngs=rngs)
        self.up = Linear(embed, ("experts", total), ("mlp", 2 * width), bias=True, rngs=rngs)
        self.down = Linear(("mlp", width), ("experts", total), embed, bias=True, rngs=rngs)

    def experts(self) -> Experts:
        assert self.up.bias is not None
        assert self.down.bias is not None
        biases = self.up.bias[...], self.down.bias[...]
        return Experts(self.up.matrix, self.down.matrix, self.swiglu, biases=biases)

    def swiglu(self, pairs: Float[Array, "... twice_mlp"]) -> Float[Array, "... mlp"]:
        gate = jnp.minimum(pairs[..., 0::2], self.limit)
        value = jnp.clip(pairs[..., 1::2], -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (value + 1)


class GptOssLayer(DecoderLayer):
    attention_class = functools.partial(Attention, sinks=True)
    experts_class = GptOssMoE


class GptOss(Decoder):
    layer_class = GptOssLayer


def _experts(module: str, path: Path, shape: Shape) -> Source:
    name = f"layers.{path[1]}.mlp.experts.{module}"
    if path[-1] == "bias":
        return Source({f"{name}_bias": shape})
    return Source({name: shape}, transposed=True)


NAMES: dict[str, NameOrSource] = llama.NAMES | {
    "attention.sinks": whole_tensor("layers.{layer}.self_attn.sinks"),
    "experts.router": "layers.{layer}.mlp.router",
    "experts.up": functools.partial(_experts, "gate_up_proj"),
    "experts.down": functools.partial(_experts, "down_proj"),
}

FAMILY = Family(configure, lambda config: NAMES)
