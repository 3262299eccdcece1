"""OLMo 2: a norm after each half of a layer and none before, and one across all the heads."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Float

from atom_jax.cache import Cache
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig, Names, Path, Shape, Source, split_qkv
from atom_jax.models.layers import MLP, QKV, AnyNorm, Attention, Hidden, make_norm, param

SomeHeads = Float[Array, "tokens kv_heads heads head_dim"]


def configure(hf: HFConfig) -> ModelConfig:
    bias = hf.attention_bias
    return llama.configure(hf, architecture=Olmo2, qkv_bias=bias, out_bias=bias)


class ProjectionNorm(nnx.Module):
    """An RMS norm over all of a token's queries, and another over all of its keys."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        # Each KV head's queries and then its key, as in `qkv`, so that a mesh can copy the head.
        heads = ("kv_heads", config.num_kv_heads), (None, config.group + 1)
        self.scale = param(*heads, ("head_dim", config.head_dim), init=initializers.ones, rngs=rngs)
        self.eps = config.norm_eps

    def __call__(self, qkv: QKV) -> QKV:
        queries = self._normalise(qkv[:, :, :-2]) * self.scale[:, :-1]
        keys = self._normalise(qkv[:, :, -2:-1]) * self.scale[:, -1:]
        return jnp.concatenate([queries, keys, qkv[:, :, -1:]], axis=2, dtype=qkv.dtype)

    def _normalise(self, heads: SomeHeads) -> SomeHeads:
        heads = heads.astype(jnp.float32)
        # A mesh copies every KV head equally often, which leaves the mean as it is.
        mean_square = jnp.square(heads).mean(axis=(1, 2, 3), keepdims=True)
        return heads * lax.rsqrt(mean_square + self.eps)


class Olmo2Attention(Attention):
    def __init__(self, config: ModelConfig, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.qk_norm = ProjectionNorm(config, rngs=rngs)

    def project(self, x: Hidden, context: Context, norm: AnyNorm | None) -> QKV:
        return self.qk_norm(super().project(x, context, norm))


class Olmo2Layer(DecoderLayer):
    """Each half reads the stream as it is, and its output is normalised before it is added."""

    def __init__(self, config: ModelConfig, index: int, *, rngs: nnx.Rngs) -> None:
        self.attention = Olmo2Attention(config, index, rngs=rngs)
        self.post_attention_norm = make_norm(config, rngs=rngs)
        self.mlp = MLP(config, rngs=rngs)
        self.post_mlp_norm = make_norm(config, rngs=rngs)

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        attended, cache = self.attention(x, cache, context)
        x = x + self.post_attention_norm(attended)
        x = x + self.post_mlp_norm(self.feed_forward(x, context))
        return x, cache


class Olmo2(Decoder):
    layer_class = Olmo2Layer


def names(config: ModelConfig) -> Names:
    def qk_norm(path: Path, shape: Shape) -> Source:
        attention = f"layers.{path[1]}.self_attn"
        tensors: dict[str, Shape] = {
            f"{attention}.q_norm.weight": (config.num_heads * config.head_dim,),
            f"{attention}.k_norm.weight": (config.num_kv_heads * config.head_dim,),
        }
        return Source(tensors, lambda queries, keys: split_qkv(config, queries, keys))

    return llama.NAMES | {
        "attention.qk_norm": qk_norm,
        "post_attention_norm": "layers.{layer}.post_attention_layernorm",
        "post_mlp_norm": "layers.{layer}.post_feedforward_layernorm",
    }


FAMILY = Family(configure, names)
