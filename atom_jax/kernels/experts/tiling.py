"""Sorting the (token, choice) pairs into tiles of one expert each."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Tiling(NamedTuple):
    """The (token, choice) pairs in tiles of one expert each, like vLLM's `moe_align_block_size`.

    There are tiles enough for any choices, so no pair is dropped. The spare ones come last.
    """

    experts: Int[Array, " tiles"]  # the number of experts, for a spare tile
    pairs: Int[Array, "tiles rows"]  # flat indices; the number of pairs, for a spare row


def tile_pairs(chosen: Int[Array, "tokens choices"], experts: int, rows: int) -> Tiling:
    flat, used = chosen.ravel(), min(experts, chosen.size)
    flat = jnp.where(flat < 0, experts, flat)
    counts = (flat == jnp.arange(experts)[:, None]).sum(1)
    needed = -(-counts // rows)
    ends, tiles = jnp.cumsum(needed), jnp.arange(used + (len(flat) - used) // rows)
    expert = (ends <= tiles[:, None]).sum(1)
    within = (tiles - (ends - needed)[expert])[:, None] * rows + jnp.arange(rows)
    pairs = jnp.argsort(flat)[(jnp.cumsum(counts) - counts)[expert, None] + within]
    real = (expert < experts)[:, None] & (within < counts[expert, None])
    return Tiling(expert, jnp.where(real, pairs, len(flat)))


def usual_share(chosen: Int[Array, "tokens choices"], experts: int) -> int:
    """How many pairs an expert gets if all are chosen equally, rounded up to a power of two."""
    return 1 << (-(-chosen.size // experts) - 1).bit_length()
