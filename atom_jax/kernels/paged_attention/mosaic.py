"""The Hopper backend, in Pallas's Mosaic GPU: one kernel for decodes and one for prefill."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch
from atom_jax.kernels.paged_attention.mosaic_flash import (
    ROWS,
    Buffers,
    Context,
    Ref,
    Scalar,
    Tiles,
    buffer_types,
    div,
    flash,
    in_pieces,
    iota,
    shared_tile,
)

_kernel = functools.partial(plgpu.kernel, compiler_params=plgpu.CompilerParams(approx_math=True))


def attend(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None,
    tiles: Tiles = Tiles(),  # noqa: B008
) -> Queries:
    pieces = in_pieces(pages, tiles)
    if batch.decode_only:
        return _decode(queries, pieces, batch, batch.context_lens, scale, window, tiles)
    out = _prefill(queries, pieces, batch, scale, window, tiles)
    decoding, rows = batch.query_lens == 1, batch.query_starts
    lengths = jnp.where(decoding, batch.context_lens, 0)
    single = queries.at[rows].get(mode="clip")
    decoded = _decode(single, pieces, batch, lengths, scale, window, tiles)
    rows = jnp.where(decoding, rows, len(out) + jnp.arange(len(rows)))
    return out.at[rows].set(decoded, mode="drop", unique_indices=True)


def _first_tile(position: Scalar, window: int | None, tiles: Tiles) -> Scalar:
    return div(jnp.maximum(position - window + 1, 0), tiles.context) if window else jnp.int32(0)


def _store(*copies: tuple[Ref, Ref]) -> None:
    plgpu.commit_smem()
    for source, target in copies:
        plgpu.copy_smem_to_gmem(source, target)
    plgpu.wait_smem_to_gmem(0)


def _decode(
    queries: Float[Array, "seqs kv_heads group head_dim"],
    pieces: Array,
    batch: RaggedBatch,
    lengths: Int[Array, " seqs"],
    scale: float,
    window: int | None,
    tiles: Tiles,
) -> Float[Array, "seqs kv_heads group head_dim"]:
    """A block takes one KV head of one sequence, with the head's group of queries as its rows.

    A small batch would leave most of the card idle, so each context is then split among several
    blocks, whose results are merged by their log-sum-exp.
    """
    seqs, kv_heads, group, head_dim = queries.shape
    rows = pl.cdiv(group, 8) * 8  # copies move whole 8-row tiles
    splits = min(pl.cdiv(tiles.decode_blocks, seqs * kv_heads), tiles.max_splits)
    padded = jnp.pad(queries, ((0, 0), (0, 0), (0, rows - group), (0, 0)))

    def body(
        q: Ref, pieces: Ref, page_ids: Ref, page_starts: Ref, lengths: Ref, *rest: Any
    ) -> None:
        out, log_weights, buffers, staged_weights = rest
        seq, head, split = (lax.axis_index(name) for name in ("seq", "head", "split"))
        length = lengths[seq]
        first = _first_tile(length - 1, window, tiles)
        end = div(length + tiles.context - 1, tiles.context)
        share = div(end - first + splits - 1, splits)
        first = jnp.minimum(first + split * share, end)

        live_rows = buffers.queries.at[pl.ds(0, rows)]
        buffers.queries[...] = jnp.zeros((ROWS, head_dim), queries.dtype)
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(q.at[seq, head], live_rows, buffers.queries_ready)
        result, log_weight = flash(
            buffers,
            Context(pieces, page_ids, page_starts[seq], head, length),
            first,
            jnp.minimum(first + share, end),
            position=length - 1,
            rows_advance=False,
            scale=scale,
            window=window,
            before_first_tile=lambda: plgpu.barrier_wait(buffers.queries_ready),
        )
        buffers.queries[...] = result.astype(queries.dtype)
        staged_weights[...] = log_weight
        here = split, seq, head
        _store((live_rows, out.at[here]), (staged_weights, log_weights.at[here]))

    partial, log_weights = _kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((splits, *padded.shape), queries.dtype),
            jax.ShapeDtypeStruct((splits, seqs, kv_heads, ROWS), jnp.float32),
        ),
        grid=(seqs, splits, kv_heads),
        grid_names=("seq", "split", "head"),
        scratch_types=(buffer_types(pieces, tiles), plgpu.SMEM((ROWS,), jnp.float32)),
    )(padded, pieces, batch.page_ids, batch.page_starts, lengths)
    if splits == 1:
        return partial[0, :, :, :group]
    shares = jax.nn.softmax(log_weights[..., :group, None], axis=0)
    return (partial[..., :group, :] * shares).sum(0).astype(queries.dtype)


def _prefill(
    queries: Queries,
    pieces: Array,
    batch: RaggedBatch,
    scale: float,
    window: int | None,
    tiles: Tiles,
) -> Queries:
    """A block takes one query head of 64 adjacent tokens, and visits each sequence among them.

    So queries are read and written where they lie, whatever the sequences' lengths.
    """
    tokens, kv_heads, group, head_dim = queries.shape
    blocks = pl.cdiv(tokens, ROWS)
    flat = jnp.pad(queries.reshape(tokens, -1), ((0, blocks * ROWS - tokens), (0, 0)))
    edges = jnp.arange(blocks, dtype=jnp.int32) * ROWS
    spans = jnp.stack([batch.sequence_of(edges), batch.sequence_of(edges + ROWS - 1) + 1])
    spans = jnp.minimum(spans, jnp.count_nonzero(batch.query_lens))
    spans = jnp.where(edges < batch.query_lens.sum(), spans, 0)  # blocks of padding visit none
    table = jnp.stack([batch.query_starts, batch.query_lens, batch.context_lens, batch.page_starts])

    def body(
        q: Ref,
        pieces: Ref,
        page_ids: Ref,
        table: Ref,
        spans: Ref,
        out: Ref,
        buffers: Buffers,
        staged: Ref,
    ) -> None:
        # Later tokens see more context; starting with them shortens the tail.
        block, head = blocks - 1 - lax.axis_index("block"), lax.axis_index("head")
        base = block * ROWS
        here = pl.ds(base, ROWS), pl.ds(head * head_dim, head_dim)
        plgpu.copy_gmem_to_smem(q.at[here], buffers.queries, buffers.queries_ready)
        staged[...] = jnp.zeros((ROWS, head_dim), queries.dtype)
        plgpu.barrier_wait(buffers.queries_ready)

        @pl.loop(spans[0, block], spans[1, block])
        def _(seq: Scalar) -> None:
            @pl.when(table[1, seq] > 1)
            def _() -> None:
                first_row = table[0, seq] - base
                end_row = first_row + table[1, seq]
                position = table[2, seq] - end_row  # of row 0, were it in this sequence
                length = position + jnp.minimum(end_row, ROWS)
                result, _ = flash(
                    buffers,
                    Context(pieces, page_ids, table[3, seq], div(head, group), length),
                    _first_tile(position + jnp.maximum(first_row, 0), window, tiles),
                    div(length + tiles.context - 1, tiles.context),
                    position=position,
                    rows_advance=True,
                    scale=scale,
                    window=window,
                )
                row = iota((ROWS, head_dim), 0)
                ours = (row >= first_row) & (row < end_row)
                staged[...] = jnp.where(ours, result.astype(queries.dtype), staged[...])

        _store((staged, out.at[here]))

    out = _kernel(
        body,
        out_type=jax.ShapeDtypeStruct(flat.shape, flat.dtype),
        grid=(blocks, kv_heads * group),
        grid_names=("block", "head"),
        scratch_types=(buffer_types(pieces, tiles), shared_tile((ROWS, head_dim), flat.dtype)),
    )(flat, pieces, batch.page_ids, table, spans)
    return out[:tokens].reshape(queries.shape)
