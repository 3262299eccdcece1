"""The Hopper backend, in Pallas's Mosaic GPU: which of its two kernels takes which sequences."""

import functools
from typing import Unpack

import jax

from atom_jax.kernels.paged_attention import triton
from atom_jax.kernels.paged_attention.layout import (
    WIDEST_HEAD,
    Pages,
    Queries,
    RaggedBatch,
    with_decodes,
)
from atom_jax.kernels.paged_attention.mosaic_parts import Tiles
from atom_jax.kernels.paged_attention.mosaic_prefill import prefill, takes_values
from atom_jax.kernels.paged_attention.mosaic_stream import stream
from atom_jax.kernels.paged_attention.variant import AttentionVariant, VariantFields


# Jitted, so that it is lowered once for all equal layers.
@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "value_dim", "tiles"))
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
    step it takes only the decodes. For heads that are too wide for it, Triton's stands in.
    """
    variant, head_dim = AttentionVariant(**fields), queries.shape[-1]
    is_too_wide = head_dim > WIDEST_HEAD

    def by_stream(queries: Queries, batch: RaggedBatch) -> Queries:
        if is_too_wide:
            return triton.attend(queries, pages, batch, **fields)
        return stream(queries, pages, batch, variant, tiles)

    is_small = len(queries) <= tiles.prefill_above // (16 if is_too_wide else 1)
    if batch.decode_only or batch.short_queries or is_small or not takes_values(head_dim, variant):
        return by_stream(queries, batch)
    return with_decodes(prefill(queries, pages, batch, variant, tiles), by_stream, queries, batch)
