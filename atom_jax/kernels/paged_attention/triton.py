"""The portable backend, for NVIDIA cards from Ampere on: each program is a worker of `visits`.

Triton would feed FP8 to the tensor cores byte by byte. So such pages are read as 16-bit pairs, and
a head is two parts: its even and its odd numbers.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from atom_jax.kernels.backends import multiprocessors
from atom_jax.kernels.paged_attention.alibi import Slopes, alibi_bias
from atom_jax.kernels.paged_attention.columns import columns, within
from atom_jax.kernels.paged_attention.layout import (
    NARROW_ROWS,
    WIDE_HEAD,
    WIDENED,
    Pages,
    Queries,
    RaggedBatch,
    holds_fp8,
    saturated,
)
from atom_jax.kernels.paged_attention.merge import NOTHING, merge, partial_types
from atom_jax.kernels.paged_attention.visits import (
    BEGIN,
    END,
    LENGTH,
    PAGE_START,
    TILE_OFFSET,
    Block,
    plan_visits,
)
from atom_jax.kernels.triton_call import Ref, load, triton_call, widen_fp8

_Softmax = tuple[list[Array], Array, Array]  # a total for each part, the peak and the weight


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the speed but not the result. These fit 99 KiB of shared memory."""

    rows: int = 64
    context: int = 64
    warps: int = 4
    stages: int = 2
    workers_per_multiprocessor: int = 2

    def fitted(self, pages: Pages) -> "Tiles":
        """Wide heads take more registers, so they get smaller tiles. FP8 makes room for more."""
        wide, few_rows = pages.shape[-1] > WIDE_HEAD, self.rows == NARROW_ROWS
        context = self.context * (1 + (few_rows and holds_fp8(pages))) // (1 + wide)
        return dataclasses.replace(
            self, rows=min(self.rows, 32) if wide else self.rows, context=context
        )


NARROW = Tiles(rows=NARROW_ROWS, stages=3, workers_per_multiprocessor=3)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def attend(
    queries: Queries,
    pages: Pages,
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None,
    slopes: Slopes | None = None,
    tiles: Tiles | None = None,
) -> Queries:
    tiles = (tiles or (NARROW if batch.narrow else Tiles())).fitted(pages)
    given_group = queries.shape[2]
    page_size, block = pages.shape[3], Block.fit(tiles.rows, given_group, tokens_in=1)
    queries = block.padded(queries, axis=2)
    tokens, kv_heads, group, head_dim = queries.shape
    head_sets = kv_heads * group // block.heads
    workers = max(multiprocessors() * tiles.workers_per_multiprocessor // head_sets, 1)
    visits = plan_visits(batch, tokens, block, tiles.context, workers, window)
    if fp8 := holds_fp8(pages):
        pages = lax.bitcast_convert_type(pages.reshape(*pages.shape[:-1], -1, 2), jnp.uint16)
    parts, width = 1 + fp8, pages.shape[-1]

    def body(q: Ref, pages: Ref, page_ids: Ref, *rest: Ref) -> None:
        segments, reaches, shares, blocks, slopes, partial, log_weights = rest
        head_set, worker = pl.program_id(0), pl.program_id(1)
        kv_head = lax.div(head_set, group // block.heads)
        begin, end, first_segment, first_block, end_block = (shares[worker, i] for i in range(5))
        row, dims = jnp.arange(block.rows), columns(width)
        row_slopes = None if slopes is None else slopes[head_set, :][:, None]

        def read_head(page: Array, half: int, slot: Array) -> list[Array]:
            head = load(pages.at[page, kv_head, half, slot, dims], within(width))
            return [widen_fp8(head, part) for part in range(parts)] if fp8 else [head]

        def attend_segment(qs: list[Array], segment: Array, state: _Softmax) -> _Softmax:
            reach = reaches[segment, :][:, None]
            offset, page_start, length = (
                segments[segment, column] for column in (TILE_OFFSET, PAGE_START, LENGTH)
            )

            def visit(index: Array, state: _Softmax) -> _Softmax:
                totals, peak, weight = state
                start = (index + offset) * tiles.context
                seen = start + jnp.arange(tiles.context)
                # Past the end the last token is read again, since stale slots may hold NaN.
                read = jnp.minimum(seen, length - 1)
                page = page_ids[page_start + lax.div(read, page_size)][:, None]
                slot = lax.rem(read, page_size)[:, None]
                keys, values = (read_head(page, half, slot) for half in range(2))
                visible = (seen <= reach) & (seen > reach - window) if window else seen <= reach
                products = [_dot(q, part.T) for q, part in zip(qs, keys, strict=True)]
                scores = sum(products[1:], products[0])
                if row_slopes is not None:
                    scores += alibi_bias(row_slopes, seen[None])
                scores = jnp.where(visible, scores * (scale * math.log2(math.e)), -jnp.inf)
                new_peak = jnp.maximum(peak, scores.max(1))
                shrink, probs = jnp.exp2(peak - new_peak), jnp.exp2(scores - new_peak[:, None])
                mores = [_dot(probs.astype(part.dtype), part) for part in values]
                # Zero times another sequence's NaN is NaN, so masking the scores is not enough.
                totals = [
                    jnp.where(reach >= start, total * shrink[:, None] + more, total)
                    for total, more in zip(totals, mores, strict=True)
                ]
                return totals, new_peak, weight * shrink + probs.sum(1)

            first = jnp.maximum(segments[segment, BEGIN], begin)
            return lax.fori_loop(first, jnp.minimum(segments[segment, END], end), visit, state)

        def attend_block(index: Array, segment: Array) -> Array:
            token = (index * block.tokens + lax.rem(row, block.tokens))[:, None]
            head = lax.div(row, block.tokens)[:, None]
            real = (token < tokens) & (head < block.heads)
            qs = [
                load(q.at[token, head_set, head, dims * parts + part], within(width, real))
                for part in range(parts)
            ]
            qs = [saturated(part, WIDENED) for part in qs] if fp8 else qs
            stop = jnp.minimum(blocks[index, 1], end)
            zeros = jnp.zeros(block.rows, jnp.float32)
            segment, (totals, peak, weight) = lax.while_loop(
                lambda loop: segments[loop[0], BEGIN] < stop,
                lambda loop: (loop[0] + 1, attend_segment(qs, *loop)),
                (segment, ([jnp.zeros(qs[0].shape, jnp.float32)] * parts, zeros + NOTHING, zeros)),
            )
            total = jnp.stack(totals, -1).reshape(block.rows, -1) if fp8 else totals[0]
            result = total / jnp.maximum(weight, 1e-30)[:, None]
            partial[worker + index, head_set] = result.astype(partial.dtype)
            log_weights[worker + index, head_set] = peak + jnp.log(weight) * math.log2(math.e)
            return segment

        lax.fori_loop(first_block, end_block, attend_block, first_segment)

    rows = queries.reshape(tokens, head_sets, block.heads, head_dim)
    slots = workers + len(visits.blocks)
    partial, log_weights = triton_call(
        body,
        partial_types(slots, head_sets, block, pl.next_power_of_2(head_dim), queries.dtype),
        name="paged_attention",
        grid=(head_sets, workers),
        warps=tiles.warps,
        stages=tiles.stages,
    )(rows, pages, batch.page_ids, *visits, block.by_row(slopes))
    return merge(partial, log_weights, visits.blocks, block, queries.shape)[:, :, :given_group]
