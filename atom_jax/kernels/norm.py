"""Normalising the last axis. Other ops take a `Norm`, so that their kernels can fold it in."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.fixed_order import settled, total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """A norm's weights: RMS norm, or with a bias layer norm. It is computed in float32.

    The normalised input is multiplied by `offset + scale`. Gemma's offset is 1.
    """

    scale: Float[Array, " size"]
    bias: Float[Array, " size"] | None
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    def gain(self, scale: Float[Array, "*part"]) -> Float[Array, "*part"]:
        """The factor for `self.scale`, or for the part of it that a kernel has loaded."""
        return scale.astype(jnp.float32) + self.offset if self.offset else scale

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y, size = settled(x).astype(jnp.float32), x.shape[-1]
        if self.bias is not None:
            y -= settled(total(y) / size)
        y *= lax.rsqrt(settled(total(jnp.square(y)) / size) + self.eps) * self.gain(self.scale)
        return settled((y if self.bias is None else y + self.bias).astype(x.dtype))
