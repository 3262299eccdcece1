"""The feed-forward half of a layer: an MLP, or a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.kernels.linear import ACTIVATIONS
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm
from atom_jax.models.layers.param import Axis, Hidden


def _activation(config: ModelConfig) -> str:
    if config.activation not in ACTIVATIONS:
        raise ValueError(
            f"The activation {config.activation!r} is not supported; "
            f"the known ones are {', '.join(ACTIVATIONS)}."
        )
    return config.activation


def _gate_and_up(config: ModelConfig) -> list[Axis]:
    """The axis on which a gated MLP stacks its gate and its up projection."""
    return [(None, 2)] if config.gated_mlp else []


class MLP(nnx.Module):
    """`down(activation(up(x)))`. When gated, `up` holds the gate and then the up projection."""

    hook_points = ("mlp",)

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        embed, inner = ("embed", config.hidden_size), ("mlp", config.intermediate_size)
        self.activation, self.gated = _activation(config), config.gated_mlp
        self.up = Linear(embed, *_gate_and_up(config), inner, bias=config.mlp_bias, rngs=rngs)
        self.down = Linear(inner, embed, bias=config.mlp_bias, rngs=rngs)

    def __call__(
        self,
        x: Hidden,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        """`residual + mlp(norm(x))`. Passed here, the norm and the sum join the matmuls."""
        with jax.named_scope("mlp"):
            inner = self.up(x, context, norm=norm, activation=self.activation, gated=self.gated)
            return self.down(inner, context, hook="mlp", residual=residual)


class MoE(nnx.Module):
    """MLPs side by side, of which a router picks some for each token."""

    hook_points = ("router", "experts", "mlp")

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        if config.experts is None:
            raise ValueError("A mixture of experts needs config.experts. Pass an ExpertsConfig.")
        self.routing = config.experts
        self.activation, self.gated = _activation(config), config.gated_mlp
        embed, inner = ("embed", config.hidden_size), ("mlp", self.routing.width)
        experts = "experts", self.routing.total
        # A router is small, and a wrong choice of its costs much.
        self.router = Linear(embed, (None, self.routing.total), quantizable=False, rngs=rngs)
        self.up = Linear(embed, experts, *_gate_and_up(config), inner, rngs=rngs)
        self.down = Linear(inner, experts, embed, rngs=rngs)

    def __call__(
        self,
        x: Hidden,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> Hidden:
        """`residual + mixture(norm(x))`."""
        with jax.named_scope("experts"):
            x = x if norm is None else norm(x)
            scores = self.router(x, context, hook="router", out_dtype=jnp.dtype("float32"))
            chosen = None
            if context.hooks.wants("experts"):
                _, chosen = self.route(scores, None)
                chosen = context.hooks("experts", chosen).clip(0, self.routing.total - 1)
            mixed = context.ops.mixture(
                x,
                (scores, chosen),
                self.route,
                self.up.matrix,
                self.down.matrix,
                activation=self.activation,
                gated=self.gated,
            )
            mixed = context.hooks("mlp", mixed)
            return mixed if residual is None else residual + mixed

    def route(
        self, scores: Float[Array, "tokens experts"], chosen: Int[Array, "tokens choices"] | None
    ) -> tuple[Float[Array, "tokens choices"], Int[Array, "tokens choices"]]:
        """Each token's shares and experts: the likeliest, unless a hook has `chosen` others."""
        probabilities = jax.nn.softmax(scores)
        if chosen is None:
            shares, chosen = jax.lax.top_k(probabilities, self.routing.chosen)
        else:
            shares = jnp.take_along_axis(probabilities, chosen, axis=1)
        if self.routing.renormalise:
            shares /= shares.sum(1, keepdims=True)
        return shares, chosen
