"""The batch of the differentiable pass, in which a layer reaches other tokens with no cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.cache import Cache
from atom_jax.kernels import sparse_attention
from atom_jax.kernels.latent_attention import Expansion, LatentQueries, Results
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.recurrence import InputParts, Inputs, Outputs, Rule, joined, recur_from_start
from atom_jax.kernels.rope_cache import Heads
from atom_jax.kernels.sparse_attention import ChosenBlocks, Indexer
from atom_jax.models.batches import KVScales
from atom_jax.models.ops import Ops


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
        chosen: ChosenBlocks | None = None,
    ) -> tuple[Queries, Cache]:
        """Attention within each sequence. The cache that comes back is for `attend_shared`."""
        queries, keys_values = heads.finish()
        return self._attend(queries, keys_values, variant, chosen), keys_values

    def attend_shared(
        self,
        queries: Queries,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
        kv_scales: KVScales | None,
    ) -> Queries:
        assert cache is not None
        return self._attend(queries, cache, variant)

    def choose_blocks(self, indexer: Indexer, cache: Cache, ops: Ops) -> tuple[ChosenBlocks, Cache]:
        return sparse_attention.choose_in_sequences(indexer, self.length), cache

    def attend_latents(
        self,
        queries: LatentQueries,
        latents: Array,
        expansion: Expansion,
        cache: Cache,
        variant: AttentionVariant,
        ops: Ops,
    ) -> tuple[Results, Cache]:
        attended = self._attend(expansion.padded(queries), expansion.expand(latents), variant)
        return attended[:, :, 0, : expansion.to_values.shape[1]], cache

    def recur(
        self, rule: Rule, inputs: Inputs | InputParts, cache: Cache, ops: Ops
    ) -> tuple[Outputs, Cache]:
        inputs = joined(inputs)
        outputs = recur_from_start(rule, inputs.reshape(-1, self.length, *inputs.shape[1:]))
        return outputs.reshape(len(inputs), *outputs.shape[2:]), cache

    def _attend(
        self,
        flat_queries: Queries,
        keys_values: Float[Array, "tokens kv_heads halves head_dim"],
        variant: AttentionVariant,
        chosen: ChosenBlocks | None = None,
    ) -> Queries:
        """Attention as it is defined, with a score for every pair of a sequence's tokens."""
        queries = flat_queries.reshape(-1, self.length, *flat_queries.shape[1:])
        keys_values = keys_values.reshape(-1, self.length, *keys_values.shape[1:])
        keys, values = keys_values[..., 0, :], keys_values[..., -1, :]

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
        if chosen is not None:
            visible &= sparse_attention.visible_in_sequences(chosen, self.length)[:, None, None]
        scores = jnp.where(visible, variant.scores(products, positions), -jnp.inf)
        weights = jax.nn.softmax(scores)
        if variant.sinks is not None:  # the share that the sink leaves to the keys
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - variant.sinks)
        attended = jnp.einsum(
            "bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values, precision=precision
        )
        return attended.reshape(flat_queries.shape)
