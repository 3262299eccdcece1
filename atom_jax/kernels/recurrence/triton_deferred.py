"""The updates that decodes have deferred, as a kernel sees them. `triton_decode` says why."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.recurrence.delta_rule import DEFERRED_LINES, SLOTS
from atom_jax.kernels.recurrence.triton_head import FIRST_VALUE, Head, Memory
from atom_jax.kernels.triton_call import Ref, barrier, load

# A value head's lines: each slot's key, each slot's correction, and one with all their log decays.
_KEYS, _CORRECTIONS, _ELAPSED = 0, SLOTS, 2 * SLOTS
_FEWEST_TERMS = 16  # that a Triton matmul sums

BySlot = Float[Array, "slots _size"]


class Deferred:
    """One value head's slots. Those of tokens that are in the memory already hold zeros.

    A slot's log decay counts from when the memory was stored.
    """

    def __init__(self, head: Head, value_head: Array) -> None:
        self.head, self.value_head = head, value_head
        self.count = lax.rem(head.position, SLOTS)  # the slots before this step's first token
        before = head.group * head.dim + head.reach * (FIRST_VALUE + head.group)
        self._first_line = before + value_head * DEFERRED_LINES

    def _at(self, line: Array | int, columns: Array | None = None) -> Ref:
        return self.head.state_at(self._first_line + line, columns)

    def updates(self) -> tuple[BySlot, BySlot, BySlot]:
        """The keys, the corrections and the log decays, with zeros from slot `count` on."""
        return self._read(jnp.arange(SLOTS)[:, None], self.count, self.head.columns)

    def _read(self, slots: Array, count: Array, channels: Array) -> tuple[BySlot, BySlot, BySlot]:
        is_filled, slots = slots < count, jnp.minimum(slots, SLOTS - 1)
        return (
            load(self._at(_KEYS + slots), is_filled),
            load(self._at(_CORRECTIONS + slots, channels), is_filled),
            load(self._at(_ELAPSED, slots), is_filled),
        )

    def elapsed(self, slot: Array) -> Array:
        """The log decay up to this slot's token, or zero for slot -1."""
        return load(self._at(_ELAPSED, jnp.maximum(slot, 0)), slot >= 0)

    def add(self, key: Array, correction: Array, elapsed: Array) -> None:
        """Put a token's update into slot `count`."""
        self._at(jnp.full((1, 1), _KEYS + self.count))[...] = key
        self._at(jnp.full((1, 1), _CORRECTIONS + self.count))[...] = correction
        self._at(_ELAPSED, self.count)[...] = elapsed

    def memory(self, rows: Int[Array, " rows"], count: Array) -> Memory:
        """These rows of the memory, after the updates in the first `count` slots."""
        head, slots = self.head, jnp.arange(_FEWEST_TERMS)[:, None]
        keys, corrections, since = self._read(slots, count, rows[None])
        elapsed = self.elapsed(count - 1)
        stored = head.memory(self.value_head * head.dim + rows[:, None])
        # In TF32, which holds the keys exactly, and a correction better than a prompt's matmuls.
        return jnp.exp(elapsed) * stored + jnp.dot((jnp.exp(elapsed - since) * corrections).T, keys)

    def clear(self) -> None:
        """Empty all slots, once the memory has taken their updates."""
        barrier()  # other warps may still be reading them
        line = jnp.arange(2 * SLOTS)[:, None]
        self._at(line)[...] = jnp.zeros((len(line), self.head.dim), jnp.float32)
        self._at(jnp.full((1, 1), _ELAPSED))[...] = jnp.zeros((1, self.head.dim), jnp.float32)
