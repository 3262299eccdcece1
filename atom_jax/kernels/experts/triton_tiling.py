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

_MOST_COMPARISONS = 1 << 18  # of pairs with experts, all of which every program makes
_PAIRS_AT_ONCE = 256


def tile_pairs(chosen: Int[Array, "tokens choices"], experts: int, rows: int) -> Tiling:
    """A program lists one expert's pairs. The pairs of spare tiles are left unwritten."""
    count, tiles = chosen.size, tiling.num_tiles(chosen, experts, rows)
    if count * experts > _MOST_COMPARISONS:
        return tiling.tile_pairs(chosen, experts, rows)
    padded, padded_tiles = max(pl.next_power_of_2(count), 16), pl.next_power_of_2(tiles)
    at_once = min(padded, _PAIRS_AT_ONCE)

    def kernel(chosen: Ref, owners: Ref, pairs: Ref) -> None:
        expert, every = own_rows(1), jnp.arange(pl.next_power_of_2(experts))

        def choices(pair: Int[Array, " n"]) -> Int[Array, " n"]:
            return plt.load(chosen.at[pair], mask=pair < count, other=-1)

        def add_counts(step: Array, counts: Array) -> Array:
            choice = choices(step * at_once + jnp.arange(at_once))
            return counts + (every[:, None] == choice[None]).astype(jnp.int32).sum(1)

        counts = lax.fori_loop(0, pl.cdiv(count, at_once), add_counts, jnp.zeros_like(every))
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
