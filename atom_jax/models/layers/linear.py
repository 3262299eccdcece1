"""A matmul that may be quantised or split over a mesh, with its neighbours in the same kernel."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jaxtyping import Array, Float

from atom_jax.kernels.linear.xla import finish
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix
from atom_jax.models.context import Context
from atom_jax.models.layers.norm import AnyNorm, fusible
from atom_jax.models.layers.param import Axis, param
from atom_jax.sharding import Axes

NO_ADAPTER = -1  # in place of a slot


class LowRank(NamedTuple):
    """The factors of a change `b @ a` to a kernel."""

    a: Float[Array, "rank inputs"]
    b: Float[Array, "*outputs rank"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """A kernel with LoRA's factors beside it. With `slots`, each token takes one slot's share."""

    kernel: Matrix
    factors: LowRank
    slots: int | None = dataclasses.field(metadata={"static": True})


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
        self.kernel.set_metadata(adaptable=True)
        self.bias = param(*outputs, rngs=rngs, init=initializers.zeros) if bias else None

    @property
    def matrix(self) -> Matrix:
        """The kernel's value: an array, or a `Quantized`."""
        if isinstance(value := self.kernel.get_value(), Adapted):
            raise TypeError(
                "A layer reads this Linear's matrix, which would pass over its adapter."
            )
        return value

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
        hooked = hook is not None and context.hooks.wants(hook)
        epilogue: dict[str, Any] = {
            "bias": None if self.bias is None else self.bias[...],
            "activation": activation,
            "gated": gated,
            "residual": None if hooked else residual,
            "out_dtype": out_dtype,
        }
        kernel, axes, fused_norm = self.kernel.get_value(), self.kernel.logical_axes, fusible(norm)
        if norm is not None and fused_norm is None:
            x = norm(x)
        if isinstance(kernel, Adapted):
            y = _with_adapter(x, kernel, axes, context, fused_norm, **epilogue)
        else:
            y = context.ops.linear(x, kernel, axes, norm=fused_norm, **epilogue)
        if hook is None or not hooked:
            return y
        y = context.hooks(hook, y)
        return y if residual is None else residual + y


def _with_adapter(
    x: Float[Array, "tokens inputs"],
    adapted: Adapted,
    axes: Axes,
    context: Context,
    norm: Norm | None,
    *,
    activation: str | None,
    gated: bool,
    residual: Array | None,
    bias: Array | None,
    out_dtype: jnp.dtype | None,
) -> Float[Array, "tokens *outputs"]:
    """`Linear.__call__` as three matmuls. Slots share them: a token zeroes the others' ranks."""
    (a, b), linear = adapted.factors, context.ops.linear
    low = linear(x, a, (None, axes[-1]), norm=norm)
    if adapted.slots is not None:
        slot_of_rank = jnp.arange(len(a)) // (len(a) // adapted.slots)
        low = jnp.where(slot_of_rank == context.adapter_slots[:, None], low, 0)
    # Each sum rides on a matmul, where no activation comes between.
    before, after = (None, residual) if activation else (residual, None)
    y = linear(x, adapted.kernel, axes, norm=norm, bias=bias, residual=before, out_dtype=out_dtype)
    y = linear(low, b, (*axes[:-1], None), residual=y, out_dtype=out_dtype)
    return finish(y, activation=activation, gated=gated, out_dtype=y.dtype, residual=after)
