"""Proposers that need only a sequence's tokens: n-gram lookup, and a user's own function."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int

from atom_jax.models.graph import Weights
from atom_jax.runner.inputs import NOWHERE, in_large_writes
from atom_jax.runner.speculation.proposer import (
    NO_DRAFT,
    DraftRows,
    Drafts,
    Proposer,
    ProposerState,
    TargetPass,
)
from atom_jax.scheduler import Admission

History = Int[Array, "slots max_length"]  # each slot's tokens, by position
HistoryWrites = Int[np.ndarray, "3 writes"]  # slots, positions and tokens


class HistoryProposer(Proposer):
    """A proposer whose state is the `History` of tokens."""

    def state_shapes(self, slots: int, max_length: int, max_drafts: int, dtype: jnp.dtype) -> Any:
        return jax.ShapeDtypeStruct((slots, max_length), jnp.int32)

    def weights_to_observe(self, weights: Weights) -> Weights:
        return {}

    def observe(self, weights: Weights, state: ProposerState, seen: TargetPass) -> ProposerState:
        slots = jnp.where(seen.is_real, seen.slots[seen.token_rows], NOWHERE)
        history = state.by_slot.at[slots, seen.positions].set(seen.tokens, mode="drop")
        return state._replace(by_slot=history)


def cached_tokens(admitted: Sequence[Admission]) -> Iterator[HistoryWrites]:
    """The tokens that no step will show to `observe`, as the prefix cache has served them."""
    runs = [
        np.array([np.full(count, new.slot), np.arange(count), new.tokens[:count]])
        for new in admitted
        if (count := new.num_cached_tokens)
    ]
    writes = np.concatenate(runs, axis=1) if runs else np.zeros((3, 0))
    return in_large_writes(writes)


@functools.partial(jax.jit, donate_argnames="history")
def write_history(history: History, writes: Int[Array, "3 writes"]) -> History:
    slots, positions, tokens = writes
    return history.at[slots, positions].set(tokens, mode="drop")


class _TokensOnly(HistoryProposer):
    """A proposer that looks at one sequence's tokens at a time."""

    drafts_in_one_pass = True

    def guess(self, own: Any, tokens: Int[Array, " max_length"], length: Array) -> Array:
        """The drafts that follow `tokens[:length]`. `own` is the proposer's weights."""
        raise NotImplementedError

    def weights_of_a_pass(self, weights: Weights) -> Any:
        return weights["drafter"]

    def propose(
        self, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        def for_row(slot: Array, last_token: Array, position: Array) -> Array:
            history = state.by_slot[slot]
            places = jnp.arange(len(history))
            # What lies further on is rejected drafts, or another request's text.
            after = jnp.where(places == position, last_token, NO_DRAFT)
            tokens = jnp.where(places < position, history, after)
            return self.guess(weights["drafter"], tokens, position + 1)[: rows.num_drafts]

        return jax.vmap(for_row)(rows.slots, rows.last_tokens, rows.positions), state


@dataclasses.dataclass(frozen=True)
class NGram(_TokensOnly):
    """Prompt lookup: finds the sequence's last few tokens earlier in it, and drafts what followed.

    The longest match wins, and of those the latest.
    """

    shortest: int
    longest: int
    num_drafts: int

    def guess(self, own: Any, tokens: Int[Array, " max_length"], length: Array) -> Array:
        ends = jnp.arange(len(tokens))  # of the candidate matches
        matching, matched = ends < length - 1, jnp.zeros_like(ends)
        for back in range(min(self.longest, len(tokens))):
            earlier = jnp.pad(tokens[: len(tokens) - back], (back, 0), constant_values=NO_DRAFT)
            matching &= earlier == tokens[length - 1 - back]
            matched += matching
        best = jnp.where(matched >= self.shortest, matched * len(tokens) + ends, -1).max()
        start = best % len(tokens) + 1
        # A match close to the end is a loop, so its continuation repeats.
        following = tokens[start + jnp.arange(self.num_drafts) % jnp.maximum(length - start, 1)]
        return jnp.where(best >= 0, following, NO_DRAFT)


@dataclasses.dataclass(frozen=True)
class UserFunction(_TokensOnly):
    """A user's `proposer(tokens, length)`. Its weights are that function, as a `Partial`."""

    structure: jax.tree_util.PyTreeDef  # the function, and how its arrays are passed to it
    arrays: tuple[tuple[tuple[int, ...], jnp.dtype], ...]  # their shapes and types
    num_drafts: int

    @property
    def is_built_in(self) -> bool:
        return False

    @classmethod
    def of(cls, function: Partial, num_drafts: int) -> "UserFunction":
        """The proposer for a function, which is traced once to check what it returns."""
        leaves, structure = jax.tree.flatten(function)
        proposer = cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), num_drafts)
        tokens = jax.ShapeDtypeStruct((4096,), jnp.int32)
        jax.eval_shape(proposer.guess, function, tokens, jnp.int32(1))
        return proposer

    def guess(self, own: Partial, tokens: Int[Array, " max_length"], length: Array) -> Array:
        drafts = jnp.asarray(own(tokens, length))
        if drafts.shape != (self.num_drafts,) or not jnp.issubdtype(drafts.dtype, jnp.integer):
            raise TypeError(
                f"The proposer returned {drafts.dtype}{list(drafts.shape)}. It must return "
                f"{self.num_drafts} token ids (num_speculative_tokens), with -1 for no guess."
            )
        return drafts.astype(jnp.int32)
