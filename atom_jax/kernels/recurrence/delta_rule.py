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
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.recurrence.convolution import CausalConv, Recent
from atom_jax.kernels.recurrence.triangular import solve_unit_lower

_NORM_EPS = 1e-6
SLOTS = 8  # for updates that `triton_decode` defers
DEFERRED_LINES = 2 * SLOTS + 1
GATES = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}

Memory = Float[Array, "value_heads key_dim value_dim"]
ByValueHead = Float[Array, "value_heads block _size"]


def _matmul(a: Array, b: Array, is_exact: bool) -> Array:
    """Unless it is exact, a GPU rounds the operands to TF32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST if is_exact else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solved:
    """A block of tokens, as far as it can be taken without the memory."""

    probes: ByValueHead  # the corrections are `fresh - probes @ memory`
    fresh: ByValueHead
    decay: Float[Array, "value_heads 1 1"]  # over the whole block
    keys: ByValueHead  # decayed until its end
    queries: ByValueHead  # decayed from its start
    scores: ByValueHead  # of the queries with the block's keys
    gates: ByValueHead
    is_exact: bool = dataclasses.field(metadata={"static": True})

    def advance(self, memory: Memory) -> tuple[Memory, ByValueHead]:
        """The memory after the block, and its corrections."""
        corrections = self.fresh - _matmul(self.probes, memory, self.is_exact)
        return self.decay * memory + _matmul(self.keys.mT, corrections, self.is_exact), corrections


class DeltaState(NamedTuple):
    """One key head's state."""

    memory: Float[Array, "value_heads value_dim key_dim"]  # transposed, as the kernels want it
    recent: Recent
    deferred: Float[Array, "value_heads lines value_dim"]  # room for the GPU's decode kernel

    @staticmethod
    def size(value_heads: int, key_dim: int, value_dim: int, taps: int) -> int:
        """How many numbers it has."""
        channels = 2 * key_dim + value_heads * value_dim
        return value_heads * (key_dim + DEFERRED_LINES) * value_dim + (taps - 1) * channels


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
    # Of the outputs' RMS norm. With none, there is no gate either.
    gain: Float[Array, "*shared value_dim"] | None
    key_dim: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(default=_NORM_EPS, metadata={"static": True})
    gate: str = dataclasses.field(default="silu", metadata={"static": True})

    @property
    def value_dim(self) -> int:
        return (self.conv.shape[-2] - 2 * self.key_dim) // self.log_rate.shape[-1]

    def initial(self) -> DeltaState:
        memory = jnp.zeros((len(self.log_rate), self.value_dim, self.key_dim), jnp.float32)
        deferred = jnp.zeros((len(memory), DEFERRED_LINES, self.value_dim), jnp.float32)
        return DeltaState(memory, CausalConv(self.conv).initial(), deferred)

    def __call__(
        self, state: DeltaState, inputs: Float[Array, "block input_size"], count: Int[Array, ""]
    ) -> tuple[DeltaState, Float[Array, "block value_heads_times_dim"]]:
        recent, solved = self.solve(state.recent, inputs, count)
        memory, corrections = solved.advance(state.memory.mT)
        outputs = self.outputs(solved, state.memory.mT, corrections)
        return state._replace(memory=memory.mT, recent=recent), outputs

    def solve(
        self,
        recent: Recent,
        inputs: Float[Array, "block input_size"],
        count: Int[Array, ""],
        is_exact: bool = True,
    ) -> tuple[Recent, Solved]:
        """The convolution's next state, and all of a block's work that needs no memory."""
        channels, block, group = len(self.conv), len(inputs), len(self.log_rate)
        gates_end = channels + group * self.value_dim
        unmixed, gates, logits = jnp.split(inputs, [channels, gates_end], axis=1)
        recent, mixed = CausalConv(self.conv)(recent, unmixed, count)
        q, k, v = jnp.split(jax.nn.silu(mixed), [self.key_dim, 2 * self.key_dim], axis=1)
        q, k = unit(q) * self.key_dim**-0.5, unit(k)
        v, gates = (each.reshape(block, group, -1).swapaxes(0, 1) for each in (v, gates))

        is_real, (beta, step) = jnp.arange(block)[:, None] < count, jnp.split(logits, 2, axis=1)
        beta = (is_real * jax.nn.sigmoid(beta)).T[..., None]
        log_decay = is_real * -jnp.exp(self.log_rate) * jax.nn.softplus(step + self.step_bias)
        elapsed = jnp.cumsum(log_decay, axis=0).T[..., None]
        between = jnp.exp(jnp.where(jnp.tri(block, dtype=bool), elapsed - elapsed.mT, -jnp.inf))

        both = beta * jnp.concatenate([jnp.exp(elapsed) * k, v], axis=-1)
        if block > 1:  # each correction also undoes what the earlier ones have added along its key
            overlap = beta * _matmul(k, k.T, is_exact) * between
            both = solve_unit_lower(overlap, both)
        probes, fresh = jnp.split(both, [self.key_dim], axis=-1)
        return recent, Solved(
            probes=probes,
            fresh=fresh,
            decay=jnp.exp(elapsed[:, -1:]),
            keys=k * between[:, -1, :, None],
            queries=q * jnp.exp(elapsed),
            scores=_matmul(q, k.T, is_exact) * between,
            gates=gates,
            is_exact=is_exact,
        )

    def outputs(
        self, solved: Solved, memory: Memory, corrections: ByValueHead
    ) -> Float[Array, "block value_heads_times_dim"]:
        """A block's outputs, from the memory before it."""
        read = _matmul(solved.queries, memory, solved.is_exact)
        read += _matmul(solved.scores, corrections, solved.is_exact)
        if self.gain is not None:
            read = self.gated(read, solved.gates, self.gain)
        return read.swapaxes(0, 1).reshape(read.shape[1], -1)

    def gated(self, read: Float[Array, "... value_dim"], gates: Array, gain: Array) -> Array:
        """The outputs, from what the queries have read. A kernel passes the gain that it loaded."""
        mean_square = (read * read).sum(-1, keepdims=True) / read.shape[-1]
        return read * lax.rsqrt(mean_square + self.eps) * gain * GATES[self.gate](gates)


def unit(x: Float[Array, "block dim"]) -> Float[Array, "block dim"]:
    """Each row at length 1."""
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _NORM_EPS)
