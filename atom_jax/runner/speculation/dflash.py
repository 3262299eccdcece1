"""DFlash as a proposer. `models/drafters/dflash.py` has the model, and explains its blocks.

Paged attention is causal, but a block's tokens see each other. So each of them is a sequence of
its own, on its row's pages, whose context reaches to the block's end.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.models.batches import PagedBatch
from atom_jax.models.drafters.dense import context_at
from atom_jax.models.drafters.dflash import blocks_after
from atom_jax.models.graph import Weights
from atom_jax.runner.speculation.features import FeatureProposer, slots_at
from atom_jax.runner.speculation.proposer import DraftRows, Drafts, ProposerState, TargetPass


def _block_batch(rows: DraftRows, causal: bool) -> tuple[PagedBatch, Int[Array, " tokens"]]:
    """The blocks' batch and positions. A row's block ends with the drafts that it has pages for."""
    offsets = jnp.arange(rows.num_drafts + 1)
    anchors, counts = rows.positions[:, None], rows.counts[:, None]
    active = ((counts > 0) & (offsets <= counts)).ravel()
    positions = jnp.where(active, (anchors + offsets).ravel(), 0)
    ends = positions + 1 if causal else (anchors + counts + 1).repeat(len(offsets))
    page_starts = rows.page_starts.repeat(len(offsets))
    ragged = RaggedBatch(
        query_lens=jnp.ones_like(positions),
        context_lens=jnp.where(active, ends, 1),
        page_starts=page_starts,
        page_ids=rows.page_ids,
        shared_lens=jnp.where(active, (anchors * (offsets > 0)).ravel(), 0),
        short_queries=True,
    )
    slots = slots_at(rows.page_ids, page_starts, positions, rows.target.page_size)
    return PagedBatch(ragged, jnp.where(active, slots, -1)), positions


class DFlashProposer(FeatureProposer):
    drafts_in_one_pass = True

    def observe(self, weights: Weights, state: ProposerState, seen: TargetPass) -> ProposerState:
        """Store each layer's keys and values of the step's features."""
        model, context = self.bind(weights), context_at(seen.positions, None, seen.target.ops)
        features, kv_cache = model.inputs.project(seen.features, context), []
        for layer, pages in zip(model.layers, state.kv_cache, strict=True):
            heads = layer.attention.heads(layer.attention.qkv(features, context), context)
            kv_cache.append(seen.batch.store(heads, pages, context.ops))
        return state._replace(kv_cache=kv_cache)

    def propose(
        self, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        model, size, ops = self.bind(weights), rows.num_drafts + 1, rows.target.ops
        batches = {causal: _block_batch(rows, causal) for causal in (False, True)}
        positions = batches[False][1]
        tokens = blocks_after(rows.last_tokens, size, self.config).ravel()
        x, kv_cache = model.embed(tokens, context_at(positions, None, ops)), []
        for index, (layer, pages) in enumerate(zip(model.layers, state.kv_cache, strict=True)):
            causal = index in self.config.causal_layers
            # A window is counted from the block's start. In a causal layer that can only be
            # approximated: a token then sees a few positions too many.
            if layer.attention.window:
                layer.attention.window += size
            x, pages = layer(x, pages, context_at(positions, batches[causal][0], ops))
            kv_cache.append(pages)
        logits = model.logits(x, context_at(positions, None, ops))
        drafts = model.likeliest(logits).reshape(-1, size)[:, 1:]
        return drafts, state._replace(kv_cache=kv_cache)
