"""The Hopper kernel that merges the stream kernel's partial results, 8 rows to a thread block."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from atom_jax.kernels import mosaic_call
from atom_jax.kernels.mosaic_call import Ref, Scalar, along_rows, div, rem, shared_tile
from atom_jax.kernels.mosaic_rows import FEWEST, row_layout
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, sink_score
from atom_jax.kernels.paged_attention.variant import PerHead
from atom_jax.kernels.paged_attention.work_items import BlockColumn, QueryBlock

_MOST_AT_ONCE = 12  # slots whose loads are in flight together

_State = tuple[Array, Array, Array]  # the online softmax's accumulator, row maximum and row sum


def merge(
    partial: Float[Array, "slots head_sets rows head_dim"],
    lse: Float[Array, "slots head_sets rows"],
    blocks: Int[Array, "blocks 4"],
    block: QueryBlock,
    shape: tuple[int, ...],
    sinks: PerHead | None,
) -> Queries:
    """Combine the partial results into an array of `shape`.

    Sinks are counted here, so that each counts once however many workers share its row.
    """
    (tokens, *_, head_dim), head_sets = shape, partial.shape[1]
    heads = head_sets * block.heads
    layout = row_layout(math.gcd(head_dim, 32))
    at_once = min(len(partial) // len(blocks) + 1, _MOST_AT_ONCE)
    # Eight adjacent rows are eight tokens of one head, or eight heads of a block's one token.
    one_token = block.tokens == 1
    groups_a_head = 1 if one_token else pl.cdiv(min(tokens, block.tokens), FEWEST)
    groups = block.heads // FEWEST if one_token else block.heads * groups_a_head
    padded = tokens if one_token else pl.cdiv(tokens, FEWEST) * FEWEST

    def merge(partial: Ref, lse: Ref, blocks: Ref, sinks: Ref, out: Ref, results: Ref) -> None:
        index, head_set, group = map(lax.axis_index, ("block", "head_set", "group"))
        head, offset = div(group, groups_a_head), rem(group, groups_a_head) * FEWEST
        token = index * block.tokens + offset
        rows = pl.ds(group * FEWEST if one_token else head * block.tokens + offset, FEWEST)
        mosaic_call.wait_for_inputs()
        first_slot = blocks[index, BlockColumn.FIRST_WORKER] + index
        end_slot = blocks[index, BlockColumn.END_WORKER] + index

        def by_row(ref: Ref) -> Float[Array, " rows"]:
            return plgpu.load(ref, layout=layout.reduce(1), optimized=False)

        def add_slots(step: Scalar, state: _State) -> _State:
            acc, row_max, row_sum = state
            logs, values = [], []
            for slot in (first_slot + step * at_once + i for i in range(at_once)):
                at = lax.min(slot, end_slot - 1), head_set, rows  # a repeat gets no weight
                logs.append(by_row(lse.at[at]) + lax.select(slot < end_slot, 0.0, -jnp.inf))
                values.append(plgpu.load(partial.at[at], layout=layout, optimized=False))
            new_max = functools.reduce(jnp.maximum, logs, row_max)
            rescale = jnp.exp2(row_max - new_max)
            acc, row_sum = acc * along_rows(rescale, acc.shape), row_sum * rescale
            for log, value in zip(logs, values, strict=True):
                weight = jnp.exp2(log - new_max)
                acc += value.astype(jnp.float32) * along_rows(weight, acc.shape)
                row_sum += weight
            return acc, new_max, row_sum

        @pl.when(token < padded)
        def _() -> None:
            acc = plgpu.layout_cast(jnp.zeros((FEWEST, head_dim), jnp.float32), layout)
            zeros = plgpu.layout_cast(jnp.zeros(FEWEST, jnp.float32), layout.reduce(1))
            if sinks is None:
                state = acc, zeros + EMPTY_MAX, zeros
            else:
                state = acc, sink_score(by_row(sinks.at[head_set, rows])), zeros + 1
            steps = div(end_slot - first_slot + at_once - 1, at_once)
            acc, _, row_sum = lax.fori_loop(0, steps, add_slots, state)
            result = acc * along_rows(1 / jnp.maximum(row_sum, 1e-30), acc.shape)
            results[...] = result.astype(out.dtype)
            plgpu.commit_smem()
            if one_token:
                target = out.at[pl.ds(token * heads + head_set * block.heads + rows.start, FEWEST)]
            else:
                first_column = (head_set * block.heads + head) * head_dim
                target = out.at[pl.ds(token, FEWEST), pl.ds(first_column, head_dim)]
            plgpu.copy_smem_to_gmem(results, target)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    flat = (tokens * heads, head_dim) if one_token else (padded, heads * head_dim)
    merged = mosaic_call.kernel(
        merge,
        out_type=jax.ShapeDtypeStruct(flat, partial.dtype),
        grid=(len(blocks), head_sets, groups),
        grid_names=("block", "head_set", "group"),
        scratch_types=(shared_tile((FEWEST, head_dim), partial.dtype),),
    )(partial, lse, blocks, block.by_row(sinks))
    return merged.reshape(padded, *shape[1:])[:tokens]
