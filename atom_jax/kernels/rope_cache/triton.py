"""The Triton backend of `rope_cache`: head norms, RoPE and the cache write in one kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int

from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention.columns import columns, within
from atom_jax.kernels.paged_attention.layout import Pages, Queries, as_stored
from atom_jax.kernels.rope_cache.xla import Heads, Rotation
from atom_jax.kernels.triton_call import Ref, load, own_rows, triton_call

_Norms = tuple[Norm, Norm] | None


def rope_cache(
    heads: Heads, pages: Pages, slots: Int[Array, " tokens"], *, rows: int = 16
) -> tuple[Queries, Pages]:
    """Each program takes `rows` adjacent heads of the projection: queries, keys or values."""
    tokens, kv_heads, width, head_dim = heads.fused.shape
    group, page_size = width - 2, pages.shape[3]
    half = head_dim // 2 if heads.rotation is None else heads.rotation[0].shape[-1]
    # The start and size of the two parts that RoPE turns, and of any that it leaves.
    parts = [part for part in ((0, half), (half, half), (2 * half, head_dim - 2 * half)) if part[1]]
    count = tokens * kv_heads * width

    def body(
        _: Ref, fused: Ref, slots: Ref, rotation: Rotation | None, norms: _Norms, q: Ref, pages: Ref
    ) -> None:
        wanted = own_rows(rows)[:, None]
        row, dims = jnp.minimum(wanted, count - 1), {size: columns(size) for _, size in parts[1:]}
        token, kv_head = lax.div(row, kv_heads * width), lax.rem(lax.div(row, width), kv_heads)
        kind = lax.rem(row, width) - group  # negative for a query, 0 for a key, 1 for a value
        slot = slots[token]

        def read(part: tuple[int, int], ref: Ref, *at: Array | int) -> Array:
            start, size = part
            return load(ref.at[(*at, dims[size] + start)], within(size))

        plain = [read(part, fused, row) for part in parts]
        low, high, *rest = (x.astype(jnp.float32) for x in plain)
        if norms is not None:
            squares = (low * low + high * high).sum(1)[:, None]
            squares = sum(((x * x).sum(1)[:, None] for x in rest), squares)
            factor = lax.rsqrt(squares / head_dim + norms[0].eps)

            def normed(x: Array, part: tuple[int, int]) -> Array:
                scaled = x * factor
                query_gain, key_gain = (norm.gain(read(part, norm.scale)) for norm in norms)
                return scaled * jnp.where(kind < 0, query_gain, key_gain)

            low, high, *rest = map(normed, (low, high, *rest), parts)
        if rotation is not None:
            cos, sin = read(parts[0], rotation[0], token), read(parts[0], rotation[1], token, 1)
            low, high = low * cos - high * sin, high * cos + low * sin
        page, offset = lax.div(slot, page_size), lax.rem(slot, page_size)
        for x, value, (start, size) in zip((low, high, *rest), plain, parts, strict=True):
            x = jnp.where(kind == 1, value, x.astype(value.dtype))
            is_query = within(size, (wanted < count) & (kind < 0))
            plt.store(q.at[token, kv_head, kind + group, dims[size] + start], x, mask=is_query)
            is_stored = (wanted < count) & (kind >= 0) & (slot >= 0)
            # A skipped row gets a page past the end, or the interpreter would wrap it round.
            at = jnp.where(is_stored, page, len(pages)), kv_head, kind, offset, dims[size] + start
            plt.store(pages.at[at], as_stored(x, pages), mask=within(size, is_stored))

    queries = jax.ShapeDtypeStruct((tokens, kv_heads, group, head_dim), heads.fused.dtype)
    return triton_call(
        body,
        (queries, jax.ShapeDtypeStruct(pages.shape, pages.dtype)),
        name="rope_cache",
        grid=(pl.cdiv(count, rows),),
        aliases={0: 1},
    )(pages, heads.fused.reshape(count, head_dim), slots, heads.rotation, heads.norms)
