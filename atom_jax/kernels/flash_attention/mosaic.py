"""The Hopper backend of `flash_attention`. Forwards, it is the engine's own prefill kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from atom_jax.kernels.flash_attention.mosaic_backward import BLOCK, gradients
from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.paged_attention.mosaic_parts import Tiles
from atom_jax.kernels.paged_attention.mosaic_prefill import prefill

_Saved = tuple[Queries, KeysValues, Packing, AttentionVariant, Queries]


@jax.custom_vjp
@jax.jit  # so that it is lowered once for all equal layers
def attend(
    queries: Queries, keys_values: KeysValues, packing: Packing, variant: AttentionVariant
) -> Queries:
    pages, batch, _ = packing.in_pages(keys_values)
    # It also takes sequences of one token: a kernel for those would double the time to compile.
    return prefill(queries, pages, batch, variant, Tiles(), fewest=1)


def _forward(
    queries: Queries, keys_values: KeysValues, packing: Packing, variant: AttentionVariant
) -> tuple[Queries, _Saved]:
    out = attend(queries, keys_values, packing, variant)
    return out, (queries, keys_values, packing, variant, out)


def _backward(saved: _Saved, d_out: Queries) -> tuple[Queries, KeysValues, None, AttentionVariant]:
    queries, keys_values, packing, variant, out = saved
    count, *_, head_dim = queries.shape

    def padded(x: Array) -> Array:
        return jnp.pad(x, ((0, -count % BLOCK), (0, 0), (0, 0), (0, -head_dim % 64)))

    arrays = map(padded, (queries, keys_values, out, d_out))
    d_queries, d_keys_values, d_variant = gradients(*arrays, packing.tokens.padded(BLOCK), variant)
    return d_queries[:count, ..., :head_dim], d_keys_values[:count, ..., :head_dim], None, d_variant


attend.defvjp(_forward, _backward)
