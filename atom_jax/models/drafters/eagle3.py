"""EAGLE-3: one layer that guesses a token a pass, from a hidden state and the token after it.

Its *entry* i is made of the target's features at position i and of token i + 1, and predicts token
i + 2. Where the target has not been yet, the layer's own last output stands in for the features.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.cache import Cache, CacheSpec
from atom_jax.kernels.rope_cache import Heads
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.drafters.dense import DENSE_OPS, Feature, MaskedBatch, context_at
from atom_jax.models.drafters.inputs import DrafterInputs
from atom_jax.models.drafters.params import BoundDrafter, DrafterParams
from atom_jax.models.layers import MLP, Attention, Hidden, Linear, Logits, make_norm
from atom_jax.models.params import Params


class Eagle3Layer(nnx.Module):
    """Llama's layer, whose attention reads a token's embedding beside the hidden state."""

    def __init__(self, config: DrafterConfig, index: int, *, rngs: nnx.Rngs) -> None:
        self.norm_before_residual = config.norm_before_residual
        self.attention_norm = make_norm(config, rngs=rngs)  # of the embedding
        self.hidden_norm = make_norm(config, rngs=rngs)
        self.attention = Attention(config, index, rngs=rngs)
        both = "embed", 2 * config.hidden_size
        kv_heads, head_dim = ("kv_heads", config.num_kv_heads), ("head_dim", config.head_dim)
        qkv = kv_heads, (None, config.group + 2), head_dim
        self.attention.qkv = Linear(both, *qkv, bias=config.qkv_bias, rngs=rngs)
        self.mlp_norm = make_norm(config, rngs=rngs)
        self.mlp = MLP(config, rngs=rngs)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec

    def attention_input(self, embedded: Hidden, hidden: Hidden) -> Float[Array, "tokens 2*embed"]:
        """What an entry's query, key and value are projected from."""
        return jnp.concatenate([self.attention_norm(embedded), self.hidden_norm(hidden)], axis=-1)

    def heads(self, embedded: Hidden, hidden: Hidden, context: Context) -> Heads:
        """An entry's query, key and value."""
        qkv = self.attention.qkv(self.attention_input(embedded, hidden), context)
        return self.attention.heads(qkv, context)

    def __call__(
        self, embedded: Hidden, hidden: Hidden, cache: Cache, context: Context
    ) -> tuple[Hidden, Cache]:
        both = self.attention_input(embedded, hidden)
        residual = both[:, hidden.shape[-1] :] if self.norm_before_residual else hidden
        x, cache = self.attention(both, cache, context, residual=residual)
        return self.mlp(x, context, norm=self.mlp_norm, residual=x), cache


class Eagle3(Decoder):
    embed_class = DrafterInputs
    layer_class = Eagle3Layer


def draft_pass(
    drafter: BoundDrafter,
    tokens: Int[Array, " tokens"],
    hidden: Hidden,
    cache: Cache,
    context: Context,
) -> tuple[Logits, Hidden, Cache]:
    """The logits of the tokens that follow `tokens`, and the hidden state for the next pass."""
    (layer,) = drafter.layers
    x, cache = layer(drafter.embed(tokens, context), hidden, cache, context)
    next_hidden = drafter.head.norm(x) if drafter.config.norm_output else x
    return drafter.logits(x, context), next_hidden, cache


def forward(
    drafter: DrafterParams,
    target: Params,
    features: Sequence[Feature],
    tokens: Int[Array, "batch tokens"],
    passes: int = 1,
) -> Float[Array, "passes batch tokens draft_vocab"]:
    """The logits of a chain of drafts from every position. It works under `jit` and `grad`.

    This is EAGLE-3's "training-time test": each pass is given the true token in place of the
    last draft. `logits[j, :, i]` predicts `tokens[:, i + j + 2]` from the features up to i.

    Args:
        drafter: From `atom_jax.load_drafter`.
        target: The model whose embeddings and head it may borrow.
        features: `target_features` of the same tokens.
        tokens: Token ids, padded on the right with any valid id.
        passes: The length of the chain.
    """
    model, (batch, length) = BoundDrafter(drafter, target.weights), tokens.shape
    entries, variant = jnp.arange(length), model.layers[0].attention.variant()
    flat_features = [feature.reshape(batch * length, -1) for feature in features]
    hidden = model.inputs.project(flat_features, context_at(entries, None, DENSE_OPS))

    cache, chain = None, []
    for step in range(passes):
        # A pass sees the true entries up to its chain's start, and then that chain's own.
        positions = (entries + step)[:, None]
        before = (entries <= entries[:, None]) & variant.visible(positions, entries)
        own_chain = [
            jnp.eye(length, dtype=bool) & variant.visible(positions, entries + earlier)
            for earlier in range(1, step + 1)
        ]
        masked = MaskedBatch(length, jnp.concatenate([before, *own_chain], axis=1)[None])
        context = context_at(jnp.tile(entries + step, batch), masked, DENSE_OPS)
        following = jnp.roll(tokens, -1 - step, axis=1).ravel()
        logits, hidden, cache = draft_pass(model, following, hidden, cache, context)
        chain.append(logits.reshape(batch, length, -1))
    return jnp.stack(chain)
