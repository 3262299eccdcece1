"""DFlash: a few layers that guess a whole block of tokens in one pass.

A *block* is the last known token, its *anchor*, and then mask tokens, each of which predicts the
token at its own position. A block's tokens see each other. They see what came before the anchor
only through the target's features, from which each layer makes keys and values.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.drafters.dense import DENSE_OPS, Feature, MaskedBatch, context_at
from atom_jax.models.drafters.inputs import DrafterInputs
from atom_jax.models.drafters.params import BoundDrafter, DrafterParams
from atom_jax.models.layers import Hidden, make_norm
from atom_jax.models.params import Params


class DFlashInputs(DrafterInputs):
    """The projected features are normed once, and then serve every layer."""

    def __init__(self, config: DrafterConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.hidden_norm = make_norm(config, rngs=rngs)

    def project(self, features: Sequence[Hidden], context: Context) -> Hidden:
        return self.hidden_norm(super().project(features, context))


class DFlash(Decoder):
    """Its layers are Qwen3's. What they attend to is up to the batch."""

    embed_class = DFlashInputs
    layer_class = DecoderLayer


def blocks_after(
    anchor_tokens: Int[Array, "*blocks"], size: int, config: DrafterConfig
) -> Int[Array, "*blocks size"]:
    """Each anchor, followed by mask tokens."""
    assert config.mask_token_id is not None
    return jnp.where(jnp.arange(size) == 0, anchor_tokens[..., None], config.mask_token_id)


def _visible(
    anchors: Int[Array, "batch blocks"], size: int, length: int, window: int | None, causal: bool
) -> Bool[Array, "batch queries keys"]:
    """What each token of the blocks sees, of the `length` features and then of the blocks."""
    block, offset = jnp.divmod(jnp.arange(anchors.shape[1] * size), size)
    anchor, positions = anchors[:, block, None], jnp.arange(length)
    of_features = positions < anchor
    of_blocks = block[:, None] == block
    if causal:
        of_blocks &= offset <= offset[:, None]
    if window is not None:  # the whole block shares one
        of_features &= positions >= anchor - window
    of_blocks = jnp.broadcast_to(of_blocks, (len(anchors), *of_blocks.shape))
    return jnp.concatenate([of_features, of_blocks], axis=-1)


def forward(
    drafter: DrafterParams,
    target: Params,
    features: Sequence[Feature],
    tokens: Int[Array, "batch tokens"],
    anchors: Int[Array, "batch blocks"],
    num_drafts: int,
) -> Float[Array, "batch blocks drafts draft_vocab"]:
    """The logits of a block of drafts after each anchor. It works under `jit` and `grad`.

    `logits[b, n, j]` predicts `tokens[b, anchors[b, n] + j + 1]`.

    Args:
        drafter: From `atom_jax.load_drafter`.
        target: The model whose embeddings and head it may borrow.
        features: `target_features` of the same tokens.
        tokens: Token ids, padded on the right with any valid id.
        anchors: The positions at which blocks start.
        num_drafts: The mask tokens of a block.
    """
    model, config = BoundDrafter(drafter, target.weights), drafter.config
    (batch, length), size = tokens.shape, num_drafts + 1
    before = context_at(jnp.tile(jnp.arange(length), batch), None, DENSE_OPS)
    flat_features = [feature.reshape(batch * length, -1) for feature in features]
    projected = model.inputs.project(flat_features, before)

    positions = (anchors[..., None] + jnp.arange(size)).ravel()
    blocks = blocks_after(jnp.take_along_axis(tokens, anchors, axis=1), size, config)
    x = model.embed(blocks.ravel(), before)
    for index, layer in enumerate(model.layers):
        attention = layer.attention
        _, keys_values = attention.heads(attention.qkv(projected, before), before).finish()
        cache = keys_values.reshape(batch, length, *keys_values.shape[1:])
        visible = _visible(anchors, size, length, attention.window, index in config.causal_layers)
        masked = MaskedBatch(anchors.shape[1] * size, visible)
        x, _ = layer(x, cache, context_at(positions, masked, DENSE_OPS))
    logits = model.logits(x, before)
    return logits.reshape(*anchors.shape, size, -1)[:, :, 1:]
