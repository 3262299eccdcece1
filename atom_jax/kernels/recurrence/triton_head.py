"""What the delta rule's Triton kernels share: their view of one key head of a sequence."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.triton_call import Ref, barrier, load

# A token's projections are *parts* of one size: its query, its key, its values, and their gates.
QUERY, KEY, FIRST_VALUE = range(3)

_FEW_SEQS = 8  # their programs do not fill the GPU

Offsets = Int[Array, "block 1"]  # of tokens, from a sequence's first in this step
Block = Float[Array, "block dim"]
Memory = Float[Array, "rows dim"]


class Tiles(NamedTuple):
    """Settings that change the speed, and the result only by rounding."""

    convolved_rows: int = 16  # tokens in a program of the convolution
    decode_warps: int = 4  # among many sequences. Small programs hide each other's waits
    rows_a_warp: int = 8  # of a memory, that a decode holds at once
    chunk: int = 64  # tokens; a power of two from 16
    solving_warps: int = 4
    scanning_warps: int = 8
    stages: int = 2  # of the scan, if shared memory allows

    def rows_and_warps(self, seqs: int, dim: int) -> tuple[int, int]:
        """The rows of a memory that a decode holds at once, and the warps of its program."""
        if seqs <= _FEW_SEQS:
            return dim, 8
        return min(self.decode_warps * self.rows_a_warp, dim), self.decode_warps


class Runs(NamedTuple):
    """Each sequence's tokens in a step, and its state."""

    starts: Int[Array, " seqs"]
    counts: Int[Array, " seqs"]  # -1 for a sequence that is to be left alone
    is_new: Int[Array, " seqs"]  # its state begins as zeros, whatever its pages hold
    page_starts: Int[Array, " seqs"]
    positions: Int[Array, " seqs"]  # of its first token; 0 where no update is ever deferred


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
    """One key head inside a kernel, of one sequence or of a column of them.

    `lines` are those of `StateLines`.
    """

    def __init__(self, step: Step, lines: Ref, seq: Array, head: Array) -> None:
        self.step, self.lines, self.head = step, lines, head
        _, _, self.group, self.dim = step.sizes
        run = Runs(*(column[seq] for column in step.runs))
        self.start, self.count, self.position = run.starts, run.counts, run.positions
        self.has_state = run.is_new == 0
        self.first_entry = run.page_starts + step.first_page[0]
        self.reach = step.rule.conv.shape[-1] - 1  # how many inputs the convolution keeps
        self.columns = jnp.arange(self.dim)[None]

    def state_at(
        self, line: Array, columns: Array | None = None, wanted: Array | None = None
    ) -> Ref:
        """Lines of the head's state, or these columns of them."""
        line, lines_a_page = line + self.head * self.step.lines_a_head, self.lines.shape[1]
        page = load(self.step.page_ids.at[self.first_entry + lax.div(line, lines_a_page)], wanted)
        return self.lines.at[
            page, lax.rem(line, lines_a_page), self.columns if columns is None else columns
        ]

    def _recent_at(self, part: Array, slot: Array, wanted: Array) -> Ref:
        """A part of the convolution's last inputs, which follow the memories."""
        line = self.group * self.dim + slot * (FIRST_VALUE + self.group) + part
        return self.state_at(line, wanted=wanted)

    def memory(self, channels: Int[Array, "rows 1"]) -> Memory:
        """The memories' rows for these channels of the key head's values."""
        return load(self.state_at(channels), self.has_state)

    def store_memory(self, channels: Int[Array, "rows 1"], memory: Memory) -> None:
        self.state_at(channels)[...] = memory

    def has(self, offsets: Array) -> Array:
        """Whether the sequence has these tokens in this step."""
        return (offsets >= 0) & (offsets < self.count)

    def part_at(self, by_head: Ref, part: Array | int, offsets: Offsets) -> Ref:
        """These tokens' part of an array of shape `[tokens, heads, parts * dim]`."""
        return by_head.at[self.start + offsets, self.head, part * self.dim + self.columns]

    def part(self, by_head: Ref, part: Array | int, offsets: Offsets) -> Block:
        """That part's numbers, with zeros for tokens that the sequence does not have."""
        return load(self.part_at(by_head, part, offsets), self.has(offsets))

    def earlier(self, part: Array, offsets: Offsets) -> Block:
        """The projections of earlier steps' tokens, whose offsets are negative. Else zeros."""
        wanted = (offsets < 0) & (offsets >= -self.reach) & self.has_state & (self.count >= 0)
        return load(self._recent_at(part, offsets + self.reach, wanted), wanted)

    def store_earlier(self, part: Array, inputs: list[Block], wanted: Array) -> None:
        """Keep one part of the convolution's last inputs, oldest first, for each sequence."""
        for slot, block in enumerate(inputs):
            plt.store(self._recent_at(part, jnp.int32(slot), wanted), block, mask=wanted)

    def store_recent(self) -> None:
        """Keep the convolution's last inputs for the next step."""
        parts = FIRST_VALUE + self.group
        line = jnp.arange(pl.next_power_of_2(self.reach * parts))[:, None]
        slot, part = lax.div(line, parts), lax.rem(line, parts)
        offsets, is_real = self.count - self.reach + slot, slot < self.reach
        recent = self.earlier(part, offsets) + self.part(self.step.projections, part, offsets)
        barrier()  # other warps may still be reading the old ones
        plt.store(self._recent_at(part, slot, is_real), recent, mask=is_real)

    def rates(self, value_head: Array, offsets: Array) -> tuple[Array, Array]:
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

    def gates(self, value_head: Array, offsets: Offsets) -> Block:
        return self.part(self.step.projections, FIRST_VALUE + self.group + value_head, offsets)

    def store_outputs(
        self, out: Ref, value_head: Array, offsets: Offsets, read: Block, gates: Block
    ) -> None:
        """Norm and gate what was read from a memory, and store it."""
        if (gain := self.step.rule.gain) is not None:
            read = self.step.rule.gated(read, gates.astype(jnp.float32), gain[0, self.columns])
        place = self.part_at(out, value_head, offsets)
        plt.store(place, read.astype(out.dtype), mask=self.has(offsets))
