"""The batches of an engine's step, in which a layer reaches other tokens through the pages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache, PagedKV, PagedLatent
from atom_jax.kernels import latent_attention, sparse_attention
from atom_jax.kernels.latent_attention import Expansion, LatentQueries, Results
from atom_jax.kernels.paged_attention import AttentionVariant, RaggedBatch, paged_attention
from atom_jax.kernels.paged_attention.fused_decode import can_fuse, fused_decode
from atom_jax.kernels.paged_attention.layout import Pages, Queries, holds_fp8, write_pages
from atom_jax.kernels.paged_attention.stripes import Stripes
from atom_jax.kernels.recurrence import InputParts, Inputs, Outputs, Rule, StateRows, recur
from atom_jax.kernels.rope_cache import Heads, rope_cache
from atom_jax.kernels.sparse_attention import ChosenBlocks, Indexer
from atom_jax.models.ops import Ops
from atom_jax.sharding import Split

KVScales = Float[Array, " 2"]  # of the keys and of the values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedBatch:
    """An engine's step: a ragged batch whose earlier tokens lie in KV pages."""

    ragged: RaggedBatch
    slot_mapping: Int[Array, " tokens"]  # where each token's key and value go; -1 for nowhere

    def attend(
        self,
        heads: Heads,
        pages: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
        chosen: ChosenBlocks | None = None,
    ) -> tuple[Queries, Pages]:
        """Write the step's keys and values, then attend to the pages: all, or the `chosen`."""
        pages = _required(pages)
        if kv_scales is None or not holds_fp8(pages):
            return self._attend_on_each_device(heads, pages, variant, ops, chosen)
        heads = _scaled_for_storage(heads, kv_scales)
        attended, pages = self._attend_on_each_device(heads, pages, variant, ops, chosen)
        return (attended * kv_scales[1]).astype(attended.dtype), pages

    def attend_shared(
        self,
        queries: Queries,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
    ) -> Queries:
        """Attend to pages that an earlier layer has written."""
        pages, split, variant = _required(cache), ops.split, _on_stripes(variant, ops.split)
        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        in_specs = by_head, split.spec(*PagedKV.logical_axes), whole, split.spec("cache_heads")
        attend = split.on_shards(_with_kernels(ops), in_specs, by_head)
        if kv_scales is None or not holds_fp8(pages):
            return attend(queries, pages, self.ragged, variant)
        scaled = (queries * kv_scales[0]).astype(queries.dtype)
        return (attend(scaled, pages, self.ragged, variant) * kv_scales[1]).astype(queries.dtype)

    def attend_latents(
        self,
        queries: LatentQueries,
        latents: Float[Array, "tokens size"],
        expansion: Expansion,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
    ) -> tuple[Results, Pages]:
        """Every device writes the step's latents, and attends to them with its own heads."""
        split, variant = ops.split, _on_stripes(variant, ops.split)

        def attend(
            batch: PagedBatch, queries: Array, latents: Array, expansion: Expansion, pages: Pages
        ) -> tuple[Results, Pages]:
            pages = write_pages(pages, latents[:, None, None], batch._own_slots(split))
            given = queries, pages, batch.ragged, variant, expansion
            return latent_attention.attend_in_pages(_with_kernels(ops), *given), pages

        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        of_pages = split.spec(*PagedLatent.logical_axes)
        in_specs = whole, by_head, whole, split.spec("cache_heads"), of_pages
        run = split.on_shards(attend, in_specs, (by_head, of_pages))
        return run(self, queries, latents, expansion, _required(cache))

    def choose_blocks(self, indexer: Indexer, cache: Cache, ops: Ops) -> tuple[ChosenBlocks, Pages]:
        """Every device holds all of an indexer's keys, and chooses for all the tokens."""
        check_indexer_can_run(ops.split)
        queries, keys = map(ops.split.constrain, (indexer.queries, indexer.keys))
        chosen, pages = sparse_attention.choose_in_pages(
            indexer._replace(queries=queries, keys=keys),
            _required(cache),
            self.ragged,
            self.slot_mapping,
        )
        return chosen, ops.split.constrain(pages)

    def recur(
        self, rule: Rule, inputs: Inputs | InputParts, cache: Cache, ops: Ops
    ) -> tuple[Outputs, Pages]:
        raise TypeError("Only a layer whose cache_spec is a RecurrentState can recur.")

    def store(self, heads: Heads, pages: Pages, ops: Ops) -> Pages:
        """Write the step's keys and values, and attend to nothing."""
        kernels, split = ops.kernels, ops.split

        def store(batch: PagedBatch, heads: Heads, pages: Pages) -> Pages:
            slots = batch._own_slots(split)
            _queries, pages = rope_cache(
                heads, pages, slots, backend=kernels.rope_cache, device=kernels.device
            )
            return pages

        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        of_pages = split.spec(*PagedKV.logical_axes)
        in_specs = whole, Heads(by_head, whole, whole), of_pages  # type: ignore[arg-type]
        return split.on_shards(store, in_specs, of_pages)(self, heads, pages)

    def _own_slots(self, split: Split) -> Int[Array, " tokens"]:
        """Under `shard_map`, the slot mapping for this device's part of the pages."""
        return Stripes(split.mesh_axes("context")).own_slots(self.slot_mapping)

    def _attend_on_each_device(
        self,
        heads: Heads,
        pages: Pages,
        variant: AttentionVariant,
        ops: Ops,
        chosen: ChosenBlocks | None,
    ) -> tuple[Queries, Pages]:
        """Run attention under `shard_map`: a device needs only its own heads and its own stripe."""
        kernels, split, variant = ops.kernels, ops.split, _on_stripes(variant, ops.split)

        def attend(
            batch: PagedBatch,
            heads: Heads,
            pages: Pages,
            variant: AttentionVariant,
            chosen: ChosenBlocks | None,
        ) -> tuple[Queries, Pages]:
            if (
                chosen is None
                and kernels.rope_cache == "auto"
                and can_fuse(heads, pages, batch.ragged, variant, kernels.attention, kernels.device)
            ):
                with jax.named_scope("paged_attention"):
                    return fused_decode(heads, pages, batch.slot_mapping, batch.ragged, variant)
            slots = batch._own_slots(split)
            queries, pages = rope_cache(
                heads, pages, slots, backend=kernels.rope_cache, device=kernels.device
            )
            to_all = functools.partial(_with_kernels(ops), queries, pages, batch.ragged, variant)
            if chosen is None:
                return to_all(), pages
            to_chosen = functools.partial(
                sparse_attention.attend_in_pages,
                queries,
                pages,
                batch.ragged,
                chosen,
                variant.scale,
            )
            sees_all = batch.ragged.context_lens.max() <= chosen.longest_whole
            return lax.cond(sees_all, to_all, to_chosen), pages

        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        heads_specs = Heads(by_head, whole, whole)  # type: ignore[arg-type]
        of_pages = split.spec(*PagedKV.logical_axes)
        in_specs = whole, heads_specs, of_pages, split.spec("cache_heads"), whole
        run = split.on_shards(attend, in_specs, (by_head, of_pages))
        return run(self, heads, pages, variant, chosen)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateBatch(PagedBatch):
    """A step as a recurrent layer sees it: the page table lists each sequence's state pages.

    The other fields are those of `StateRows`.
    """

    first_page: Int[Array, ""]
    max_pending: int = dataclasses.field(metadata={"static": True})
    has_drafts: bool = dataclasses.field(metadata={"static": True})

    def recur(
        self, rule: Rule, inputs: Inputs | InputParts, cache: Cache, ops: Ops
    ) -> tuple[Outputs, Pages]:
        """Run the recurrence under `shard_map`: a device has its own heads' states."""
        ragged, split = self.ragged, ops.split
        active = (ragged.query_lens > 0) & (self.slot_mapping[ragged.query_starts] >= 0)
        rows = StateRows(ragged, self.first_page, active, self.max_pending, self.has_drafts)
        by_head, of_pages = split.spec(None, "cache_heads"), split.spec(*PagedKV.logical_axes)
        in_specs = rule_specs(rule, split), by_head, of_pages, split.spec()
        run = functools.partial(recur, backend=ops.kernels.delta_rule, device=ops.kernels.device)
        on_shards = split.on_shards(run, in_specs, (by_head, of_pages))
        return on_shards(rule, inputs, _required(cache), rows)


def rule_specs(rule: Rule, split: Split) -> Any:
    """How a rule's arrays are split: by heads, but for those that all heads share."""
    return jax.tree.map(lambda x: split.spec("cache_heads" if len(x) > 1 else None), rule)


def check_indexer_can_run(split: Split) -> None:
    if split.mesh_axes("context"):
        raise ValueError(
            "Sparse attention chooses among all of a sequence's keys, so an engine cannot split "
            "its context. Use tensor_parallel_size in place of context_parallel_size."
        )


def _on_stripes(variant: AttentionVariant, split: Split) -> AttentionVariant:
    """The variant for a device's part of the pages, if the rules split the context."""
    over = split.mesh_axes("context")
    return dataclasses.replace(variant, stripes=Stripes(over)) if over else variant


def _required(cache: Cache) -> Pages:
    if cache is None:
        raise ValueError(
            "A layer attends, but has no cache. Give it the cache_spec of its attention, and "
            "pass its cache on to that."
        )
    return cache


def _with_kernels(ops: Ops) -> Callable[..., Queries]:
    """`paged_attention`, with the engine's backend."""
    kernels = ops.kernels
    return functools.partial(paged_attention, backend=kernels.attention, device=kernels.device)


def _scaled_for_storage(heads: Heads, kv_scales: KVScales) -> Heads:
    """Keys and values divided by their scales. The queries make up for the keys'."""
    queries, keys_values = heads.finish()
    parts = queries * kv_scales[0], keys_values / kv_scales[:, None]
    return Heads(jnp.concatenate(parts, axis=-2).astype(queries.dtype), None, None)
