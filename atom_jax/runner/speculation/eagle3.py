"""EAGLE-3 and MTP as a proposer. `models/drafters/eagle3.py` explains their entries.

Entry i needs token i + 1. So a step's last entry waits for the next step, and the features of each
sequence's latest tokens are kept until then.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.models.batches import PagedBatch
from atom_jax.models.drafters.dense import context_at
from atom_jax.models.drafters.eagle3 import draft_pass
from atom_jax.models.graph import Weights
from atom_jax.runner.speculation.features import FeatureProposer, slots_at
from atom_jax.runner.speculation.proposer import DraftRows, Drafts, ProposerState, TargetPass


class Latest(NamedTuple):
    """Each slot's latest projected features, in a ring with room for a token and its drafts."""

    features: Float[Array, "slots ring embed"]
    following: Int[Array, "slots ring"]  # the position after each; 0 if there is none yet

    def before(self, slots: Array, positions: Array) -> tuple[Array, Array]:
        """The features that precede these positions, and whether each is really there."""
        at = slots, positions % self.following.shape[1]
        return self.features[at], (self.following[at] == positions) & (positions > 0)


class Eagle3Proposer(FeatureProposer):
    def state_shapes(self, slots: int, max_length: int, max_drafts: int, dtype: jnp.dtype) -> Any:
        ring = slots, max_drafts + 1
        features = jax.ShapeDtypeStruct((*ring, self.config.hidden_size), dtype)
        return Latest._make([features, jax.ShapeDtypeStruct(ring, jnp.int32)])

    def observe(self, weights: Weights, state: ProposerState, seen: TargetPass) -> ProposerState:
        """Store the entry that each of the step's tokens completes."""
        model, latest, ragged = self.bind(weights), state.by_slot, seen.batch.ragged
        rows, entries = seen.token_rows, jnp.maximum(seen.positions - 1, 0)
        context = context_at(entries, None, seen.target.ops)
        features = model.inputs.project(seen.features, context)

        # After a prefix hit a row's first token has no feature before it, and the entry stands.
        kept, is_kept = latest.before(seen.slots[rows], seen.positions)
        is_first = jnp.arange(len(rows)) == ragged.query_starts[rows]
        hidden = jnp.where(is_first[:, None], kept, jnp.roll(features, 1, axis=0))
        slots = slots_at(ragged.page_ids, ragged.page_starts[rows], entries, seen.target.page_size)
        slots = jnp.where(seen.is_real & (is_kept | ~is_first), slots, -1)

        (layer,), (pages,) = model.layers, state.kv_cache
        heads = layer.heads(model.embed(seen.tokens, context), hidden, context)
        pages = PagedBatch(ragged, slots).store(heads, pages, context.ops)

        (num_slots, ring), following = latest.following.shape, seen.positions + 1
        is_recent = seen.is_real & (following + ring > ragged.context_lens[rows])
        at = jnp.where(is_recent, seen.slots[rows], num_slots), following % ring
        latest = Latest(
            latest.features.at[at].set(features, mode="drop"),
            latest.following.at[at].set(following, mode="drop"),
        )
        return ProposerState([pages], latest)

    def propose(
        self, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        def next_pass(carried: tuple[Any, ...], index: Array) -> tuple[Any, Array]:
            model, (tokens, hidden, pages) = self.bind(weights), carried
            batch, entries = rows.batch_at(index - 1)
            context = context_at(entries, batch, rows.target.ops)
            logits, hidden, pages = draft_pass(model, tokens, hidden, pages, context)
            tokens = model.likeliest(logits)
            return (tokens, hidden, pages), tokens

        hidden, _ = state.by_slot.before(rows.slots, rows.positions)
        first = rows.last_tokens, hidden, *state.kv_cache
        (*_, pages), drafts = lax.scan(next_pass, first, jnp.arange(rows.num_drafts))
        return drafts.T, state._replace(kv_cache=[pages])
