"""Qwen4's layers: Qwen3.5's, on several residual streams, and with attention that is sparse.

Some layers of the mixture also add n-gram embeddings.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.cache import Caches, CacheSpec, PagedKV, PagedLatent
from atom_jax.kernels.rope_cache import rotate
from atom_jax.kernels.sparse_attention import Indexer
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder
from atom_jax.models.families import qwen3_5
from atom_jax.models.families.qwen4.ngrams import NGramConfig, NGramEmbedding
from atom_jax.models.families.qwen4.streams import HyperConnection, Streams
from atom_jax.models.layers import (
    MLP,
    Embedding,
    GatedDeltaNet,
    Hidden,
    Linear,
    LMHead,
    Logits,
    make_norm,
)
from atom_jax.models.layers.attention import project_out


class IndexerConfig(NamedTuple):
    heads: int
    head_dim: int
    block_size: int
    num_chosen: int  # blocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen4Config(qwen3_5.Qwen35Config):
    streams: int
    mixer_rank: int
    indexer: IndexerConfig
    ngrams: tuple[NGramConfig | None, ...] = dataclasses.field(repr=False)  # by layer

    @property
    def residual_size(self) -> int:
        return self.streams * self.hidden_size


class SparseAttention(qwen3_5.GatedAttention):
    """Gated attention to the blocks of tokens that a small indexer scores best."""

    hook_points = ("q", "k", "v", "z", "attention")

    def __init__(self, config: Qwen4Config, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, index, rngs=rngs)
        self.indexer, head_dim = config.indexer, (None, config.indexer.head_dim)
        queries_and_key = None, self.indexer.heads + 1
        self.index_qk = Linear(("embed", config.hidden_size), queries_and_key, head_dim, rngs=rngs)
        self.index_q_norm = make_norm(config, head_dim, rngs=rngs)
        self.index_k_norm = make_norm(config, head_dim, rngs=rngs)

    @property
    def cache_spec(self) -> CacheSpec:
        return PagedKV(self.num_kv_heads, self.head_dim), PagedLatent(self.indexer.head_dim)

    def attend(self, x: Hidden, caches: Caches, context: Context) -> tuple[Hidden, Caches]:
        with jax.named_scope("attention"):
            chosen, cache = context.part(1).choose_blocks(self._indexer(x, context), caches[1])
            caches, (heads, gates) = caches.set(1, cache), self.heads_and_gates(x, context, None)
            attended, cache = context.part(0).attend_to_blocks(heads, chosen, caches[0], self.scale)
            gated = attended * jax.nn.sigmoid(gates)
            return project_out(self.out, gated, context, None), caches.set(0, cache)

    def _indexer(self, x: Hidden, context: Context) -> Indexer:
        rope, projected = self.rope, self.index_qk(x, context)
        assert rope is not None

        def finish(keys: Float[Array, "blocks dim"], first: Int[Array, " blocks"]) -> Array:
            turned = rotate(self.index_k_norm(keys)[:, None, None], rope.rotation(first, first))
            return turned[:, 0, 0]

        queries = rotate(self.index_q_norm(projected[:, None, :-1]), context.rotation(rope))[:, 0]
        sizes = self.indexer
        return Indexer(queries, projected[:, -1], finish, sizes.block_size, sizes.num_chosen)


class Qwen4Layer(nnx.Module):
    """Attention and then an MLP, each of which reads a mix of the streams and adds to them all.

    Its cache has the n-grams' two states, if it has any, and then those of its attention.
    """

    def __init__(self, config: Qwen4Config, index: int, *, rngs: nnx.Rngs) -> None:
        layer, ngrams, rank = config.layers[index], config.ngrams[index], config.mixer_rank
        self.ngrams = NGramEmbedding(config, ngrams, rngs=rngs) if ngrams else None
        self.attention_mixer = HyperConnection(config, rank, writes=True, rngs=rngs)
        self.attention: Any = (
            GatedDeltaNet(config, config.delta_net, rngs=rngs)
            if layer.recurrent
            else SparseAttention(config, index, rngs=rngs)
        )
        self.mlp_mixer = HyperConnection(config, rank, writes=True, rngs=rngs)
        self.mlp = None if layer.sparse else MLP(config, rngs=rngs)
        self.experts = qwen3_5.GatedSharedMoE(config, rngs=rngs) if layer.sparse else None

    @property
    def cache_spec(self) -> CacheSpec:
        if isinstance(self.attention, SparseAttention):
            return self.attention.cache_spec
        return *(self.ngrams.cache_spec if self.ngrams else ()), self.attention.cache_spec

    def __call__(self, x: Streams, caches: Caches, context: Context) -> tuple[Streams, Caches]:
        if self.ngrams is not None:
            added, caches = self.ngrams(x, caches, context)
            x = x + added

        mixed = self.attention_mixer.read(x, context)
        if isinstance(self.attention, SparseAttention):
            attended, caches = self.attention.attend(mixed, caches, context)
        else:
            attended, cache = self.attention(mixed, caches[-1], context.part(-1))
            caches = caches.set(-1, cache)
        x = self.attention_mixer.write(x, attended, context)

        feed_forward = self.experts if self.mlp is None else self.mlp
        assert feed_forward is not None
        output = feed_forward(self.mlp_mixer.read(x, context), context)
        return self.mlp_mixer.write(x, output, context), caches


class Qwen4Embedding(Embedding):
    """Every stream starts as the token's embedding."""

    def __init__(self, config: Qwen4Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.streams, self.num_layers = config.streams, len(config.layers)

    def __call__(self, tokens: Int[Array, " tokens"], context: Context) -> Streams:
        return jnp.tile(super().__call__(tokens, context), self.streams)


class EmbeddingWithIds(Qwen4Embedding):
    """It hands each layer the tokens' ids, for the n-grams."""

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], x: Streams, context: Context
    ) -> list[Array]:
        return [tokens] * self.num_layers


class Qwen4Head(LMHead):
    def __init__(self, config: Qwen4Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.mixer = HyperConnection(config, config.mixer_rank, writes=False, rngs=rngs)

    def __call__(
        self, x: Streams, embeddings: Float[Array, "vocab embed"], context: Context
    ) -> Logits:
        return super().__call__(self.mixer.read(x, context), embeddings, context)

    def final_states(self, x: Streams, context: Context) -> Hidden:
        return super().final_states(self.mixer.read(x, context), context)


def _embedding(config: Qwen4Config, *, rngs: nnx.Rngs) -> Qwen4Embedding:
    return (EmbeddingWithIds if any(config.ngrams) else Qwen4Embedding)(config, rngs=rngs)


class Qwen4(Decoder):
    embed_class = _embedding
    layer_class = Qwen4Layer
    head_class = Qwen4Head
