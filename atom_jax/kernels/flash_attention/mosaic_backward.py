"""Flash attention's backward pass on Hopper, as two kernels that need no atomic sums.

The first holds queries, and gives their gradient. On the way it finds each row's log-sum-exp, so
the forward pass need not keep that. The second holds keys and values, and gives theirs.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels import mosaic_call
from atom_jax.kernels.flash_attention.mosaic_pipeline import Pipeline, Products
from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, along_rows, div, iota, rem
from atom_jax.kernels.packing import KeyTiles, Tokens
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD, Queries
from atom_jax.kernels.paged_attention.mosaic_parts import Softmax
from atom_jax.kernels.paged_attention.partials import LOG2_E, sink_score

BLOCK = 2 * ROWS  # the tokens are a multiple of it

ByHead = Float[Array, "heads tokens"]


@jax.jit  # so that it is lowered once for all equal layers
def gradients(
    queries: Queries,
    keys_values: KeysValues,
    out: Queries,
    d_out: Queries,
    tokens: Tokens,
    variant: AttentionVariant,
) -> tuple[Queries, KeysValues, AttentionVariant]:
    """The gradients of the queries, of the keys and values, and of any sinks."""
    # The gradient of a score is its weight times what its value adds, beyond this mean.
    means = (out.astype(jnp.float32) * d_out).sum(-1).reshape(len(out), -1).T
    d_queries, lse = _of_queries(queries, keys_values, d_out, means, tokens, variant)
    d_keys_values = _of_keys(queries, keys_values, d_out, means, lse, tokens, variant)
    if (sinks := variant.sinks) is not None:
        d_sinks = -(jnp.exp2(sink_score(sinks).reshape(-1, 1) - lse) * means).sum(1)
        variant = dataclasses.replace(variant, sinks=d_sinks.reshape(sinks.shape))
    return d_queries, d_keys_values, variant


def _along(axis: int, ref: Ref) -> Array:
    """A number for each row (`axis` 0) or column (1) of a product, broadcast to all of it."""
    vector = plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(vector, (ROWS, ROWS), [axis])


def _masked(
    scores: Products, query: Scalar, key: Scalar, query_axis: int, tables: Ref, window: int | None
) -> Products:
    """`Tokens.see`, for the tiles that start at these tokens. Most pairs of tiles need no mask."""
    positions, seen_until, all_seen_until = tables
    queries, keys, key_axis = pl.ds(query, ROWS), pl.ds(key, ROWS), 1 - query_axis

    def mask(scores: Products) -> Products:
        index = query + iota(scores.shape, query_axis)
        visible = key + iota(scores.shape, key_axis) <= index
        visible &= index < _along(key_axis, seen_until.at[keys])
        if window:
            ahead = _along(query_axis, positions.at[queries]) - _along(key_axis, positions.at[keys])
            visible &= ahead < window
        return jnp.where(visible, scores, -jnp.inf)

    if window:
        return mask(scores)
    is_inside = (key < query) & (query + ROWS <= all_seen_until[div(key, ROWS)])
    return lax.cond(is_inside, lambda scores: scores, mask, scores)


def _mask_tables(tokens: Tokens) -> tuple[Array, ...]:
    return tokens.positions, tokens.seen_until, tokens.seen_until.reshape(-1, ROWS).min(1)


def _through_the_cap(d_scores: Products, capped: Products, variant: AttentionVariant) -> Products:
    return d_scores * (1 - capped * capped) if variant.soft_cap else d_scores


def _launch(body: object, out_type: object, grid: tuple[int, int], pipeline: Pipeline) -> Ref:
    return mosaic_call.kernel(
        body,  # type: ignore[arg-type]
        out_type=out_type,
        grid=grid,
        grid_names=("block", "head"),
        num_threads=pipeline.own[0].shape[0] + 1,
        thread_name="warpgroup",
        scratch_types=(pipeline,),
    )


def _of_queries(
    queries: Queries,
    keys_values: KeysValues,
    d_out: Queries,
    means: ByHead,
    tokens: Tokens,
    variant: AttentionVariant,
) -> tuple[Queries, ByHead]:
    (count, kv_heads, group, dim), dtype = queries.shape, queries.dtype
    consumers = 1 if dim > WIDE_HEAD else 2
    blocks, height = count // (consumers * ROWS), consumers * ROWS

    def query_gradient(q: Ref, kv: Ref, d_out: Ref, means: Ref, sinks: Ref, *rest: Ref) -> None:
        seen, tables, d_q, lse, pipeline = rest
        block, head = blocks - 1 - lax.axis_index("block"), lax.axis_index("head")  # longest first
        first = block * height + lax.axis_index("warpgroup") * ROWS
        rows, tiles = pl.ds(first, ROWS), KeyTiles(*(column[block] for column in seen))
        place = rows, pl.ds(head * dim, dim)

        def sources(step: Scalar) -> list[Ref]:
            keys, column = pl.ds(tiles.nth(step) * ROWS, ROWS), div(head, group) * 2 * dim
            return [kv.at[keys, pl.ds(column + half * dim, dim)] for half in range(2)]

        def consume() -> None:
            mean = mosaic_call.load_by_row(means.at[head, rows])

            def take(
                step: Scalar, tile: list[Ref], qk: Array, dv: Array, state: Softmax
            ) -> Softmax:
                capped = variant.capped(qk)
                scores = _masked(capped, first, tiles.nth(step) * ROWS, 0, tables, variant.window)
                counted, weights = state.update(scores, variant.multiplier)
                d_scores = weights * (dv - along_rows(mean, dv.shape))
                d_scores = _through_the_cap(d_scores, capped, variant).astype(dtype)
                add = pl.run_state(lambda acc: plgpu.wgmma(acc, d_scores, tile[0]))
                earlier = counted.rescaled(state.acc, state.row_max).acc
                return counted._replace(acc=add(plgpu.ACC.init(earlier)))

            empty = Softmax.initial(dim, None if sinks is None else sink_score(sinks[head]))
            state = pipeline.for_tiles(tiles.total, take, empty)
            lse[head, rows] = state.row_max + jnp.log(state.row_sum) * LOG2_E
            pipeline.store([state.result() * variant.scale], [d_q.at[place]])

        pipeline.run(tiles.total, sources, [q.at[place], d_out.at[place]], consume)

    flat = [x.reshape(count, -1) for x in (queries, keys_values, d_out)]
    out_type = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (flat[0], means)]
    pipeline = Pipeline.buffers(consumers, dim, dtype, vectors=0)
    seen = KeyTiles.of(tokens, height, ROWS, variant.window)
    sinks = variant.map_heads(jnp.ravel).sinks
    launch = _launch(query_gradient, out_type, (blocks, kv_heads * group), pipeline)
    d_queries, lse = launch(*flat, means, sinks, seen, _mask_tables(tokens))
    return d_queries.reshape(queries.shape), lse


def _of_keys(
    queries: Queries,
    keys_values: KeysValues,
    d_out: Queries,
    means: ByHead,
    lse: ByHead,
    tokens: Tokens,
    variant: AttentionVariant,
) -> KeysValues:
    (count, kv_heads, group, dim), dtype = queries.shape, queries.dtype
    consumers, width = 1 if dim > WIDE_HEAD else 2, math.gcd(dim, WIDE_HEAD)
    height, parts = consumers * ROWS, dim // width  # a wide head's sums take a block for each part

    def key_gradient(q: Ref, kv: Ref, d_out: Ref, means: Ref, lse: Ref, *rest: Ref) -> None:
        ends, tables, d_kv, pipeline = rest
        block, kv_head = lax.axis_index("block"), div(lax.axis_index("head"), parts)
        first = block * height + lax.axis_index("warpgroup") * ROWS
        rows, part = pl.ds(first, ROWS), rem(lax.axis_index("head"), parts) * width
        steps = div(ends[block] - block * height + ROWS - 1, ROWS) * group

        def first_query(step: Scalar) -> Scalar:
            return block * height + div(step, group) * ROWS

        def sources(step: Scalar) -> list[Ref]:
            head, rows = kv_head * group + rem(step, group), pl.ds(first_query(step), ROWS)
            place = rows, pl.ds(head * dim, dim)
            return [q.at[place], d_out.at[place], lse.at[head, rows], means.at[head, rows]]

        def add_tiles(d_keys: Ref, d_values: Ref) -> list[Array]:
            def take(step: Scalar, tile: list[Ref], kq: Array, vd: Array, _: None) -> None:
                capped, columns = variant.capped(kq), pl.ds(part if parts > 1 else 0, width)
                scores = _masked(capped, first_query(step), first, 1, tables, variant.window)
                weights = jnp.exp2(scores * (variant.multiplier * LOG2_E) - _along(1, tile[2]))
                plgpu.wgmma(d_values, weights.astype(dtype), tile[1].at[:, columns])
                d_scores = _through_the_cap(weights * (vd - _along(1, tile[3])), capped, variant)
                plgpu.wgmma(d_keys, d_scores.astype(dtype), tile[0].at[:, columns])
                plgpu.commit_smem()  # orders our reads before the next fetch's writes
                plgpu.wgmma_wait(0)

            pipeline.for_tiles(steps, take, None)
            return [d_keys[...] * variant.scale, d_values[...]]

        def halves(ref: Ref, start: Scalar | int, size: int) -> list[Ref]:
            return [ref.at[rows, pl.ds((2 * kv_head + h) * dim + start, size)] for h in range(2)]

        def consume() -> None:
            sums = pl.run_scoped(add_tiles, *[plgpu.ACC((ROWS, width), jnp.float32)] * 2)
            pipeline.store(sums, halves(d_kv, part, width))

        pipeline.run(steps, sources, halves(kv, 0, dim), consume)

    ends = tokens.seen_until
    if variant.window:  # a shared key is in the windows of all its group's sequences
        in_reach = jnp.minimum(ends, tokens.indices + variant.window)
        ends = jnp.where(tokens.positions < tokens.prefix_lens, ends, in_reach)
    flat = [x.reshape(count, -1) for x in (queries, keys_values, d_out)]
    out_type = jax.ShapeDtypeStruct(flat[1].shape, dtype)
    pipeline = Pipeline.buffers(consumers, dim, dtype, vectors=2)
    launch = _launch(key_gradient, out_type, (count // height, kv_heads * parts), pipeline)
    d_keys_values = launch(*flat, means, lse, ends.reshape(-1, height).max(1), _mask_tables(tokens))
    return d_keys_values.reshape(keys_values.shape)
