"""The batch of the differentiable pass, in which a layer reaches other tokens with no cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from atom_jax.cache import Cache
from atom_jax.hooks import PATTERN
from atom_jax.kernels import Kernels, fixed_order, sparse_attention
from atom_jax.kernels.fixed_order import with_gradient_of
from atom_jax.kernels.flash_attention import flash_attention
from atom_jax.kernels.flash_attention import xla as reference
from atom_jax.kernels.flash_attention.all_gather import attend_all_gathered
from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.latent_attention import Expansion, LatentQueries, Results
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant, paged_attention, pages_shape
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.recurrence import InputParts, Inputs, Outputs, Rule, joined, recur_packed
from atom_jax.kernels.rope_cache import Heads, rope_cache
from atom_jax.kernels.sparse_attention import ChosenBlocks, Indexer
from atom_jax.models import patterns
from atom_jax.models.batches import KVScales, rule_specs
from atom_jax.models.hooks import Hooks
from atom_jax.models.ops import Ops


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """Whole sequences, packed. On a mesh, `packing` is that of each part of the batch in turn."""

    packing: Packing
    pattern_hooks: Hooks | None = dataclasses.field(default=None, metadata={"static": True})

    def attend(
        self,
        heads: Heads,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
        chosen: ChosenBlocks | None = None,
    ) -> tuple[Queries, Cache]:
        """Attention within each sequence. The cache that comes back is for `attend_shared`."""
        finish = Heads.finish
        if ops.kernels.batch_invariant:
            finish = with_gradient_of(
                finish, functools.partial(_as_the_engine_finishes, ops.kernels)
            )
        queries, keys_values = finish(heads)
        return self._attend(queries, keys_values, variant, ops, chosen), keys_values

    def attend_shared(
        self,
        queries: Queries,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
    ) -> Queries:
        assert cache is not None
        return self._attend(queries, cache, variant, ops)

    def choose_blocks(self, indexer: Indexer, cache: Cache, ops: Ops) -> tuple[ChosenBlocks, Cache]:
        """The choice has no gradient, so it is the engine's own, on pages made for it."""

        def finish(keys: Array, first: Array) -> Array:
            return lax.stop_gradient(indexer.finish(keys, first))

        def choose(queries: Array, keys: Array, packing: Packing) -> ChosenBlocks:
            pages = packing.in_pages(keys[:, None, None])
            own = indexer._replace(queries=queries, keys=keys, finish=finish)
            return sparse_attention.choose_in_pages(own, *pages)[0]

        by_part = ops.split.spec("batch")
        run = ops.split.on_shards(choose, by_part, by_part)
        return run(*lax.stop_gradient((indexer.queries, indexer.keys)), self.packing), cache

    def attend_latents(
        self,
        queries: LatentQueries,
        latents: Array,
        expansion: Expansion,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
    ) -> tuple[Results, Cache]:
        attended = self._attend(expansion.padded(queries), expansion.expand(latents), variant, ops)
        return attended[:, :, 0, : expansion.to_values.shape[1]], cache

    def recur(
        self, rule: Rule, inputs: Inputs | InputParts, cache: Cache, ops: Ops
    ) -> tuple[Outputs, Cache]:
        by_head = ops.split.spec("batch", "cache_heads")
        in_specs = rule_specs(rule, ops.split), by_head, ops.split.spec("batch")
        run = ops.split.on_shards(recur_packed, in_specs, by_head)
        return run(rule, joined(inputs), self.packing), cache

    def _attend(
        self,
        queries: Queries,
        keys_values: KeysValues,
        variant: AttentionVariant,
        ops: Ops,
        chosen: ChosenBlocks | None = None,
    ) -> Queries:
        """Run attention under `shard_map`: a device has its own heads, of its own sequences."""
        kernels, split = ops.kernels, ops.split
        by_head, by_part = split.spec("batch", "cache_heads"), split.spec("batch")
        in_specs = by_head, by_head, by_part, split.spec("cache_heads")
        given = queries, keys_values, self.packing, variant
        if self.pattern_hooks is not None and chosen is None:
            hook = functools.partial(self.pattern_hooks, PATTERN)
            return patterns.attend_through(hook, *given, parts=split.ways("batch"))
        if chosen is not None:
            return split.on_shards(reference.attend, (*in_specs, by_part), by_head)(*given, chosen)
        if over := split.mesh_axes("context"):
            by_query = split.spec("queries", "cache_heads")
            own = functools.partial(attend_all_gathered, over=over, backend=kernels.flash_attention)
            return split.on_shards(own, (by_query, by_query, *in_specs[2:]), by_query)(*given)
        run = functools.partial(
            flash_attention, backend=kernels.flash_attention, device=kernels.device
        )
        if kernels.batch_invariant:
            return with_gradient_of(run, functools.partial(_as_the_engine_attends, kernels))(*given)
        return split.on_shards(run, in_specs, by_head)(*given)


def _as_the_engine_finishes(kernels: Kernels, heads: Heads) -> tuple[Queries, KeysValues]:
    """`heads.finish()` with the bits of `rope_cache`, by way of one page that holds all tokens."""
    tokens, kv_heads, _, head_dim = heads.fused.shape
    page = jnp.zeros(pages_shape(1, kv_heads, tokens, head_dim), heads.fused.dtype)
    with fixed_order.tracing(True):  # a gradient may trace this later, and by itself
        queries, page = rope_cache(heads, page, jnp.arange(tokens), device=kernels.device)
    return queries, jnp.moveaxis(page[0], 2, 0)


def _as_the_engine_attends(
    kernels: Kernels,
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
) -> Queries:
    pages, batch, _ = packing.in_pages(keys_values)
    options: dict[str, Any] = {"backend": kernels.attention, "device": kernels.device}
    return paged_attention(queries, pages, batch, variant, **options)
