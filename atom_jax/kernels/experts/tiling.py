"""Sorting the (token, choice) pairs into tiles of one expert each."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from atom_jax.compiling import power_of_two


class Tiling(NamedTuple):
    """The (token, choice) pairs in tiles of one expert each, like vLLM's `moe_align_block_size`.

    There are tiles enough for any choices, so no pair is dropped. The spare ones come last.
    """

    experts: Int[Array, " tiles"]  # the number of experts, for a spare tile
    pairs: Int[Array, "tiles rows"]  # flat indices; the number of pairs, for a spare row


def num_tiles(chosen: Int[Array, "tokens choices"], experts: int, rows: int) -> int:
    """The most tiles that any choices can need."""
    used = min(experts, chosen.size)
    return used + (chosen.size - used) // rows


def tile_pairs(chosen: Int[Array, "tokens choices"], experts: int, rows: int) -> Tiling:
    """Sort the pairs into tiles of this many rows. Choices outside the experts are left out."""
    flat = jnp.where(chosen < 0, experts, chosen).ravel()
    counts = (flat == jnp.arange(experts)[:, None]).sum(1)
    needed = -(-counts // rows)
    ends, tiles = jnp.cumsum(needed), jnp.arange(num_tiles(chosen, experts, rows))
    expert = (ends <= tiles[:, None]).sum(1)
    within = (tiles - (ends - needed)[expert])[:, None] * rows + jnp.arange(rows)
    pairs = jnp.argsort(flat)[(jnp.cumsum(counts) - counts)[expert, None] + within]
    real = (expert < experts)[:, None] & (within < counts[expert, None])
    return Tiling(expert, jnp.where(real, pairs, len(flat)))


def usual_share(chosen: Int[Array, "tokens choices"], experts: int) -> int:
    """How many pairs an expert gets if all are chosen equally, rounded up to a power of two."""
    return power_of_two(-(-chosen.size // experts))


def tile_height(chosen: Int[Array, "tokens choices"], experts: int) -> int:
    """A GPU tile's rows. Twice the even share keeps most experts to one tile, and to one read."""
    return min(max(2 * usual_share(chosen, experts), 16), 128)
