"""A matmul that may be quantised or split over a mesh, with its neighbours in the same kernel."""

import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float

from atom_jax.kernels.quantized import Matrix
from atom_jax.models.context import Context
from atom_jax.models.layers.norm import AnyNorm, fusible
from atom_jax.models.layers.param import Axis, param


class Linear(nnx.Module):
    """A linear layer whose kernel is `[*outputs, inputs]`, as in Hugging Face checkpoints.

    Example:
        up = Linear(("embed", 64), ("mlp", 256), rngs=rngs)
        inner = up(x, context, norm=norm, activation="relu")
    """

    def __init__(
        self,
        inputs: Axis,
        *outputs: Axis,
        rngs: nnx.Rngs,
        bias: bool = False,
        quantizable: bool = True,
    ) -> None:
        self.kernel = param(*outputs, inputs, rngs=rngs, quantizable=quantizable)
        self.bias = param(*outputs, rngs=rngs, init=initializers.zeros) if bias else None

    @property
    def matrix(self) -> Matrix:
        """The kernel's value: an array, or a `Quantized`."""
        return self.kernel.get_value()

    def __call__(
        self,
        x: Float[Array, "tokens inputs"],
        context: Context,
        *,
        norm: AnyNorm | None = None,
        activation: str | None = None,
        gated: bool = False,
        hook: str | None = None,
        residual: Float[Array, "tokens *outputs"] | None = None,
        out_dtype: jnp.dtype | None = None,
    ) -> Float[Array, "tokens *outputs"]:
        """`residual + activation(norm(x) @ kernel.T + bias)`.

        If `gated`, the first output axis has two entries, and the activated first multiplies the
        second. `hook` names the hook point of the value before the residual is added.
        """
        fused_norm = fusible(norm)
        if norm is not None and fused_norm is None:
            x = norm(x)
        hooked = hook is not None and context.hooks.wants(hook)
        y = context.ops.linear(
            x,
            self.matrix,
            self.kernel.logical_axes,
            norm=fused_norm,
            bias=None if self.bias is None else self.bias[...],
            activation=activation,
            gated=gated,
            residual=None if hooked else residual,
            out_dtype=out_dtype,
        )
        if hook is None or not hooked:
            return y
        y = context.hooks(hook, y)
        return y if residual is None else residual + y
