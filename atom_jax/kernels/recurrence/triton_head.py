"""What the delta rule's Triton kernels share: their view of one key head of one sequence."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from atom_jax.kernels import triton_call
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule, unit
from atom_jax.kernels.triton_call import Ref, load

# A token's projections are *parts* of one size: its query, its key, its values, and their gates.
QUERY, KEY, FIRST_VALUE = range(3)

Offsets = Int[Array, "block 1"]  # of tokens, from a sequence's first in this step
Block = Float[Array, "block dim"]
Memory = Float[Array, "dim dim"]


class Runs(NamedTuple):
    """Each sequence's tokens in a step, and its state."""

    starts: Int[Array, " seqs"]
    counts: Int[Array, " seqs"]  # -1 for a sequence that is to be left alone
    is_new: Int[Array, " seqs"]  # its state begins as zeros, whatever its pages hold
    page_starts: Int[Array, " seqs"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """All that a kernel is given, besides the states."""

    rule: GatedDeltaRule
    projections: Float[Array, "tokens heads parts_times_dim"]
    logits: Float[Array, "tokens heads twice_group"]
    runs: Runs
    page_ids: Int[Array, " entries"]
    first_page: Int[Array, " 1"]  # this layer's, among a sequence's
    lines_a_head: int = dataclasses.field(metadata={"static": True})

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The tokens, the key heads, the value heads of each, and the size of any head."""
        tokens, heads, twice_group = self.logits.shape
        return tokens, heads, twice_group // 2, self.rule.key_dim


class Head:
    """One key head of one sequence, inside a kernel. `lines` are those of `StateLines`."""

    def __init__(self, step: Step, lines: Ref, seq: Array, head: Array) -> None:
        self.step, self.lines, self.head = step, lines, head
        _, _, self.group, self.dim = step.sizes
        self.start, self.count, is_new, page_start = (column[seq] for column in step.runs)
        self.is_new, self.first_entry = is_new > 0, page_start + step.first_page[0]
        self.reach, self.columns = step.rule.conv.shape[-1] - 1, jnp.arange(self.dim)[None]

    def _state_at(self, line: Int[Array, "lines 1"]) -> Ref:
        line, lines_a_page = line + self.head * self.step.lines_a_head, self.lines.shape[1]
        page = self.step.page_ids[self.first_entry + lax.div(line, lines_a_page)]
        return self.lines.at[page, lax.rem(line, lines_a_page), self.columns]

    def _memory_at(self, value_head: Array | int) -> Ref:
        return self._state_at(value_head * self.dim + jnp.arange(self.dim)[:, None])

    def _recent_at(self, part: Array | int, slot: Array | int) -> Ref:
        """A part of one of the convolution's last inputs, which follow the memories."""
        line = self.group * self.dim + slot * (FIRST_VALUE + self.group) + part
        return self._state_at(jnp.full((1, 1), line))

    def memory(self, value_head: Array | int) -> Memory:
        return jnp.where(self.is_new, 0.0, self._memory_at(value_head)[...])

    def store_memory(self, value_head: Array | int, memory: Memory) -> None:
        self._memory_at(value_head)[...] = memory

    def has(self, offsets: Array) -> Array:
        """Whether the sequence has these tokens in this step."""
        return (offsets >= 0) & (offsets < self.count)

    def _projected(self, part: Array | int, offsets: Offsets) -> Block:
        at = self.start + offsets, self.head, part * self.dim + self.columns
        return load(self.step.projections.at[at], self.has(offsets)).astype(jnp.float32)

    def _windows(self, part: Array | int, offsets: Offsets, count: int) -> list[Block]:
        """The inputs of the `count` tokens that end at each offset, from earlier steps too."""
        slots = range(self.reach)
        recent = [jnp.where(self.is_new, 0.0, self._recent_at(part, slot)[...]) for slot in slots]
        windows = []
        for back in reversed(range(count)):
            window = self._projected(part, offsets - back)
            for slot in slots:
                window = jnp.where(offsets - back == slot - self.reach, recent[slot], window)
            windows.append(window)
        return windows

    def mixed(self, part: Array | int, offsets: Offsets) -> Block:
        """A part after the convolution and its SiLU."""
        channels, conv = part * self.dim + self.columns, self.step.rule.conv
        windows = enumerate(self._windows(part, offsets, self.reach + 1))
        terms = [x * conv[self.head, channels, tap].astype(jnp.float32) for tap, x in windows]
        return jax.nn.silu(sum(terms[1:], terms[0]))

    def queries_and_keys(self, offsets: Offsets) -> tuple[Block, Block]:
        return unit(self.mixed(QUERY, offsets)) * self.dim**-0.5, unit(self.mixed(KEY, offsets))

    def store_recent(self) -> None:
        """Keep the convolution's last inputs for the next step."""
        last, parts = jnp.full((1, 1), self.count - 1), range(FIRST_VALUE + self.group)
        windows = [self._windows(part, last, self.reach) for part in parts]
        if not triton_call.interpreted():
            plt.debug_barrier()  # other warps may still be reading the old ones
        for part in parts:
            for slot, window in enumerate(windows[part]):
                self._recent_at(part, slot)[...] = window

    def rates(self, value_head: Array | int, offsets: Int[Array, " block"]) -> tuple[Array, Array]:
        """Each token's `beta` and log decay. Past the end both are zero, which changes nothing."""
        rule, is_real = self.step.rule, self.has(offsets)
        beta, step = (
            load(self.step.logits.at[self.start + offsets, self.head, column], is_real)
            for column in (value_head, self.group + value_head)
        )
        step = step.astype(jnp.float32) + rule.step_bias[self.head, value_head]
        log_decay = -jnp.exp(rule.log_rate[self.head, value_head]) * jax.nn.softplus(step)
        beta = jax.nn.sigmoid(beta.astype(jnp.float32))
        return jnp.where(is_real, beta, 0.0), jnp.where(is_real, log_decay, 0.0)

    def store_outputs(
        self, out: Ref, value_head: Array | int, offsets: Offsets, read: Block
    ) -> None:
        """Norm and gate what was read from a memory, and store it."""
        if (gain := self.step.rule.gain) is not None:
            gates = self._projected(FIRST_VALUE + self.group + value_head, offsets)
            read = self.step.rule.gated(read, gates, gain[0, self.columns])
        place = out.at[self.start + offsets, self.head, value_head * self.dim + self.columns]
        plt.store(place, read.astype(out.dtype), mask=self.has(offsets))
