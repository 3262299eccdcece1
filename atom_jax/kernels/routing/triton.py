"""The Triton backend of `routing`: one kernel, with a warp for each token. XLA takes five."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from atom_jax.kernels.routing.xla import Routes, Scores
from atom_jax.kernels.triton_call import Ref, load, own_rows, triton_call

_LOWEST = -(2**31)


def choose_experts(scores: Scores, *, count: int, renormalise: bool) -> Routes:
    tokens, experts = scores.shape
    padded = max(pl.next_power_of_2(experts), 32)

    def kernel(scores: Ref, shares: Ref, chosen: Ref) -> None:
        token, expert = own_rows(1), jnp.arange(padded)
        is_real = expert < experts
        ours = load(scores.at[token, expert], is_real).astype(jnp.float32)
        # Integers in the scores' order, since a warp finds their maximum in one instruction.
        bits = lax.bitcast_convert_type(jnp.where(ours == ours, ours, 0.0), jnp.int32)
        left = jnp.where(is_real, jnp.where(bits < 0, _LOWEST - bits, bits), _LOWEST)
        rank = jnp.full(padded, count)
        for place in range(count):
            is_next = expert == jnp.where(left == left.max(), expert, padded).min()
            rank, left = jnp.where(is_next, place, rank), jnp.where(is_next, _LOWEST, left)

        is_chosen = rank < count
        counted = jnp.where(is_chosen if renormalise else is_real, ours, -jnp.inf)
        odds = jnp.exp(counted - counted.max())
        plt.store(shares.at[token, rank], (odds / odds.sum()).astype(shares.dtype), mask=is_chosen)
        plt.store(chosen.at[token, rank], expert, mask=is_chosen)

    out_type = [jax.ShapeDtypeStruct((tokens, count), each) for each in (scores.dtype, jnp.int32)]
    shares, chosen = triton_call(kernel, out_type, name="routing", grid=(tokens,), warps=1)(scores)
    return shares, chosen
