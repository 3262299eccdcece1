"""The two kinds of batch that a layer can attend over: paged, and dense with no cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache
from atom_jax.kernels.paged_attention import AttentionVariant, RaggedBatch, paged_attention
from atom_jax.kernels.paged_attention.fused_decode import can_fuse, fused_decode
from atom_jax.kernels.paged_attention.layout import Pages, Queries, holds_fp8
from atom_jax.kernels.rope_cache import Heads, rope_cache
from atom_jax.models.ops import Ops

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
    ) -> tuple[Queries, Pages]:
        """Write the step's keys and values, then attend to the pages."""
        if pages is None:
            raise ValueError(
                "A layer attends, but has no cache. Give it the cache_spec of its attention, and "
                "pass its cache on to that."
            )
        if kv_scales is None or not holds_fp8(pages):
            return self._attend_on_each_device(heads, pages, variant, ops)
        heads = _scaled_for_storage(heads, kv_scales)
        attended, pages = self._attend_on_each_device(heads, pages, variant, ops)
        return (attended * kv_scales[1]).astype(attended.dtype), pages

    def store(self, heads: Heads, pages: Pages, ops: Ops) -> Pages:
        """Write the step's keys and values, and attend to nothing."""
        kernels, split = ops.kernels, ops.split

        def store(heads: Heads, pages: Pages, slots: Array) -> Pages:
            _queries, pages = rope_cache(
                heads, pages, slots, backend=kernels.rope_cache, device=kernels.device
            )
            return pages

        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        in_specs = Heads(by_head, whole, whole), by_head, whole  # type: ignore[arg-type]
        return split.on_shards(store, in_specs, by_head)(heads, pages, self.slot_mapping)

    def _attend_on_each_device(
        self, heads: Heads, pages: Pages, variant: AttentionVariant, ops: Ops
    ) -> tuple[Queries, Pages]:
        """Run attention under `shard_map`: a device needs only its own heads."""
        kernels, split = ops.kernels, ops.split

        def attend(
            batch: PagedBatch, heads: Heads, pages: Pages, variant: AttentionVariant
        ) -> tuple[Queries, Pages]:
            if kernels.rope_cache == "auto" and can_fuse(
                heads, pages, batch.ragged, variant, kernels.attention, kernels.device
            ):
                with jax.named_scope("paged_attention"):
                    return fused_decode(heads, pages, batch.slot_mapping, batch.ragged, variant)
            queries, pages = rope_cache(
                heads, pages, batch.slot_mapping, backend=kernels.rope_cache, device=kernels.device
            )
            attended = paged_attention(
                queries,
                pages,
                batch.ragged,
                variant,
                backend=kernels.attention,
                device=kernels.device,
            )
            return attended, pages

        whole, by_head = split.spec(), split.spec(None, "cache_heads")
        heads_specs = Heads(by_head, whole, whole)  # type: ignore[arg-type]
        in_specs = whole, heads_specs, by_head, split.spec("cache_heads")
        return split.on_shards(attend, in_specs, by_head)(self, heads, pages, variant)


def _scaled_for_storage(heads: Heads, kv_scales: KVScales) -> Heads:
    """Keys and values divided by their scales. The queries make up for the keys'."""
    queries, keys_values = heads.finish()
    parts = queries * kv_scales[0], keys_values / kv_scales[:, None]
    return Heads(jnp.concatenate(parts, axis=-2).astype(queries.dtype), None, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseBatch:
    """The differentiable pass: whole sequences of one length, one after another."""

    length: int = dataclasses.field(metadata={"static": True})

    def attend(
        self,
        heads: Heads,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
    ) -> tuple[Queries, Cache]:
        """Attention as it is defined, with a score for every pair of a sequence's tokens."""
        flat_queries, keys_values = heads.finish()
        queries = flat_queries.reshape(-1, self.length, *flat_queries.shape[1:])
        keys_values = keys_values.reshape(-1, self.length, *keys_values.shape[1:])
        keys, values = keys_values[..., 0, :], keys_values[..., 1, :]

        # A GPU would otherwise round float32 operands to TF32.
        precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
        products = jnp.einsum(
            "bqhgd,bkhd->bhgqk",
            queries,
            keys,
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        positions = jnp.arange(self.length)
        variant = variant.map_heads(lambda x: x[..., None, None])
        visible = variant.visible(positions[:, None], positions)
        scores = jnp.where(visible, variant.scores(products, positions), -jnp.inf)
        weights = jax.nn.softmax(scores)
        if variant.sinks is not None:  # the share that the sink leaves to the keys
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - variant.sinks)
        attended = jnp.einsum(
            "bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values, precision=precision
        )
        return attended.reshape(flat_queries.shape), cache
