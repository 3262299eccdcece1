"""The Flax layers that every family is made of.

They are built with shapes and logical axis names only; `transformer.bind` supplies the values.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.matmul import matmul
from atom_jax.models.config import ModelConfig
from atom_jax.models.rope import Rotation, rotate

Hidden = Float[Array, "... embed"]
Axis = tuple[str | None, int]  # logical name and size

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def weight(*axes: Axis) -> nnx.Param:
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), logical_axes=names)


class Linear(nnx.Module):
    """The kernel is `[*outputs, inputs]`, as in Hugging Face checkpoints."""

    def __init__(self, inputs: Axis, *outputs: Axis, bias: bool) -> None:
        self.kernel = weight(*outputs, inputs)
        self.bias = weight(*outputs) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Array:
        y = matmul(x, self.kernel[...], x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Norm(nnx.Module):
    """RMS norm or layer norm, computed in float32."""

    def __init__(self, config: ModelConfig, axis: Axis) -> None:
        self.eps = config.norm_eps
        self.scale = weight(axis)
        self.bias = weight(axis) if config.norm == "layer" else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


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

    def project(
        self, x: Hidden, rotation: Rotation | None
    ) -> tuple[Float[Array, "... kv_heads group dim"], Float[Array, "... kv_heads 2 dim"]]:
        """The queries, and the keys stacked on the values."""
        fused = self.qkv(x)
        queries, keys, values = fused[..., :-2, :], fused[..., -2:-1, :], fused[..., -1:, :]
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        return queries, jnp.concatenate([keys, values], axis=-2)

    def merge(self, attended: Float[Array, "... kv_heads group dim"]) -> Hidden:
        return self.out(attended.reshape(*attended.shape[:-3], -1))


class Mlp(nnx.Module):
    """When gated, `up` holds the gate and then the up projection."""

    def __init__(self, config: ModelConfig) -> None:
        if config.activation not in ACTIVATIONS:
            raise ValueError(
                f"The activation {config.activation!r} is not supported; "
                f"the known ones are {', '.join(ACTIVATIONS)}."
            )
        embed, inner = ("embed", config.hidden_size), ("mlp", config.intermediate_size)
        self.activation, self.gated = config.activation, config.gated_mlp
        outputs = [(None, 2), inner] if self.gated else [inner]
        self.up = Linear(embed, *outputs, bias=config.mlp_bias)
        self.down = Linear(inner, embed, bias=config.mlp_bias)

    def __call__(self, x: Hidden) -> Hidden:
        activate, y = ACTIVATIONS[self.activation], self.up(x).astype(jnp.float32)
        y = activate(y[..., 0, :]) * y[..., 1, :] if self.gated else activate(y)
        return self.down(y.astype(x.dtype))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.attention_norm = Norm(config, ("embed", config.hidden_size))
        self.attention = Attention(config)
        self.mlp_norm = Norm(config, ("embed", config.hidden_size))
        self.mlp = Mlp(config)

    def __call__(
        self,
        x: Hidden,
        rotation: Rotation | None,
        attend: Callable[[Array, Array], tuple[Array, Array | None]],
    ) -> tuple[Hidden, Array | None]:
        """`attend(queries, keys_values)` returns its result and the layer's new cache, if any."""
        with jax.named_scope("attention"):
            attended, cache = attend(*self.attention.project(self.attention_norm(x), rotation))
            x += self.attention.merge(attended)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.mlp_norm(x)), cache


class Embed(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        embed = "embed", config.hidden_size
        self.tokens = weight(("vocab", config.vocab_size), embed)
        learned = config.rope is None
        self.positions = weight(("positions", config.context_length), embed) if learned else None

    def __call__(self, tokens: Int[Array, "..."], positions: Int[Array, "..."]) -> Hidden:
        x = self.tokens[...][tokens]
        return x if self.positions is None else x + self.positions[...][positions].astype(x.dtype)


class Head(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        embed = "embed", config.hidden_size
        self.norm = Norm(config, embed)
        self.kernel = (
            None if config.tied_embeddings else weight(("vocab", config.vocab_size), embed)
        )

    def __call__(self, x: Hidden, embed: Embed) -> Float[Array, "... vocab"]:
        kernel = embed.tokens if self.kernel is None else self.kernel
        return matmul(self.norm(x), kernel[...], jnp.dtype(jnp.float32))
