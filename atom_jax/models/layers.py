"""The Flax layers that every family is made of.

They are built with shapes and logical axis names only; `transformer.bind` supplies the values.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.kernels import norm
from atom_jax.kernels.linear import ACTIVATIONS
from atom_jax.kernels.rope_cache import Heads, Rotation
from atom_jax.models.config import ModelConfig
from atom_jax.models.ops import Ops
from atom_jax.models.taps import Tapping

Hidden = Float[Array, "... embed"]
Axis = tuple[str | None, int]  # logical name and size
# Returns the attended queries, and the layer's new cache if it has one.
Attend = Callable[[Heads], tuple[Array, Array | None]]


def weight(*axes: Axis) -> nnx.Param:
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), logical_axes=names)


class Linear(nnx.Module):
    """The kernel is `[*outputs, inputs]`, as in Hugging Face checkpoints."""

    def __init__(self, inputs: Axis, *outputs: Axis, bias: bool) -> None:
        self.kernel = weight(*outputs, inputs)
        self.bias = weight(*outputs) if bias else None
        self.axes = self.kernel.logical_axes

    @property
    def matrix(self) -> Any:
        return self.kernel.get_value()

    def __call__(self, x: Float[Array, "... inputs"], ops: Ops, **around: Any) -> Array:
        """`around` names what else the op is to do: a norm, an activation, a residual."""
        bias = None if self.bias is None else self.bias[...]
        rows = ops.split.rows(len(x))
        return ops.linear(x, self.matrix, self.axes, rows=rows, bias=bias, **around)


class Norm(nnx.Module):
    """The weights of an RMS norm or a layer norm. The op that follows it applies it."""

    def __init__(self, config: ModelConfig, axis: Axis) -> None:
        self.eps, self.size, self.centred = config.norm_eps, axis[1], config.norm == "layer"
        self.scale = weight(axis) if config.norm_weights else None
        self.bias = weight(axis) if config.norm_weights and self.centred else None

    @property
    def op(self) -> norm.Norm:
        if self.scale is None:
            bias = jnp.zeros(self.size) if self.centred else None
            return norm.Norm(jnp.ones(self.size), bias, self.eps)
        return norm.Norm(self.scale[...], None if self.bias is None else self.bias[...], self.eps)


class HeadNorms(nnx.Module):
    """A layer norm for each query head and each key head."""

    def __init__(self, config: ModelConfig) -> None:
        heads = ("kv_heads", config.num_kv_heads), (None, config.group + 1)
        self.eps, self.scale = config.norm_eps, weight(*heads, ("head_dim", config.head_dim))

    def __call__(self, fused: Float[Array, "... kv_heads group_plus_2 head_dim"]) -> Array:
        normed = norm.Norm(self.scale[...], jnp.zeros(()), self.eps)(fused[..., :-1, :])
        return jnp.concatenate([normed, fused[..., -1:, :]], axis=-2)


class Attention(nnx.Module):
    """The projections around attention; the caller supplies the attending.

    The fused projection keeps each KV head's queries, key and value side by side, so splitting its
    first axis splits all three.
    """

    def __init__(self, config: ModelConfig) -> None:
        embed, head_dim = ("embed", config.hidden_size), ("head_dim", config.head_dim)
        fused = ("kv_heads", config.num_kv_heads), (None, config.group + 2), head_dim
        self.qkv = Linear(embed, *fused, bias=config.qkv_bias)
        heads = "heads", config.num_heads * config.head_dim
        self.out = Linear(heads, embed, bias=config.out_bias)
        self.q_norm = Norm(config, head_dim) if config.qk_norm else None
        self.k_norm = Norm(config, head_dim) if config.qk_norm else None
        self.head_norms = HeadNorms(config) if config.head_norms else None

    def project(
        self, x: Hidden, before: norm.Norm | None, rotation: Rotation | None, ops: Ops
    ) -> Heads:
        norms = (self.q_norm.op, self.k_norm.op) if self.q_norm and self.k_norm else None
        fused = self.qkv(x, ops, norm=before)
        return Heads(self.head_norms(fused) if self.head_norms else fused, rotation, norms)

    def merge(
        self, attended: Float[Array, "... kv_heads group dim"], ops: Ops, residual: Hidden | None
    ) -> Hidden:
        return self.out(attended.reshape(*attended.shape[:-3], -1), ops, residual=residual)


def _activation(config: ModelConfig) -> str:
    if config.activation not in ACTIVATIONS:
        raise ValueError(
            f"The activation {config.activation!r} is not supported; "
            f"the known ones are {', '.join(ACTIVATIONS)}."
        )
    return config.activation


def _halves(config: ModelConfig) -> list[Axis]:
    return [(None, 2)] if config.gated_mlp else []


class Mlp(nnx.Module):
    """When gated, `up` holds the gate and then the up projection."""

    def __init__(self, config: ModelConfig) -> None:
        embed, inner = ("embed", config.hidden_size), ("mlp", config.intermediate_size)
        self.activation, self.gated = _activation(config), config.gated_mlp
        self.up = Linear(embed, *_halves(config), inner, bias=config.mlp_bias)
        self.down = Linear(inner, embed, bias=config.mlp_bias)

    def __call__(
        self, x: Hidden, before: norm.Norm | None, ops: Ops, residual: Hidden | None
    ) -> Hidden:
        inner = self.up(x, ops, norm=before, activation=self.activation, gated=self.gated)
        return self.down(inner, ops, residual=residual)


class Experts(nnx.Module):
    """MLPs side by side, of which a router picks some for each token."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.experts is not None
        count, _, width, _ = self.routing = config.experts
        embed, inner, each = ("embed", config.hidden_size), ("mlp", width), ("experts", count)
        self.activation, self.gated = _activation(config), config.gated_mlp
        self.router = Linear(embed, (None, count), bias=False)
        self.up = Linear(embed, each, *_halves(config), inner, bias=False)
        self.down = Linear(inner, each, embed, bias=False)

    def __call__(
        self, x: Hidden, before: norm.Norm | None, ops: Ops, residual: Hidden | None, tap: Tapping
    ) -> Hidden:
        flat = (x if before is None else before(x)).reshape(-1, x.shape[-1])
        scores, chosen = tap("router", self.router(flat, ops, out_dtype=jnp.dtype("float32"))), None
        if tap.wants("experts"):
            chosen = tap("experts", self._route(scores, None)[1]).clip(0, self.routing.total - 1)
        given = flat, (scores, chosen), self._route, self.up.matrix, self.down.matrix
        mixed = ops.mixture(*given, activation=self.activation, gated=self.gated).reshape(x.shape)
        return mixed if residual is None else residual + mixed

    def _route(
        self, scores: Float[Array, "tokens experts"], chosen: Int[Array, "tokens choices"] | None
    ) -> tuple[Float[Array, "tokens choices"], Int[Array, "tokens choices"]]:
        if chosen is None:
            shares, chosen = jax.lax.top_k(jax.nn.softmax(scores), self.routing.chosen)
        else:
            shares = jnp.take_along_axis(jax.nn.softmax(scores), chosen, 1)
        return shares / shares.sum(1, keepdims=True) if self.routing.renormalise else shares, chosen


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, sparse: bool = False) -> None:
        self.kind, embed = config.block, ("embed", config.hidden_size)
        self.attention_norm = Norm(config, embed)
        self.attention = Attention(config)
        self.mlp_norm = None if self.kind == "parallel-one-norm" else Norm(config, embed)
        self.mlp = None if sparse else Mlp(config)
        self.experts = Experts(config) if sparse else None

    def __call__(
        self,
        x: Hidden,
        rotation: Rotation | None,
        attend: Attend,
        ops: Ops,
        tap: Tapping,
        only: Int[Array, " wanted"] | None = None,
    ) -> tuple[Hidden, Array | None]:
        """Each half adds its result to `x`. `only` picks the tokens to return."""
        first, second = self.attention_norm.op, (self.mlp_norm or self.attention_norm).op
        post = self.kind == "post-norm"
        with jax.named_scope("attention"):
            heads = self.attention.project(x, None if post else first, rotation, ops)
            attended, cache = attend(heads)
            if only is not None:
                x, attended = x[only], attended[only]
            merge = functools.partial(self.attention.merge, attended, ops)
            merged = tap.added("attention", merge, x)
        with jax.named_scope("mlp" if self.mlp else "experts"):
            mlp: Any = functools.partial(self.experts, tap=tap) if self.experts else self.mlp
            if post:
                merged = first(merged)
                x = second(tap.added("mlp", functools.partial(mlp, merged, None, ops), merged))
            else:
                read = merged if self.kind == "pre-norm" else x
                x = tap.added("mlp", functools.partial(mlp, read, second, ops), merged)
        return tap("residual", x), cache
