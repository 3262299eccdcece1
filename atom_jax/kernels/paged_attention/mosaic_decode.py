"""The Hopper kernel for decodes: head norms, RoPE, the cache write and attention in one launch.

A cluster of blocks takes one KV head of one sequence, and splits its context. The cluster's first
block merges their results. So nothing is planned ahead, and no second kernel follows.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from atom_jax.kernels import mosaic_call, mosaic_rows
from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, div, iota, rem, shared_tile
from atom_jax.kernels.mosaic_rows import (
    BY_ROW,
    FEWEST,
    Partials,
    along_columns,
    load_rows,
    load_vector,
)
from atom_jax.kernels.paged_attention.fused_decode import context_splits
from atom_jax.kernels.paged_attention.layout import Pages, Queries, RaggedBatch
from atom_jax.kernels.paged_attention.mosaic_parts import (
    LiveRows,
    PagedHead,
    TileAddress,
    as_subpages,
    product,
)
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, LOG2_E
from atom_jax.kernels.paged_attention.variant import AttentionVariant
from atom_jax.kernels.rope_cache.xla import Heads

Head = Float[Array, " head_dim"]
_Pieces = list[Float[Array, " _piece"]]  # of a head: the two halves that RoPE turns, and any rest


class Tiles(NamedTuple):
    """Settings that change the speed but not the result."""

    context: int = 64  # tokens that are fetched and multiplied at a time
    stages: int = 2  # tiles in flight
    splits: int | None = None  # of a context; by default as many as fill the GPU


class _Buffers(NamedTuple):
    """A block's shared memory and barriers."""

    queries: Ref
    keys: Ref
    values: Ref
    probs: Ref
    results: Ref
    tile_ready: Ref
    partials: Partials  # the results, and then 64 columns with their log-sum-exp


class _Softmax(NamedTuple):
    """The online softmax's state, in base 2, with a column for each query head."""

    acc: Float[Array, "head_dim heads"]
    head_max: Float[Array, " heads"]
    sums: Float[Array, "tile heads"]  # its rows are added up only at the end


class _Projected(NamedTuple):
    """One KV head's part of `Heads`, in registers. It is loaded early, to hide the wait."""

    heads: list[_Pieces]  # the queries, the key and the value
    gains: list[_Pieces]  # of the queries' norm, and of the key's
    rotation: list[Float[Array, " half"]]  # cosines and sines

    @classmethod
    def load(cls, refs: Heads, token: Scalar, kv_head: Scalar) -> "_Projected":
        *_, count, head_dim = refs.fused.shape
        half = refs.rotation[0].shape[-1] if refs.rotation else head_dim // 2
        edges = sorted({0, half, 2 * half, head_dim})

        def pieces_of(ref: Ref) -> _Pieces:
            return [load_vector(ref.at[start:end]) for start, end in itertools.pairwise(edges)]

        angles = refs.rotation and (refs.rotation[0].at[token], refs.rotation[1].at[token, 1])
        return cls(
            heads=[pieces_of(refs.fused.at[token, kv_head, index]) for index in range(count)],
            gains=[list(map(norm.gain, pieces_of(norm.scale))) for norm in refs.norms or ()],
            rotation=list(map(load_vector, angles or ())),
        )

    def finish(self, refs: Heads) -> list[Head]:
        """The queries and the key after their norms and RoPE, and the value."""
        *turned, value = self.heads
        for index, (low, high, *rest) in enumerate(turned):
            if refs.norms is not None:
                squares = sum(((x * x).sum() for x in rest), (low * low + high * high).sum())
                factor = lax.rsqrt(squares * (1 / refs.fused.shape[-1]) + refs.norms[0].eps)
                with_gains = zip(turned[index], self.gains[index == len(turned) - 1], strict=True)
                low, high, *rest = (piece * factor * gain for piece, gain in with_gains)
            if self.rotation:
                cos, sin = self.rotation
                low, high = low * cos - high * sin, high * cos + low * sin
            turned[index] = [low, high, *rest]
        return [lax.concatenate(head, 0).astype(refs.fused.dtype) for head in (*turned, value)]


def _with_row(rows: Float[Array, "rows head_dim"], index: Scalar | int, row: Head) -> Array:
    indices = plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=BY_ROW)
    return jnp.where(indices == index, along_columns(row, len(rows)), rows)


def _merged(parts: list[Float[Array, "heads head_dim_plus_64"]]) -> Float[Array, "heads head_dim"]:
    """The blocks' results, weighted by their log-sum-exp."""
    logs = [part[:, -ROWS:] for part in parts]
    most = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(each - most) for each in logs]
    share = 1 / functools.reduce(jnp.add, weights)
    strips = []
    for at in range(0, parts[0].shape[1] - ROWS, ROWS):
        terms = (part[:, at : at + ROWS] * each for part, each in zip(parts, weights, strict=True))
        strips.append(functools.reduce(jnp.add, terms) * share)
    return lax.concatenate(strips, 1)


@functools.partial(jax.jit, static_argnames="tiles")  # so that it is lowered once for all layers
def decode(
    heads: Heads,
    pages: Pages,
    slots: Int[Array, " tokens"],
    batch: RaggedBatch,
    variant: AttentionVariant,
    tiles: Tiles = Tiles(),  # noqa: B008
) -> tuple[Queries, Pages]:
    """`rope_cache` and then `paged_attention`, for a batch with one token for each sequence."""
    tokens, kv_heads, given, head_dim = heads.fused.shape
    group, dtype, window, tile = given - 2, heads.fused.dtype, variant.window, tiles.context
    stages = tiles.stages
    height = pl.cdiv(group, FEWEST) * FEWEST
    splits = tiles.splits or context_splits(tokens, kv_heads)
    subpages = jax.new_ref(as_subpages(pages, tile))
    *_, per_page, size, _ = subpages.shape

    def decode_attention(heads: Heads, slots: Ref, batch: RaggedBatch, *rest: Ref) -> None:
        out, buffers = rest
        token, kv_head = lax.axis_index("token"), lax.axis_index("kv_head")
        split = mosaic_rows.split_index(splits)
        mosaic_call.wait_for_inputs()
        length, slot = batch.context_lens[token], slots[token]
        context = PagedHead(subpages, batch.page_ids, batch.page_starts[token], kv_head, length)
        projected = _Projected.load(heads, token, kv_head)

        # This block's share of the tiles.
        window_start = lax.max(length - window, 0) if window else jnp.int32(0)
        skipped = div(window_start, tile)
        count = div(length + tile - 1, tile) - skipped
        first, end = (skipped + div(count * edge, splits) for edge in (split, split + 1))

        def fetch(address: TileAddress, stage: Scalar | int) -> None:
            for half, target in enumerate((buffers.keys, buffers.values)):
                context.fetch(address, half, target.at[stage], buffers.tile_ready.at[stage])

        def insert(key_and_value: list[Head], stage: Scalar) -> None:
            """Put the new key and value into the last tile, and into their page."""
            page, subpage = div(slot, per_page * size), rem(div(slot, size), per_page)
            rows = pl.ds(div(rem(length - 1, tile), FEWEST) * FEWEST, FEWEST)
            for half, target in enumerate((buffers.keys, buffers.values)):
                old = load_rows(target.at[stage, rows])
                target[stage, rows] = _with_row(old, rem(length - 1, FEWEST), key_and_value[half])
                subpages[page, kv_head, half, subpage, rem(slot, size)] = key_and_value[half]

        def attend_tile(key_and_value: list[Head], index: Scalar, state: _Softmax) -> _Softmax:
            stage, start = rem(index - first, stages), index * tile
            upcoming = context.find(index + stages, tile)  # before the wait, which hides it
            plgpu.barrier_wait(buffers.tile_ready.at[stage])
            pl.when((slot >= 0) & (start + tile >= length))(lambda: insert(key_and_value, stage))
            live = LiveRows(length - start, window_start - start if window else None)
            # A last tile that is full takes this too, since it commits the insertion.
            pl.when(live.leave_out_some(tile + 1))(
                lambda: live.zero_the_rest(buffers.values.at[stage])
            )

            scores = product(buffers.keys.at[stage], buffers.queries.transpose((1, 0)))
            position = start + iota(scores.shape, 0)
            visible = position < length
            visible = visible & (position >= window_start) if window else visible
            scores = variant.capped(scores) * (variant.multiplier * LOG2_E)
            scores = jnp.where(visible, scores, -jnp.inf)
            head_max = jnp.maximum(state.head_max, scores.max(0))
            rescale = jnp.exp2(state.head_max - head_max)
            probs = jnp.exp2(scores - along_columns(head_max, tile))

            turned = plgpu.layout_cast(probs.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            buffers.probs.transpose((1, 0))[...] = turned
            plgpu.commit_smem()
            values = buffers.values.at[stage].transpose((1, 0))
            weighted = product(values, buffers.probs.transpose((1, 0)))
            pl.when(index + stages < end)(lambda: fetch(upcoming, stage))
            return _Softmax(
                acc=state.acc * along_columns(rescale, head_dim) + weighted,
                head_max=head_max,
                sums=state.sums * along_columns(rescale, tile) + probs,
            )

        def store(results: Float[Array, "heads head_dim"]) -> None:
            buffers.results[...] = results.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffers.results.at[:group], out.at[token, kv_head])

        def attend() -> None:
            filled = lax.min(first + stages, end)
            addresses = [context.find(first + stage, tile) for stage in range(stages)]
            for stage, address in enumerate(addresses):
                pl.when(first + stage < filled)(functools.partial(fetch, address, stage))
            *queries, key, value = projected.finish(heads)
            rows = plgpu.layout_cast(jnp.zeros((height, head_dim), dtype), BY_ROW)
            for index, query in enumerate(queries):
                rows = _with_row(rows, index, query)
            buffers.queries[...] = rows
            plgpu.commit_smem()

            state = _Softmax(
                plgpu.layout_cast(jnp.zeros((head_dim, height), jnp.float32), WGMMA),
                plgpu.layout_cast(jnp.full(height, EMPTY_MAX, jnp.float32), WGMMA.reduce(0)),
                plgpu.layout_cast(jnp.zeros((tile, height), jnp.float32), WGMMA),
            )
            state = lax.fori_loop(first, end, functools.partial(attend_tile, [key, value]), state)
            total = jnp.maximum(state.sums.sum(0), 1e-30)
            results = state.acc * along_columns(1 / total, head_dim)
            lse = along_columns(state.head_max + jnp.log(total) * LOG2_E, ROWS)
            buffers.partials.write_turned(lax.concatenate([results, lse], 0))
            buffers.partials.combine(lambda parts: store(_merged(parts)), splits)

        def write_zeros() -> None:
            store(plgpu.layout_cast(jnp.zeros((height, head_dim), jnp.float32), BY_ROW))

        lax.cond(length > 0, attend, lambda: pl.when(split == 0)(write_zeros))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    buffers = _Buffers(
        queries=shared_tile((height, head_dim), dtype),
        keys=shared_tile((stages, tile, head_dim), dtype),
        values=shared_tile((stages, tile, head_dim), dtype),
        probs=shared_tile((height, tile), dtype),
        results=plgpu.SMEM((height, head_dim), dtype),
        tile_ready=plgpu.Barrier(num_arrivals=2 * tile // size, num_barriers=stages),
        partials=Partials.buffers(height, head_dim + ROWS, splits, owners=1),
    )
    attended = mosaic_call.kernel(
        decode_attention,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, group, head_dim), dtype),
        grid=(tokens, kv_heads),
        grid_names=("token", "kv_head"),
        scratch_types=(buffers,),
        reduction_bytes=1024,
        **mosaic_rows.cluster_of(splits),
    )(heads, slots, batch)
    return attended, jax.freeze(subpages).reshape(pages.shape)
