"""Gated DeltaNet: linear attention, with a state of fixed size in place of keys and values."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from atom_jax.cache import Cache, RecurrentState
from atom_jax.kernels.recurrence import GatedDeltaRule
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.layers.attention import project_out
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.norm import AnyNorm, RMSNorm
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
        memory = sizes.group * sizes.key_dim * sizes.value_dim
        return RecurrentState(
            num_heads=sizes.key_heads,
            state_size=memory + (sizes.conv_taps - 1) * sizes.channels,
            input_size=sizes.channels + 2 * sizes.group,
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
            qkv, gate = jnp.split(self.qkvz(x, context, norm=norm), [self.sizes.channels], axis=-1)
            inputs = jnp.concatenate([qkv, self.rates(x, context, norm=norm)], axis=-1)
            weights = self.conv[...], self.log_rate[...], self.step_bias[...]
            read, cache = context.recur(GatedDeltaRule(*weights, self.sizes.key_dim), inputs, cache)

            by_value_head = *read.shape[:2], self.sizes.group, self.sizes.value_dim
            normed = self.norm(read.reshape(by_value_head)).reshape(gate.shape)
            activate = jax.nn.silu if self.sizes.gate == "silu" else jax.nn.sigmoid
            gated = (normed * activate(gate.astype(jnp.float32))).astype(x.dtype)
            return project_out(self.out, gated, context, residual), cache
