"""The gated delta rule, with the short convolution before it: Gated DeltaNet's recurrence.

A head's memory is a matrix `S` from keys to values. Each token decays it, corrects it towards the
token's own value, and reads it:

    S = decay * S
    S = S + outer(k, beta * (v - k @ S))
    output = q @ S

For a block of tokens, the corrections are the solution of one triangular system (Yang, Kautz and
Hatamizadeh, "Gated Delta Networks", 2024).
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.recurrence.convolution import CausalConv, Recent

_NORM_EPS = 1e-6
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)  # and not TF32


class DeltaState(NamedTuple):
    """One key head's state."""

    memory: Float[Array, "value_heads key_dim value_dim"]
    recent: Recent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedDeltaRule:
    """A `Rule` whose heads are the key heads, each with the value heads that share its keys.

    A token's inputs are its query, its key and its values, which are the convolution's channels;
    then a logit of `beta` for each value head, and one of the time step.
    """

    conv: Float[Array, "*heads channels taps"]
    log_rate: Float[Array, "*heads value_heads"]  # of the decay, in a unit of time
    step_bias: Float[Array, "*heads value_heads"]
    key_dim: int = dataclasses.field(metadata={"static": True})

    @property
    def value_dim(self) -> int:
        return (self.conv.shape[-2] - 2 * self.key_dim) // self.log_rate.shape[-1]

    def initial(self) -> DeltaState:
        memory = jnp.zeros((len(self.log_rate), self.key_dim, self.value_dim), jnp.float32)
        return DeltaState(memory, CausalConv(self.conv).initial())

    def __call__(
        self, state: DeltaState, inputs: Float[Array, "block input_size"], count: Int[Array, ""]
    ) -> tuple[DeltaState, Float[Array, "block value_heads_times_dim"]]:
        channels, block = len(self.conv), len(inputs)
        recent, mixed = CausalConv(self.conv)(state.recent, inputs[:, :channels], count)
        q, k, v, beta, log_decay = self.split(mixed, inputs[:, channels:])
        is_real = jnp.arange(block)[:, None] < count
        beta, log_decay = is_real * beta, is_real * log_decay

        each_value_head = jax.vmap(_delta_rule, in_axes=(0, None, None, 1, 1, 1), out_axes=(0, 1))
        memory, outputs = each_value_head(state.memory, q, k, v, beta, log_decay)
        return DeltaState(memory, recent), outputs.reshape(block, -1)

    def split(
        self, mixed: Float[Array, "block channels"], logits: Float[Array, "block gates"]
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Queries, keys, values, `beta` and log decays, from the convolved inputs and the rest."""
        q, k, v = jnp.split(jax.nn.silu(mixed), [self.key_dim, 2 * self.key_dim], axis=1)
        q, k = _unit(q) * self.key_dim**-0.5, _unit(k)
        beta, step = jnp.split(logits.astype(jnp.float32), 2, axis=1)
        log_decay = -jnp.exp(self.log_rate) * jax.nn.softplus(step + self.step_bias)
        return q, k, v.reshape(len(v), -1, self.value_dim), jax.nn.sigmoid(beta), log_decay


def _unit(x: Float[Array, "block dim"]) -> Float[Array, "block dim"]:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _NORM_EPS)


def _delta_rule(
    memory: Float[Array, "key_dim value_dim"],
    q: Float[Array, "block key_dim"],
    k: Float[Array, "block key_dim"],
    v: Float[Array, "block value_dim"],
    beta: Float[Array, " block"],
    log_decay: Float[Array, " block"],
) -> tuple[Float[Array, "key_dim value_dim"], Float[Array, "block value_dim"]]:
    """One value head's memory after a block of tokens, and their outputs."""
    elapsed, is_causal = jnp.cumsum(log_decay), jnp.tri(len(q), dtype=bool)
    from_start = jnp.exp(elapsed)[:, None]
    between = jnp.exp(jnp.where(is_causal, elapsed[:, None] - elapsed, -jnp.inf))

    corrections = beta[:, None] * (v - from_start * _matmul(k, memory))
    if len(q) > 1:  # each also undoes what the earlier ones have added along its key
        overlap = beta[:, None] * _matmul(k, k.T) * between
        corrections = lax.linalg.triangular_solve(
            overlap, corrections, left_side=True, lower=True, unit_diagonal=True
        )
    outputs = from_start * _matmul(q, memory) + _matmul(_matmul(q, k.T) * between, corrections)
    return from_start[-1] * memory + _matmul(k.T * between[-1], corrections), outputs
