"""The updates that decodes have deferred, as a kernel sees them. `triton_decode` says why."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.recurrence.delta_rule import DEFERRED_LINES, SLOTS
from atom_jax.kernels.recurrence.triton_head import FIRST_VALUE, Head, Memory
from atom_jax.kernels.triton_call import Ref, barrier, load, multiply_add

# A value head's lines: each slot's key, each slot's correction, and one with all their log decays.
_KEYS, _CORRECTIONS, _ELAPSED = 0, SLOTS, 2 * SLOTS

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
        slots = jnp.arange(SLOTS)[:, None]
        places = self._at(_KEYS + slots), self._at(_CORRECTIONS + slots), self._at(_ELAPSED, slots)
        keys, corrections, elapsed = (load(place, slots < self.count) for place in places)
        return keys, corrections, elapsed

    def elapsed(self, slot: Array) -> Array:
        """The log decay up to this slot's token, or zero for slot -1."""
        return load(self._at(_ELAPSED, jnp.maximum(slot, 0)), slot >= 0)

    def add(self, key: Array, correction: Array, elapsed: Array) -> None:
        """Put a token's update into slot `count`."""
        self._at(jnp.full((1, 1), _KEYS + self.count))[...] = key
        self._at(jnp.full((1, 1), _CORRECTIONS + self.count))[...] = correction
        self._at(_ELAPSED, self.count)[...] = elapsed

    def memory(self, rows: Int[Array, "rows 1"], count: Array) -> Memory:
        """These rows of the memory, after the updates in the first `count` slots."""
        head, elapsed = self.head, self.elapsed(count - 1)

        def apply(slot: Array, memory: Memory) -> Memory:
            key = self._at(_KEYS + slot)[...] * jnp.exp(elapsed - self.elapsed(slot))
            return multiply_add(self._at(_CORRECTIONS + slot, rows)[...], key, memory)

        stored = head.memory(self.value_head * head.dim + rows)
        return lax.fori_loop(0, count, apply, jnp.exp(elapsed) * stored)

    def clear(self) -> None:
        """Empty all slots, once the memory has taken their updates."""
        barrier()  # other warps may still be reading them
        line = jnp.arange(2 * SLOTS)[:, None]
        self._at(line)[...] = jnp.zeros((len(line), self.head.dim), jnp.float32)
        self._at(jnp.full((1, 1), _ELAPSED))[...] = jnp.zeros((1, self.head.dim), jnp.float32)
