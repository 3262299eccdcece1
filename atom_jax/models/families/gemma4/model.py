"""Gemma 4's layers: Gemma 3's, with wider heads where there is no window.

The small models add an embedding for each layer, and their last layers read the keys and values of
earlier ones. The mixture runs its experts beside an MLP.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache, CacheSpec, SharedKV
from atom_jax.kernels.rope_cache import rotate
from atom_jax.kernels.routing import Chosen, Routes, Scores
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder
from atom_jax.models.families import gemma2
from atom_jax.models.layers import (
    QKV,
    AnyNorm,
    Attention,
    Hidden,
    Linear,
    MoE,
    RMSNorm,
    make_norm,
    param,
)
from atom_jax.models.layers.attention import hooked_heads, project_out
from atom_jax.models.layers.mlp import ByExpert
from atom_jax.models.ops import Ops
from atom_jax.models.rope import Rope


class LayerShape(NamedTuple):
    """What differs between Gemma 4's layers, beside their windows."""

    num_kv_heads: int
    head_dim: int
    rope: Rope
    mlp_width: int
    projections: str  # "qkv"; "qk" if the keys serve as values; "q" if it has no cache of its own
    reads_layer: int | None = None  # whose cache it has then


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(gemma2.Gemma2Config):
    """Its `num_kv_heads` divides every layer's, and a mesh's copies raise each to a multiple."""

    shapes: tuple[LayerShape, ...] = dataclasses.field(repr=False)
    layer_input_size: int  # of the embedding for each layer; 0 for none

    def of_layer(self, index: int) -> "Gemma4Config":
        """This config with one layer's sizes as the model's."""
        shape = self.shapes[index]
        return dataclasses.replace(
            self,
            num_kv_heads=math.lcm(shape.num_kv_heads, self.num_kv_heads),
            head_dim=shape.head_dim,
            rope=shape.rope,
            intermediate_size=shape.mlp_width,
        )


class Gemma4Embedding(gemma2.Gemma2Embedding):
    """Scaled embeddings, and for each layer a small one of its own."""

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.size = config.layer_input_size
        all_layers = None, len(config.layers) * self.size
        self.layer_tokens = param(("vocab", len(self.tokens)), all_layers, rngs=rngs)
        self.layer_project = Linear(("embed", config.hidden_size), all_layers, rngs=rngs)
        self.layer_norm = make_norm(config, (None, self.size), rngs=rngs)

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], x: Hidden, context: Context
    ) -> Float[Array, "layers tokens size"]:
        by_layer = len(x), -1, self.size
        looked_up = context.ops.lookup(self.layer_tokens[...], ("vocab", None), tokens)
        looked_up = looked_up.reshape(by_layer) * jnp.asarray(self.size**0.5, x.dtype)
        projected = self.layer_project(x, context).reshape(by_layer) * x.shape[-1] ** -0.5
        return ((self.layer_norm(projected) + looked_up) * 0.5**0.5).swapaxes(0, 1)


class Gemma4Attention(Attention):
    """Attention with a norm on its values. `qkv` has only the layer's `projections`."""

    def __init__(self, config: Gemma4Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        shape, head_dim = config.shapes[index], ("head_dim", config.head_dim)
        self.projections, self.reads_layer = shape.projections, shape.reads_layer
        self.kv_copies = config.num_kv_heads // shape.num_kv_heads
        rows = ("kv_heads", config.num_kv_heads), (None, config.group + len(self.projections) - 1)
        embed = "embed", config.hidden_size
        self.qkv = Linear(embed, *rows, head_dim, bias=config.qkv_bias, rngs=rngs)
        self.v_norm = RMSNorm(head_dim, config.norm_eps, learned=False, rngs=rngs)

    def project(self, x: Hidden, context: Context, norm: AnyNorm | None) -> QKV:
        projected = self.qkv(x, context, norm=norm)
        if self.projections == "qk":
            return jnp.concatenate([projected, self.v_norm(projected[:, :, -1:])], axis=2)
        # Norming every head takes XLA one kernel, where a slice and its update take three.
        is_value = jnp.arange(projected.shape[2]) == projected.shape[2] - 1
        return jnp.where(is_value[:, None], self.v_norm(projected), projected)


class SharedAttention(Gemma4Attention):
    """Attention with queries alone, to the keys and values of an earlier layer."""

    hook_points = ("q", "pattern", "z", "attention")

    def __init__(self, config: Gemma4Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.k_norm = None

    @property
    def cache_spec(self) -> CacheSpec:
        assert self.reads_layer is not None
        return SharedKV(self.reads_layer)

    def __call__(
        self,
        x: Hidden,
        cache: Cache,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> tuple[Hidden, Cache]:
        assert self.q_norm is not None
        assert self.rope is not None
        with jax.named_scope("attention"):
            queries = self.q_norm(hooked_heads("q", self.qkv(x, context, norm=norm), context))
            queries = rotate(queries, context.rotation(self.rope))
            attended = context.attend_shared(queries, cache, self.variant())
            return project_out(self.out, attended, context, residual), cache


class Gemma4MoE(MoE):
    """Experts beside an MLP, which is `shared`. The router and each of the two have their norms."""

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        assert config.experts is not None
        experts = config.experts._replace(shared_width=config.intermediate_size)
        super().__init__(dataclasses.replace(config, experts=experts), rngs=rngs)
        self.router_norm = make_norm(config, rngs=rngs)
        self.gains = param((None, experts.total), neutral=1.0, rngs=rngs)
        self.routed_norm = make_norm(config, rngs=rngs)
        self.post_routed_norm = make_norm(config, rngs=rngs)
        self.post_shared_norm = make_norm(config, rngs=rngs)

    def mix(self, x: Hidden, context: Context, norm: AnyNorm) -> Hidden:
        assert self.shared is not None
        router_input = self.router_norm(x) * x.shape[-1] ** -0.5
        routed = self.post_routed_norm(self.routed(self.routed_norm(x), router_input, context))
        return routed + self.post_shared_norm(self.shared(x, context, norm=norm))

    def by_expert(self) -> ByExpert:
        return self.gains[...]

    def route(self, ops: Ops, scores: Scores, chosen: Chosen | None, by_expert: ByExpert) -> Routes:
        shares, chosen = super().route(ops, scores, chosen, None)
        return (shares if by_expert is None else shares * by_expert[chosen]), chosen


class LayerInput(nnx.Module):
    """What a layer's own embedding adds to the stream, through a gate that the stream sets."""

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        embed, size = ("embed", config.hidden_size), (None, config.layer_input_size)
        self.activation = config.activation
        self.gate = Linear(embed, size, rngs=rngs)
        self.out = Linear(size, embed, rngs=rngs)
        self.norm = make_norm(config, rngs=rngs)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        assert context.layer_input is not None
        gate = self.gate(x, context, activation=self.activation)
        return self.norm(self.out(gate * context.layer_input, context))


def _attention(config: Gemma4Config, index: int, *, rngs: nnx.Rngs) -> Gemma4Attention:
    has_cache = config.shapes[index].reads_layer is None
    return (Gemma4Attention if has_cache else SharedAttention)(config, index, rngs=rngs)


class Gemma4Layer(gemma2.Gemma2Layer):
    attention_class = _attention
    experts_class = Gemma4MoE

    def __init__(self, config: Gemma4Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config.of_layer(index), index, rngs=rngs)
        self.own_input = LayerInput(config, rngs=rngs) if config.layer_input_size else None
        self.gain = param((None, 1), neutral=1.0, rngs=rngs)

    def __call__(self, x: Hidden, cache: Cache, context: Context) -> tuple[Hidden, Cache]:
        x, cache = super().__call__(x, cache, context)
        if self.own_input is not None:
            x = x + self.own_input(x, context)
        return x * self.gain[...], cache


def _embedding(config: Gemma4Config, *, rngs: nnx.Rngs) -> gemma2.Gemma2Embedding:
    return (Gemma4Embedding if config.layer_input_size else gemma2.Gemma2Embedding)(
        config, rngs=rngs
    )


class Gemma4(Decoder):
    embed_class = _embedding
    layer_class = Gemma4Layer
    head_class = gemma2.Gemma2Head
