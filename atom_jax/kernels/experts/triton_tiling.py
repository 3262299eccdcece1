"""`tiling.tile_pairs` as one kernel. For a decode step, XLA's sort and sums take six."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int

from atom_jax.kernels.experts import tiling
from atom_jax.kernels.experts.tiling import Tiling
from atom_jax.kernels.triton_call import Ref, own_rows, triton_call

_MOST_PAIRS = 8192  # every program reads them all
_PAIRS_AT_ONCE = 256
_SIDE = 16  # of the table in which pairs are counted, whose column is an expert's last four bits


def tile_pairs(chosen: Int[Array, "tokens choices"], experts: int, rows: int) -> Tiling:
    """A program lists one expert's pairs. The pairs of spare tiles are left unwritten."""
    count, tiles = chosen.size, tiling.num_tiles(chosen, experts, rows)
    if count > _MOST_PAIRS:
        return tiling.tile_pairs(chosen, experts, rows)
    padded, padded_tiles = max(pl.next_power_of_2(count), 16), pl.next_power_of_2(tiles)
    at_once = min(padded, _PAIRS_AT_ONCE)

    def kernel(chosen: Ref, owners: Ref, pairs: Ref) -> None:
        expert, column = own_rows(1).sum(), jnp.arange(_SIDE)
        row = jnp.arange(max(pl.next_power_of_2(experts) // _SIDE, _SIDE))
        every = row[:, None] * _SIDE + column[None]

        def choices(pair: Int[Array, " n"]) -> Int[Array, " n"]:
            return plt.load(chosen.at[pair], mask=pair < count, other=-1)

        def add_counts(step: Array, counts: Array) -> Array:
            """A matmul of one-hot rows and columns saves comparing each pair with each expert."""
            choice = choices(step * at_once + jnp.arange(at_once))
            in_row = (row[:, None] == (choice >> 4)[None]).astype(jnp.float32)
            in_column = ((choice & 15)[:, None] == column[None]).astype(jnp.float32)
            halves = (each.astype(jnp.float16) for each in (in_row, in_column))
            return counts + jnp.dot(*halves, preferred_element_type=jnp.float32)

        counts = jnp.zeros(every.shape, jnp.float32)
        counts = lax.fori_loop(0, pl.cdiv(count, at_once), add_counts, counts).astype(jnp.int32)
        needed = jnp.where(every < experts, lax.div(counts + rows - 1, rows), 0)
        first_tile = jnp.where(every < expert, needed, 0).sum()
        end_tile = jnp.where(every <= expert, needed, 0).sum()

        tile = jnp.arange(padded_tiles)
        is_spare = (tile >= end_tile) & (tile < tiles) & (expert == experts - 1)
        is_ours = (tile >= first_tile) & (tile < end_tile)
        plt.store(owners.at[tile], jnp.where(is_spare, experts, expert), mask=is_ours | is_spare)

        pair = jnp.arange(padded)
        chose_us = (choices(pair) == expert).astype(jnp.int32)
        place = jnp.where(chose_us > 0, first_tile * rows + jnp.cumsum(chose_us) - 1, tiles * rows)
        plt.store(pairs.at[place], pair, mask=chose_us > 0)
        spare = first_tile * rows + chose_us.sum() + jnp.arange(rows)
        plt.store(pairs.at[spare], jnp.full(rows, count), mask=spare < end_tile * rows)

    out_type = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (tiles, tiles * rows)]
    call = triton_call(kernel, out_type, name="tile_pairs", grid=(experts,), warps=8)
    owners, pairs = call(chosen.ravel())
    return Tiling(owners, pairs.reshape(tiles, rows))
