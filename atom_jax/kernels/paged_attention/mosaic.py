"""The Hopper backend, in Pallas's Mosaic GPU: which of its two kernels takes which sequences."""

import dataclasses
import functools
from typing import Unpack

import jax
import jax.numpy as jnp

from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch
from atom_jax.kernels.paged_attention.mosaic_parts import Tiles
from atom_jax.kernels.paged_attention.mosaic_prefill import prefill
from atom_jax.kernels.paged_attention.mosaic_stream import stream
from atom_jax.kernels.paged_attention.variant import AttentionVariant, VariantFields


# Jitted, so that it is lowered once for all equal layers.
@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "tiles"))
def attend(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    tiles: Tiles = Tiles(),  # noqa: B008
    **fields: Unpack[VariantFields],
) -> Queries:
    """Paged attention on Hopper. `fields` are those of an `AttentionVariant`.

    The stream kernel takes a step whole if it is small or its queries are short. Of any other
    step it takes only the decodes.
    """
    variant = AttentionVariant(**fields)
    if batch.decode_only or batch.short_queries or len(queries) <= tiles.prefill_above:
        return stream(queries, pages, batch, variant, tiles)
    out = prefill(queries, pages, batch, variant, tiles)
    decoding, rows = batch.query_lens == 1, batch.query_starts
    decodes = dataclasses.replace(
        batch,
        query_lens=jnp.ones_like(rows),
        context_lens=jnp.where(decoding, batch.context_lens, 0),
        decode_only=True,
    )
    first_queries = queries.at[rows].get(mode="clip")
    decoded = stream(first_queries, pages, decodes, variant, tiles)
    rows = jnp.where(decoding, rows, len(out) + jnp.arange(len(rows)))
    return out.at[rows].set(decoded, mode="drop", unique_indices=True)
