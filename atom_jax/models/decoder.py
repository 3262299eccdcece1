"""The standard decoder, which a `ModelConfig` alone describes. Other architectures subclass it."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from atom_jax.cache import Cache, CacheSpec
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers import MLP, Attention, Embedding, Hidden, LMHead, MoE, make_norm


class DecoderLayer(nnx.Module):
    """Llama's layer: attention and then an MLP, each after a norm and added to the stream.

    The engine needs only two things of a layer: `cache_spec`, and this call. A subclass may name
    its own `attention_class` or `experts_class`.
    """

    attention_class: Callable[..., Any] = Attention
    experts_class: Callable[..., MoE] = MoE

    def __init__(self, config: ModelConfig, index: int, *, rngs: nnx.Rngs) -> None:
        sparse, one_norm = config.layers[index].sparse, config.block == "parallel-one-norm"
        self.attention_norm = make_norm(config, rngs=rngs)
        self.attention = type(self).attention_class(config, index, rngs=rngs)
        self.mlp_norm = None if one_norm else make_norm(config, rngs=rngs)
        self.mlp = None if sparse else MLP(config, rngs=rngs)
        self.experts = type(self).experts_class(config, rngs=rngs) if sparse else None

    @property
    def cache_spec(self) -> CacheSpec:
        """What the layer keeps between steps."""
        return self.attention.cache_spec

    @property
    def feed_forward(self) -> MLP | MoE:
        """Whichever of `mlp` and `experts` the layer has."""
        found = self.experts if self.mlp is None else self.mlp
        assert found is not None
        return found

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        x, cache = self.attention(x, cache, context, norm=self.attention_norm, residual=x)
        x = self.feed_forward(x, context, norm=self.mlp_norm, residual=x)
        return x, cache


class PostNormLayer(DecoderLayer):
    """The original transformer's layer, as in OPT-350M: each norm follows its sum."""

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        assert self.mlp_norm is not None
        x, cache = self.attention(x, cache, context, residual=x)
        x = self.attention_norm(x)
        x = self.feed_forward(x, context, residual=x)
        return self.mlp_norm(x), cache


class ParallelLayer(DecoderLayer):
    """GPT-NeoX's and Falcon's layer: attention and the MLP both read the layer's input."""

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        mlp_norm = self.attention_norm if self.mlp_norm is None else self.mlp_norm
        y, cache = self.attention(x, cache, context, norm=self.attention_norm, residual=x)
        y = self.feed_forward(x, context, norm=mlp_norm, residual=y)
        return y, cache


_LAYERS = {
    "pre-norm": DecoderLayer,
    "post-norm": PostNormLayer,
    "parallel": ParallelLayer,
    "parallel-one-norm": ParallelLayer,
}


class Decoder(nnx.Module):
    """A decoder-only language model: `embed`, `layers` and `head`, which the engine calls in turn.

    A subclass names its own classes for any of the three, or writes its own `__init__`.

    Example:
        class HalfLayer(DecoderLayer):
            def __call__(self, x, cache, context):
                y, cache = super().__call__(x, cache, context)
                return (x + y) / 2, cache

        class HalfModel(Decoder):
            layer_class = HalfLayer

        halved = atom_jax.with_architecture(params, HalfModel)
    """

    embed_class: Callable[..., nnx.Module] = Embedding
    layer_class: Callable[..., nnx.Module] | None = None  # by default, `config.block` names it
    head_class: Callable[..., nnx.Module] = LMHead

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        layer_class = type(self).layer_class or _LAYERS[config.block]
        self.embed = type(self).embed_class(config, rngs=rngs)
        self.layers = nnx.List(
            [layer_class(config, index, rngs=rngs) for index in range(len(config.layers))]
        )
        self.head = type(self).head_class(config, rngs=rngs)
