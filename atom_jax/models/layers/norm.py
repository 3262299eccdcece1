"""RMS norm and layer norm. The kernel that follows one can apply it on the way."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float

from atom_jax.kernels.norm import Norm
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.param import Axis, Hidden, param

AnyNorm = Callable[[Array], Array]  # one of ours, one of Flax's, or a plain function


class RMSNorm(nnx.Module):
    """Normalises the last axis in float32, and multiplies by `offset + scale`."""

    def __init__(
        self, axis: Axis, eps: float, *, rngs: nnx.Rngs, offset: float = 0.0, learned: bool = True
    ) -> None:
        self.size, self.eps, self.offset = axis[1], eps, offset
        self.scale = param(axis, rngs=rngs, neutral=1 - offset) if learned else None

    def operands(self) -> Norm:
        """This norm as the kernels take it."""
        if self.scale is None:
            return Norm(jnp.ones(self.size), None, self.eps)
        return Norm(self.scale[...], None, self.eps, self.offset)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return self.operands()(x)


class LayerNorm(nnx.Module):
    """Centres and normalises the last axis in float32, multiplies by `scale` and adds `bias`."""

    def __init__(self, axis: Axis, eps: float, *, rngs: nnx.Rngs, learned: bool = True) -> None:
        self.size, self.eps = axis[1], eps
        self.scale = param(axis, rngs=rngs, init=initializers.ones) if learned else None
        self.bias = param(axis, rngs=rngs, init=initializers.zeros) if learned else None

    def operands(self) -> Norm:
        """This norm as the kernels take it."""
        if self.scale is None or self.bias is None:
            return Norm(jnp.ones(self.size), jnp.zeros(self.size), self.eps)
        return Norm(self.scale[...], self.bias[...], self.eps)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return self.operands()(x)


def make_norm(
    config: ModelConfig, axis: Axis | None = None, *, rngs: nnx.Rngs
) -> RMSNorm | LayerNorm:
    """The kind of norm that the config names, over `axis` or else over the residual stream."""
    axis = axis or ("embed", config.hidden_size)
    eps, learned = config.norm_eps, config.norm_weights
    if config.norm == "layer":
        return LayerNorm(axis, eps, rngs=rngs, learned=learned)
    return RMSNorm(axis, eps, rngs=rngs, offset=config.norm_offset, learned=learned)


_FUSIBLE_CODE = RMSNorm.__call__.__code__, LayerNorm.__call__.__code__


def fusible(norm: AnyNorm | None) -> Norm | None:
    """The operands with which a kernel can stand in for `norm`, unless its call is a user's own."""
    if not isinstance(norm, RMSNorm | LayerNorm):
        return None
    is_ours = getattr(type(norm).__call__, "__code__", None) in _FUSIBLE_CODE
    return norm.operands() if is_ours else None


def normed(x: Hidden, norm: AnyNorm, context: Context, residual: Hidden | None = None) -> Hidden:
    """`residual + norm(x)`, in one kernel if it can be. This is for a norm that no matmul takes."""
    if (operands := fusible(norm)) is not None:
        return context.ops.normed(x, operands, residual)
    return norm(x) if residual is None else residual + norm(x)
