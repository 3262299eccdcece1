"""The gated delta rule, with the convolution before it and the gate after: Gated DeltaNet's core.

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
GATES = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)  # and not TF32


class DeltaState(NamedTuple):
    """One key head's state."""

    memory: Float[Array, "value_heads key_dim value_dim"]
    recent: Recent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedDeltaRule:
    """A `Rule` whose heads are the key heads, each with the value heads that share its keys.

    A token's inputs come in two parts. The first has its query, its key and its values, which are
    the convolution's channels, and then a gate for each output. The second has a logit of `beta`
    for each value head, and then one of the time step.
    """

    conv: Float[Array, "*heads channels taps"]
    log_rate: Float[Array, "*heads value_heads"]  # of the decay, in a unit of time
    step_bias: Float[Array, "*heads value_heads"]
    gain: (
        Float[Array, "*shared value_dim"] | None
    )  # of the outputs' RMS norm; with none, no gate either
    key_dim: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(default=_NORM_EPS, metadata={"static": True})
    gate: str = dataclasses.field(default="silu", metadata={"static": True})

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
        gates_end = channels + len(self.log_rate) * self.value_dim
        unmixed, gates, logits = jnp.split(inputs, [channels, gates_end], axis=1)
        recent, mixed = CausalConv(self.conv)(state.recent, unmixed, count)
        q, k, v = jnp.split(jax.nn.silu(mixed), [self.key_dim, 2 * self.key_dim], axis=1)
        q, k, v = unit(q) * self.key_dim**-0.5, unit(k), v.reshape(block, -1, self.value_dim)

        is_real, (beta, step) = jnp.arange(block)[:, None] < count, jnp.split(logits, 2, axis=1)
        beta = is_real * jax.nn.sigmoid(beta)
        log_decay = is_real * -jnp.exp(self.log_rate) * jax.nn.softplus(step + self.step_bias)

        each_value_head = jax.vmap(_delta_rule, in_axes=(0, None, None, 1, 1, 1), out_axes=(0, 1))
        memory, read = each_value_head(state.memory, q, k, v, beta, log_decay)
        if self.gain is not None:
            read = self.gated(read, gates.reshape(read.shape), self.gain)
        return DeltaState(memory, recent), read.reshape(block, -1)

    def gated(self, read: Float[Array, "... value_dim"], gates: Array, gain: Array) -> Array:
        """The outputs, from what the queries have read. A kernel passes the gain that it loaded."""
        mean_square = (read * read).sum(-1, keepdims=True) / read.shape[-1]
        return read * lax.rsqrt(mean_square + self.eps) * gain * GATES[self.gate](gates)


def unit(x: Float[Array, "block dim"]) -> Float[Array, "block dim"]:
    """Each row at length 1."""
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
