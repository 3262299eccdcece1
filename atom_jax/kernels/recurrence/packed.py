"""A recurrence over whole packed sequences, for the differentiable pass.

Each sequence is cut into blocks, and one scan takes all of them in turn. A follower starts from the
state that its leader had at the end of their prefix, which is a multiple of the block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.packing import Packing
from atom_jax.kernels.recurrence import xla
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule, Solved
from atom_jax.kernels.recurrence.layout import Inputs, Outputs, Rule
from atom_jax.kernels.recurrence.xla import BLOCK

ByBlock = Float[Array, "blocks block heads size"]


class _Blocks(NamedTuple):
    """Each block of each sequence's own tokens. The spare ones come last, and have none."""

    firsts: Int[Array, " blocks"]  # the index of its first token
    counts: Int[Array, " blocks"]
    is_first: Bool[Array, " blocks"]  # of a leader
    resumes: Bool[Array, " blocks"]  # is the first of a follower
    ends_prefix: Bool[Array, " blocks"]

    @classmethod
    def of(cls, packing: Packing, size: int) -> "_Blocks":
        needed, tokens = -(-packing.counts // size), packing.tokens
        most = min(
            len(tokens.indices) // size + len(needed), len(needed) * -(-packing.longest // size)
        )
        ends, block = jnp.cumsum(needed), jnp.arange(most)
        seq = jnp.minimum(jnp.searchsorted(ends, block, side="right"), len(ends) - 1)
        offset = (block - (ends - needed)[seq]) * size
        first, counts = packing.starts[seq] + offset, (packing.counts[seq] - offset).clip(0, size)
        follows = packing.skipped[seq] > 0
        ends_prefix = ~follows & (offset + size == tokens.prefix_lens.at[first].get(mode="clip"))
        return cls(first, counts, (offset == 0) & ~follows, (offset == 0) & follows, ends_prefix)

    def scan(
        self, step: Callable[[Array, Any], tuple[Array, Any]], initial: Array, each: Any
    ) -> Any:
        """`lax.scan` of `step` over the blocks, in which each sequence starts as it should."""

        def next_block(carried: tuple[Array, Array], given: tuple[_Blocks, Any]) -> Any:
            (state, after_prefix), (block, inputs) = carried, given
            state = jnp.where(
                block.is_first, initial, jnp.where(block.resumes, after_prefix, state)
            )
            state, outputs = step(state, inputs)
            return (state, jnp.where(block.ends_prefix, state, after_prefix)), outputs

        return lax.scan(next_block, (initial, initial), (self, each))[1]


def recur_packed(rule: Rule, inputs: Inputs, packing: Packing) -> Outputs:
    """Each token's outputs, with zeros for padding. A gradient keeps a state for each block."""
    size = min(BLOCK, packing.longest)
    blocks, offsets = _Blocks.of(packing, size), jnp.arange(size)
    # Spare rows go past the end, each to a place of its own, so that no sum need be atomic.
    spare = len(inputs) + jnp.arange(len(blocks.firsts) * size).reshape(-1, size)
    places = jnp.where(offsets < blocks.counts[:, None], blocks.firsts[:, None] + offsets, spare)

    @jax.checkpoint
    def run(rule: Rule, inputs: Inputs) -> ByBlock:
        by_block = inputs.at[places].get(mode="fill", fill_value=0, unique_indices=True)
        if type(rule) is GatedDeltaRule:
            recent = _recent(
                inputs[..., : rule.conv.shape[1]], rule.conv.shape[2] - 1, blocks, packing
            )
            return _delta_rule(rule, by_block, recent, blocks).astype(inputs.dtype)

        def step(states: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
            states, outputs = xla.advance(rule, states[None], block[0][None], block[1][None])
            return states[0], outputs[0].astype(inputs.dtype)

        initial = xla.initial_states(rule, inputs.shape[1])
        return blocks.scan(jax.checkpoint(step), initial, (by_block, blocks.counts))

    outputs = run(rule, inputs)
    zeros = jnp.zeros((len(inputs), *outputs.shape[2:]), inputs.dtype)
    return zeros.at[places].set(outputs, mode="drop", unique_indices=True)


def _recent(inputs: Inputs, reach: int, blocks: _Blocks, packing: Packing) -> ByBlock:
    """The inputs of the few tokens before each block."""
    first = packing.tokens.at(jnp.minimum(blocks.firsts, len(inputs) - 1)[:, None])
    positions = first.positions + jnp.arange(-reach, 0)
    exists = (positions >= 0) & (blocks.counts[:, None] > 0)
    return jnp.where(exists[..., None, None], inputs[first.index_of(positions.clip(0))], 0)


def _delta_rule(rule: GatedDeltaRule, inputs: ByBlock, recent: ByBlock, blocks: _Blocks) -> ByBlock:
    """What does not need the memory is done for all blocks at once, before or after the scan."""
    rule = xla.for_each_head(rule, inputs.shape[2])
    is_exact = inputs.dtype == jnp.float32  # or else TF32 is more than enough

    def solve(rule: GatedDeltaRule, recent: Array, inputs: Array, count: Array) -> Solved:
        recent, inputs = recent.astype(jnp.float32), inputs.astype(jnp.float32)
        return rule.solve(recent, inputs, count, is_exact)[1]

    def step(memory: Array, solved: Solved) -> tuple[Array, tuple[Array, Array]]:
        after, corrections = solved.advance(memory)
        return after, (memory, corrections)

    each_block = jax.vmap(jax.vmap(solve, (0, 1, 1, None)), (None, 0, 0, 0))
    solved = each_block(rule, recent, inputs, blocks.counts)
    initial = jax.vmap(GatedDeltaRule.initial)(rule).memory.mT
    memories, corrections = blocks.scan(step, initial, solved)
    outputs = jax.vmap(jax.vmap(GatedDeltaRule.outputs, out_axes=1), (None, 0, 0, 0))
    return outputs(rule, solved, memories, corrections)
