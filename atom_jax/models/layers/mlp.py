"""The feed-forward half of a layer: an MLP, or a mixture of experts."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, Float

from atom_jax.kernels.linear import ACTIVATIONS
from atom_jax.kernels.routing import Chosen, Routes, Scores, shares_of
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm, normed
from atom_jax.models.layers.param import Axis, Hidden
from atom_jax.models.ops import Experts, Ops

ByExpert = Float[Array, " experts"] | None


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
    """`down(activation(up(x)))`. When gated, `up` holds the gate and then the up projection.

    A `shared_width` makes it a mixture's shared expert, which has no hook points.
    """

    hook_points: tuple[str, ...] = ("mlp_post", "mlp")

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, shared_width: int = 0) -> None:
        embed = "embed", config.hidden_size
        inner = "mlp", shared_width or config.intermediate_size
        if shared_width:
            self.hook_points = ()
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
            if not self.hook_points:
                return self.down(inner, context, residual=residual)
            inner = context.hooks("mlp_post", inner)
            return self.down(inner, context, hook="mlp", residual=residual)


class MoE(nnx.Module):
    """MLPs side by side, of which a router picks some for each token.

    An architecture varies it by overriding `mix`, `experts` or `route`.
    """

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
        width = self.routing.shared_width
        self.shared = MLP(config, rngs=rngs, shared_width=width) if width else None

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
            mixed = context.hooks("mlp", self.mix(x, context, norm or (lambda x: x)))
            return mixed if residual is None else residual + mixed

    def mix(self, x: Hidden, context: Context, norm: AnyNorm) -> Hidden:
        """The chosen experts' outputs, and the shared expert's."""
        x = normed(x, norm, context)
        routed = self.routed(x, x, context)
        return routed if self.shared is None else routed + self.shared(x, context)

    def routed(self, x: Hidden, router_input: Hidden, context: Context) -> Hidden:
        """The sum of the experts that the router chooses, each by its share."""
        scores = self.router(router_input, context, hook="router", out_dtype=jnp.dtype("float32"))
        route = Partial(functools.partial(self.route, context.ops), by_expert=self.by_expert())
        chosen = None
        if context.hooks.wants("experts"):
            _, chosen = context.ops.split.on_shards(route)(scores, None)
            chosen = context.hooks("experts", chosen).clip(0, self.routing.total - 1)
        return context.ops.mixture(x, (scores, chosen), route, self.experts())

    def by_expert(self) -> ByExpert:
        """A weight that `route` needs. That runs under `shard_map`, so it must be handed it."""
        return None

    def experts(self) -> Experts:
        """The experts as the mixture's op takes them."""
        return Experts(self.up.matrix, self.down.matrix, self.activation, self.gated)

    def route(self, ops: Ops, scores: Scores, chosen: Chosen | None, by_expert: ByExpert) -> Routes:
        """Each token's shares and experts: the likeliest, unless a hook has `chosen` others."""
        if chosen is None:
            return ops.choose_experts(scores, self.routing.chosen, self.routing.renormalise)
        return shares_of(scores, chosen, self.routing.renormalise), chosen
