"""The Hopper backend of `flash_attention`. Forwards, it is the engine's own paged attention."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from atom_jax.kernels.flash_attention.mosaic_backward import BLOCK, gradients
from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant, mosaic
from atom_jax.kernels.paged_attention.layout import Queries

_Saved = tuple[Queries, KeysValues, Packing, AttentionVariant, Queries]


def attend(
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
    paged: Callable[..., Queries] = mosaic.attend,
) -> Queries:
    """`paged` is the backend of `paged_attention` that runs the forward pass."""
    return _attend(paged, queries, keys_values, packing, variant)


def _forward(
    paged: Callable[..., Queries],
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
) -> tuple[Queries, _Saved]:
    pages, batch, _ = packing.in_pages(keys_values, keys_values.dtype)
    out = paged(queries, pages, batch, **variant.keywords())
    return out, (queries, keys_values, packing, variant, out)


def _backward(
    _paged: object, saved: _Saved, d_out: Queries
) -> tuple[Queries, KeysValues, None, AttentionVariant]:
    queries, keys_values, packing, variant, out = saved
    count, *_, head_dim = queries.shape

    def padded(x: Array) -> Array:
        return jnp.pad(x, ((0, -count % BLOCK), (0, 0), (0, 0), (0, -head_dim % 64)))

    arrays = map(padded, (queries, keys_values, out, d_out))
    d_queries, d_keys_values, d_variant = gradients(*arrays, packing.tokens.padded(BLOCK), variant)
    return d_queries[:count, ..., :head_dim], d_keys_values[:count, ..., :head_dim], None, d_variant


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(paged: Callable[..., Queries], *operands: object) -> Queries:
    return _forward(paged, *operands)[0]  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)
