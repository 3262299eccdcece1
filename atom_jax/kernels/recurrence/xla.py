"""Any recurrence in plain JAX, over a step's ragged batch.

A step takes two passes, as attention's reference does: the sequences of few tokens, several at a
time, and then each longer one, a block of tokens at a time.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.kernels.recurrence import layout
from atom_jax.kernels.recurrence.layout import InputParts, Inputs, Outputs, Rule, StateRows, Stored

ROWS_AT_ONCE = 16
BLOCK = 64

RuleT = TypeVar("RuleT", bound=Rule)
States = Float[Array, "rows heads state_size"]
Block = Float[Array, "rows block heads size"]


def for_each_head(rule: RuleT, heads: int) -> RuleT:
    """The rule with a copy, for each head, of the arrays that all share."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (heads, *x.shape[1:])), rule)


def initial_states(rule: Rule, heads: int) -> Float[Array, "heads state_size"]:
    initial = jax.vmap(lambda one: ravel_pytree(one.initial())[0], axis_size=heads)
    return initial(for_each_head(rule, heads))


def advance(
    rule: Rule, states: States, inputs: Block, counts: Int[Array, " rows"]
) -> tuple[States, Block]:
    """Apply the rule to each row and head, for the row's first `counts` tokens."""

    def one_head(rule: Rule, flat: Array, inputs: Array, count: Array) -> tuple[Array, Array]:
        _, unravel = ravel_pytree(rule.initial())
        # What follows them is another sequence's, and may be NaN.
        inputs = jnp.where(jnp.arange(len(inputs))[:, None] < count, inputs, 0)
        state, outputs = rule(unravel(flat), inputs.astype(jnp.float32), count)
        return ravel_pytree(state)[0], outputs

    one_row = jax.vmap(one_head, in_axes=(0, 0, 1, None), out_axes=(0, 1))
    rule = for_each_head(rule, states.shape[1])
    return jax.vmap(one_row, in_axes=(None, 0, 0, 0))(rule, states, inputs, counts)


def state_size(rule: Rule, heads: int) -> int:
    """The numbers in one head's state."""
    return jax.eval_shape(lambda rule: initial_states(rule, heads), rule).shape[1]


class _Step(NamedTuple):
    """What both passes read."""

    rule: Rule
    inputs: Inputs
    rows: StateRows

    def resume(self, stored: Stored, starts: Int[Array, " rows"]) -> States:
        """The states just before these positions."""
        _, heads, input_size = self.inputs.shape
        initial = initial_states(self.rule, heads)
        states, rest = jnp.split(stored, [initial.shape[1]], axis=-1)
        if most := self.rows.max_pending:
            pending, since = layout.unpack_pending(rest, most, input_size)
            states, _ = advance(self.rule, states, pending, (starts - since).clip(0, most))
        # A new sequence's pages hold what others left.
        return jnp.where(starts[:, None, None] == 0, initial, states)

    def to_store(self, states: States, pending: Block | None, since: Array) -> Stored:
        """The states, with the inputs of the tokens from position `since` on."""
        if not self.rows.max_pending:
            return states
        if pending is None:
            pending = jnp.zeros((len(states), self.rows.max_pending, *self.inputs.shape[1:]))
        return jnp.concatenate([states, layout.pack_pending(pending, since)], axis=-1)


def recur(
    rule: Rule, inputs: Inputs | InputParts, pages: Pages, rows: StateRows
) -> tuple[Outputs, Pages]:
    """The reference for `op.recur`."""
    inputs = layout.joined(inputs)
    step, lens = _Step(rule, inputs, rows), rows.ragged.query_lens
    states, no_tokens = initial_states(rule, inputs.shape[1])[None], jnp.zeros(1, jnp.int32)
    _, one = jax.eval_shape(advance, rule, states, inputs[None, :1], no_tokens)
    done = jnp.zeros((len(inputs), *one.shape[2:]), inputs.dtype), pages

    few, at_once = rows.max_pending if rows.has_drafts else 1, min(ROWS_AT_ONCE, len(lens))
    done = _run(step, done, rows.active & (lens <= few), at_once, few, one_block=True)
    if rows.ragged.decode_only or rows.has_drafts:
        return done
    return _run(step, done, rows.active & (lens > few), 1, min(BLOCK, len(inputs)))


def _run(
    step: _Step,
    done: tuple[Outputs, Pages],
    chosen: Bool[Array, " seqs"],
    at_once: int,
    block: int,
    one_block: bool = False,
) -> tuple[Outputs, Pages]:
    """Finish the `chosen` sequences."""
    (tokens, heads, input_size), ragged = step.inputs.shape, step.rows.ragged
    size = layout.stored_size(state_size(step.rule, heads), input_size, step.rows.max_pending)
    ranks, query_starts = jnp.cumsum(chosen), ragged.query_starts

    def next_rows(index: Array, done: tuple[Outputs, Pages]) -> tuple[Outputs, Pages]:
        (outputs, pages), items = done, index * at_once + jnp.arange(at_once)
        seqs = jnp.minimum((ranks <= items[:, None]).sum(1), len(chosen) - 1)
        is_real = items < ranks[-1]
        counts, ends = jnp.where(is_real, ragged.query_lens[seqs], 0), ragged.context_lens[seqs]

        def places_of(number: Array | int) -> Int[Array, "rows block"]:
            offsets = number * block + jnp.arange(block)
            return jnp.where(offsets < counts[:, None], query_starts[seqs, None] + offsets, tokens)

        def next_block(number: Any, carried: tuple[States, Outputs]) -> tuple[States, Outputs]:
            (states, outputs), places = carried, places_of(number)
            inputs, left = step.inputs.at[places].get(mode="clip"), counts - number * block
            states, new = advance(step.rule, states, inputs, left.clip(0, block))
            return states, outputs.at[places].set(new.astype(outputs.dtype), mode="drop")

        ids = step.rows.page_ids(seqs, layout.pages_for(pages, heads, size))
        before = step.resume(layout.read_states(pages, ids, heads, size), ends - counts)
        if one_block:
            after, outputs = next_block(0, (before, outputs))
        else:
            blocks = -(-counts.max() // block)
            after, outputs = lax.fori_loop(0, blocks, next_block, (before, outputs))
        if step.rows.has_drafts:
            pending = step.inputs.at[places_of(0)].get(mode="clip")
            stored = step.to_store(before, pending, since=ends - counts)
        else:
            stored = step.to_store(after, None, since=ends)
        return outputs, layout.write_states(pages, ids, stored, is_real)

    return lax.fori_loop(0, -(-ranks[-1] // at_once), next_rows, done)
