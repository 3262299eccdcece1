"""Gated DeltaNet: linear attention, with a state of fixed size in place of keys and values."""

import dataclasses
from typing import Literal, NamedTuple

import jax
from flax import nnx

from atom_jax.cache import Cache, RecurrentState
from atom_jax.kernels.recurrence import GatedDeltaRule
from atom_jax.kernels.recurrence.delta_rule import GATES, DeltaState
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.attention import project_out
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm, RMSNorm, fusible
from atom_jax.models.layers.param import Hidden, param


class DeltaNetConfig(NamedTuple):
    """A Gated DeltaNet's sizes."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    gate: Literal["silu", "sigmoid"] = "silu"  # of the output

    @property
    def group(self) -> int:
        """Value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_dim + self.group * self.value_dim


class GatedDeltaNet(nnx.Module):
    """Stands where `Attention` does. `kernels.recurrence.GatedDeltaRule` has its recurrence.

    Its weights are grouped by key head, so splitting that axis splits all of them.
    """

    hook_points = ("attention",)

    def __init__(self, config: ModelConfig, sizes: DeltaNetConfig, *, rngs: nnx.Rngs) -> None:
        self.sizes, group = sizes, sizes.group
        embed, heads = ("embed", config.hidden_size), ("heads", sizes.key_heads)
        # The query, the key, the values, and then the gate of the output.
        self.qkvz = Linear(
            embed, heads, (None, sizes.channels + group * sizes.value_dim), rngs=rngs
        )
        # The logits of each value head's `beta`, and then those of its time step.
        self.rates = Linear(embed, heads, (None, 2 * group), quantizable=False, rngs=rngs)
        self.conv = param(heads, (None, sizes.channels), (None, sizes.conv_taps), rngs=rngs)
        self.log_rate = param(heads, (None, group), float32=True, rngs=rngs)
        self.step_bias = param(heads, (None, group), float32=True, rngs=rngs)
        self.norm = RMSNorm(("head_dim", sizes.value_dim), config.norm_eps, rngs=rngs)
        self.out = Linear(("heads", sizes.value_heads * sizes.value_dim), embed, rngs=rngs)

    @property
    def cache_spec(self) -> RecurrentState:
        sizes = self.sizes
        return RecurrentState(
            num_heads=sizes.key_heads,
            state_size=DeltaState.size(
                sizes.group, sizes.key_dim, sizes.value_dim, sizes.conv_taps
            ),
            input_size=sizes.channels + sizes.group * (sizes.value_dim + 2),
        )

    def __call__(
        self,
        x: Hidden,
        cache: Cache,
        context: Context,
        *,
        norm: AnyNorm | None = None,
        residual: Hidden | None = None,
    ) -> tuple[Hidden, Cache]:
        """`residual + delta_net(norm(x))`, and the cache with the states after these tokens."""
        with jax.named_scope("delta_net"):
            inputs = self.qkvz(x, context, norm=norm), self.rates(x, context, norm=norm)
            rule = self.rule()
            outputs, cache = context.recur(rule, inputs, cache)
            if rule.gain is None:
                by_value_head = outputs.reshape(len(x), -1, self.sizes.value_dim)
                gates = GATES[rule.gate](inputs[0][..., self.sizes.channels :])
                outputs = self.norm(by_value_head).reshape(gates.shape) * gates
            return project_out(self.out, outputs, context, residual), cache

    def rule(self) -> GatedDeltaRule:
        """The recurrence. It also norms and gates its outputs, unless the norm is a user's own."""
        weights = self.conv[...], self.log_rate[...], self.step_bias[...]
        rule = GatedDeltaRule(*weights, None, self.sizes.key_dim, gate=self.sizes.gate)
        if (norm := fusible(self.norm)) is None or norm.bias is not None:
            return rule
        return dataclasses.replace(rule, gain=norm.gain(norm.scale)[None], eps=norm.eps)
