"""The portable backend, for NVIDIA GPUs from Ampere on. Each program is a worker of `work_items`.

Triton would feed FP8 to the tensor cores byte by byte. So such pages are read as 16-bit pairs, and
a head is two parts: its even and its odd numbers. A latent of 576 is also cut, into spans of 512
and 64, so as not to be padded to 1,024.
"""

import dataclasses
from typing import NamedTuple, Unpack

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from atom_jax.kernels.backends import multiprocessors, target_device
from atom_jax.kernels.paged_attention.columns import spans, within
from atom_jax.kernels.paged_attention.layout import (
    NARROW_ROWS,
    WIDE_HEAD,
    WIDENED,
    WIDEST_HEAD,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
    holds_latents,
    saturated,
)
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, LOG2_E, partial_types
from atom_jax.kernels.paged_attention.stripes import Stripes
from atom_jax.kernels.paged_attention.triton_merge import merge
from atom_jax.kernels.paged_attention.variant import AttentionVariant, VariantFields
from atom_jax.kernels.paged_attention.work_items import (
    BlockColumn,
    QueryBlock,
    SegmentColumn,
    Share,
    plan_work,
)
from atom_jax.kernels.triton_call import Ref, load, triton_call, widen_fp8

# Two tiles ahead: Triton gives half the stages to fetching their page ids.
_DEEP_STAGES = 5
_DEEP_BYTES = 227 << 10  # of shared memory, as Hopper has


class _Softmax(NamedTuple):
    """The online softmax's state, in base 2."""

    accs: list[Float[Array, "rows width"]]  # one for each part of each span of a head
    row_max: Float[Array, " rows"]
    row_sum: Float[Array, " rows"]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the speed but not the result. These fit 99 KiB of shared memory."""

    rows: int = 64
    context: int = 64
    warps: int = 4
    stages: int = 2
    workers_per_multiprocessor: int = 2
    deep: bool = True  # whether heads of over 256 take all of a larger shared memory

    def fitted(self, pages: Pages) -> "Tiles":
        """These settings for these pages: smaller tiles for wide heads, and longer ones for FP8."""
        rows, context = self.rows, self.context
        if rows == NARROW_ROWS and holds_fp8(pages):
            context *= 2
        if pages.shape[-1] > WIDE_HEAD:
            rows, context = min(rows, 32), context // 2
        fitted = dataclasses.replace(self, rows=rows, context=context)
        if pages.shape[-1] <= WIDEST_HEAD:
            return fitted
        has_room = target_device().shared_memory_per_block_optin >= _DEEP_BYTES
        if not (self.deep and has_room) or holds_fp8(pages):  # widened, a tile fills the registers
            context = max(context // 2, 16)
            return dataclasses.replace(fitted, context=context, warps=rows // 4, stages=2)
        # One worker fills a multiprocessor, so it must itself keep enough bytes on their way.
        context = min(self.context, 64) // pages.shape[2]
        return Tiles(rows, max(context, 16), 8, _DEEP_STAGES, workers_per_multiprocessor=1)


NARROW = Tiles(rows=NARROW_ROWS, stages=3, workers_per_multiprocessor=3)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def attend(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    tiles: Tiles | None = None,
    **fields: Unpack[VariantFields],
) -> Queries:
    """Paged attention as two Triton kernels. `fields` are those of an `AttentionVariant`."""
    variant = AttentionVariant(**fields)
    given_group, page_size = queries.shape[2], pages.shape[3]
    is_narrow = batch.narrow and given_group <= NARROW_ROWS  # all heads share a latent
    tiles = (tiles or (NARROW if is_narrow else Tiles())).fitted(pages)
    block = QueryBlock.fit(tiles.rows, given_group, token_multiple=1)
    queries = block.pad_group(queries, axis=2)
    tokens, kv_heads, group, head_dim = queries.shape
    head_sets = kv_heads * group // block.heads
    workers = max(multiprocessors() * tiles.workers_per_multiprocessor // head_sets, 1)
    stripes = variant.stripes or Stripes()
    plan = plan_work(batch, tokens, block, tiles.context, workers, variant.window, stripes)
    own_stripe, ways = stripes.own[None] if stripes.over else None, stripes.ways
    if fp8 := holds_fp8(pages):
        pages = lax.bitcast_convert_type(pages.reshape(*pages.shape[:-1], -1, 2), jnp.uint16)
    parts, head_spans = 2 if fp8 else 1, spans(pages.shape[-1], may_pad=head_dim <= WIDEST_HEAD)

    def kernel(q: Ref, pages: Ref, page_ids: Ref, *rest: Ref) -> None:
        segments, last_visibles, shares, blocks, slopes, own_stripe, partial, lse = rest
        head_set, worker = pl.program_id(0), pl.program_id(1)
        kv_head = lax.div(head_set, group // block.heads)
        share = Share(*(shares[worker, column] for column in range(shares.shape[1])))
        row = jnp.arange(block.rows)
        row_slopes = None if slopes is None else slopes[head_set, :][:, None]
        row_variant = dataclasses.replace(variant, slopes=row_slopes)

        def read_head(page: Array, half: int, slot: Array) -> list[Array]:
            stored = [
                load(pages.at[page, kv_head, half, slot, span.columns], within(span.size))
                for span in head_spans
            ]
            return [widen_fp8(each, part) for each in stored for part in (0, 1)] if fp8 else stored

        def attend_segment(qs: list[Array], segment: Array, state: _Softmax) -> _Softmax:
            last_visible = last_visibles[segment, :][:, None]
            tile_offset = segments[segment, SegmentColumn.TILE_OFFSET]
            page_start = segments[segment, SegmentColumn.PAGE_START]
            length = segments[segment, SegmentColumn.LENGTH]
            if variant.window:
                window_start = segments[segment, SegmentColumn.WINDOW_START]

            def attend_item(item: Array, state: _Softmax) -> _Softmax:
                start = (item + tile_offset) * tiles.context
                positions = start + jnp.arange(tiles.context)
                # Slots past the end or behind the window may hold NaN, so a live one is read again.
                read = jnp.minimum(positions, length - 1)
                if variant.window:
                    read = jnp.maximum(read, window_start)
                page = page_ids[page_start + lax.div(read, page_size)][:, None]
                slot = lax.rem(read, page_size)[:, None]
                keys = read_head(page, 0, slot)
                values = keys if holds_latents(pages) else read_head(page, 1, slot)

                if own_stripe is not None:  # `Stripes.positions`; a kernel knows no mesh
                    start, positions = (x * ways + own_stripe[0] for x in (start, positions))
                visible = variant.visible(last_visible, positions)
                products = [_dot(q, part.T) for q, part in zip(qs, keys, strict=True)]
                scores = sum(products[1:], products[0])
                if slopes is not None:
                    scores = row_variant.biased(scores, positions[None])
                scores = variant.capped(scores) * (variant.multiplier * LOG2_E)
                scores = jnp.where(visible, scores, -jnp.inf)

                row_max = jnp.maximum(state.row_max, scores.max(1))
                rescale = jnp.exp2(state.row_max - row_max)
                probs = jnp.exp2(scores - row_max[:, None])
                weighted = [_dot(probs.astype(part.dtype), part) for part in values]
                # Zero times another sequence's NaN is NaN, so masking the scores is not enough.
                accs = [
                    jnp.where(last_visible >= start, acc * rescale[:, None] + more, acc)
                    for acc, more in zip(state.accs, weighted, strict=True)
                ]
                return _Softmax(accs, row_max, state.row_sum * rescale + probs.sum(1))

            first = jnp.maximum(segments[segment, SegmentColumn.FIRST_ITEM], share.first_item)
            end = jnp.minimum(segments[segment, SegmentColumn.END_ITEM], share.end_item)
            return lax.fori_loop(first, end, attend_item, state)

        def attend_block(index: Array, segment: Array) -> Array:
            token = (index * block.tokens + lax.rem(row, block.tokens))[:, None]
            head = lax.div(row, block.tokens)[:, None]
            real = (token < tokens) & (head < block.heads)
            qs = [
                load(
                    q.at[token, head_set, head, span.columns * parts + part],
                    within(span.size, real),
                )
                for span in head_spans
                for part in range(parts)
            ]
            qs = [saturated(part, WIDENED) for part in qs] if fp8 else qs
            end = jnp.minimum(blocks[index, BlockColumn.END_ITEM], share.end_item)

            def has_items(carry: tuple[Array, _Softmax]) -> Array:
                segment, _ = carry
                return segments[segment, SegmentColumn.FIRST_ITEM] < end

            def next_segment(carry: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
                segment, state = carry
                return segment + 1, attend_segment(qs, segment, state)

            zeros = jnp.zeros(block.rows, jnp.float32)
            accs = [jnp.zeros(part.shape, jnp.float32) for part in qs]
            empty = _Softmax(accs, row_max=zeros + EMPTY_MAX, row_sum=zeros)
            segment, state = lax.while_loop(has_items, next_segment, (segment, empty))
            for at, span in enumerate(head_spans):
                accs = state.accs[at * parts : (at + 1) * parts]
                acc = jnp.stack(accs, -1).reshape(block.rows, -1) if fp8 else accs[0]
                result = acc / jnp.maximum(state.row_sum, 1e-30)[:, None]
                place = pl.ds(span.start * parts, span.padded * parts)
                partial[worker + index, head_set, :, place] = result.astype(partial.dtype)
            lse[worker + index, head_set] = state.row_max + jnp.log(state.row_sum) * LOG2_E
            return segment

        lax.fori_loop(share.first_block, share.end_block, attend_block, share.first_segment)

    rows = queries.reshape(tokens, head_sets, block.heads, head_dim)
    slots, width = workers + len(plan.blocks), parts * sum(span.padded for span in head_spans)
    partial, lse = triton_call(
        kernel,
        partial_types(slots, head_sets, block, width, queries.dtype),
        name="paged_attention",
        grid=(head_sets, workers),
        warps=tiles.warps,
        stages=tiles.stages,
    )(rows, pages, batch.page_ids, *plan, block.by_row(variant.slopes), own_stripe)
    sinks, wanted = (
        stripes.own_sinks(variant.sinks),
        jnp.s_[:, :, :given_group, : variant.value_dim],
    )
    merged = merge(partial, lse, plan.blocks, block, queries.shape, sinks, bool(stripes.over))
    return stripes.merge(*(x[wanted] for x in merged)) if stripes.over else merged[0][wanted]
