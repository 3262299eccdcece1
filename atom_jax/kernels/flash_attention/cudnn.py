"""cuDNN's `flash_attention`, for a single sequence. Its gradient's sums are in no fixed order."""

import jax
import jax.numpy as jnp

from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries


def attend(
    queries: Queries, keys_values: KeysValues, packing: Packing, variant: AttentionVariant
) -> Queries:
    """The padding comes last, so a causal mask hides it."""
    by_head = queries.reshape(1, len(queries), -1, queries.shape[-1])
    keys, values = jnp.unstack(keys_values[None], axis=3)
    attended = jax.nn.dot_product_attention(
        by_head, keys, values, scale=variant.scale, is_causal=True, implementation="cudnn"
    )
    return attended.reshape(queries.shape)
