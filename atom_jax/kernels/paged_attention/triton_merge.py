"""The Triton kernel that merges the workers' partial results for each query block."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.columns import columns, within
from atom_jax.kernels.paged_attention.layout import WIDEST_HEAD, Queries
from atom_jax.kernels.paged_attention.partials import EMPTY_MAX, LOG2_E, sink_score
from atom_jax.kernels.paged_attention.variant import PerHead
from atom_jax.kernels.paged_attention.work_items import BlockColumn, QueryBlock
from atom_jax.kernels.triton_call import Ref, load, own_rows, triton_call

_LOADED_AT_ONCE = 64  # rows times slots; fewer past `WIDEST_HEAD`, or registers would spill

_State = tuple[Array, Array, Array]  # the online softmax's accumulator, row maximum and row sum


def merge(
    partial: Float[Array, "slots head_sets rows width"],
    lse: Float[Array, "slots head_sets rows"],
    blocks: Int[Array, "blocks 4"],
    block: QueryBlock,
    shape: tuple[int, ...],
    sinks: PerHead | None,
    with_lse: bool = False,
) -> list[Queries]:
    """Combine the partial results, which may be wider than a head, into an array of `shape`.

    Sinks are counted here, so that each counts once however many workers share its row.
    `with_lse` adds a second array: each row's log-sum-exp, in base e.
    """
    (tokens, *_, head_dim), head_sets = shape, partial.shape[1]
    # Only a batch of less than one block has rows to leave out.
    live_tokens = min(tokens, block.tokens)
    live_rows = block.heads * live_tokens
    loaded = _LOADED_AT_ONCE // pl.cdiv(pl.next_power_of_2(head_dim), WIDEST_HEAD)
    # The fewer the blocks, the more workers share each.
    slots = min(max(pl.next_power_of_2(len(partial) // len(blocks)), 4), loaded)
    at_once = loaded // slots

    def kernel(partial: Ref, lse: Ref, blocks: Ref, sinks: Ref | None, *outs: Ref) -> None:
        index, head_set = pl.program_id(0), pl.program_id(2)
        flat = own_rows(at_once, axis=1)
        head, token = lax.div(flat, live_tokens), lax.rem(flat, live_tokens)
        row = jnp.minimum(head * block.tokens + token, block.rows - 1)
        first_slot = blocks[index, BlockColumn.FIRST_WORKER] + index
        end_slot = blocks[index, BlockColumn.END_WORKER] + index
        dims = columns(head_dim)

        def add_slots(step: Array, state: _State) -> _State:
            acc, row_max, row_sum = state
            slot = (first_slot + step * slots + jnp.arange(slots))[:, None]
            logs = plt.load(lse.at[slot, head_set, row[None]], mask=slot < end_slot, other=-jnp.inf)
            at = slot[..., None], head_set, row[None, :, None], dims[None]
            values = load(partial.at[at], within(head_dim, slot[..., None] < end_slot))
            new_max = jnp.maximum(row_max, logs.max(0))
            rescale, weights = jnp.exp2(row_max - new_max), jnp.exp2(logs - new_max)
            acc = acc * rescale[:, None] + (values * weights[..., None]).sum(0)
            return acc, new_max, row_sum * rescale + weights.sum(0)

        zeros = jnp.zeros(at_once, jnp.float32)
        acc = jnp.zeros((at_once, dims.size), jnp.float32)
        if sinks is None:
            state = acc, zeros + EMPTY_MAX, zeros
        else:
            state = acc, sink_score(sinks[head_set, jnp.minimum(head, block.heads - 1)]), zeros + 1
        steps = lax.div(end_slot - first_slot + slots - 1, slots)
        acc, row_max, row_sum = lax.fori_loop(0, steps, add_slots, state)
        token += index * block.tokens
        is_real = (token < tokens) & (head < block.heads)
        plt.store(
            outs[0].at[token[:, None], head_set, head[:, None], dims],
            (acc / jnp.maximum(row_sum, 1e-30)[:, None]).astype(partial.dtype),
            mask=within(head_dim, is_real[:, None]),
        )
        if with_lse:
            total = row_max / LOG2_E + jnp.log(row_sum)
            plt.store(outs[1].at[token, head_set, head], total, mask=is_real)

    rows = tokens, head_sets, block.heads
    out_types = [jax.ShapeDtypeStruct((*rows, head_dim), partial.dtype)]
    out_types += [jax.ShapeDtypeStruct(rows, jnp.float32)] * with_lse
    grid = len(blocks), pl.cdiv(live_rows, at_once), head_sets
    sinks = None if sinks is None else block.by_head_set(sinks)
    merged = triton_call(kernel, out_types, name="merge", grid=grid)(partial, lse, blocks, sinks)
    return [x.reshape(*shape[:-1], -1) for x in merged]
