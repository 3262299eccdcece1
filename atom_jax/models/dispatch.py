"""Expert parallelism by all-to-all: a token goes only to the devices that hold its experts.

A collective's shape is fixed, so each device has room for a set number of tokens from each other
one. Those that do not fit go in a further round. None is dropped.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Rows = Float[Array, "tokens embed"]
Shares = Float[Array, "tokens choices"]
Chosen = Int[Array, "tokens choices"]

_SLACK = 1.25  # a round's room, over what an even choice of experts would need


def _capacity(tokens: int, choices: int, devices: int) -> int:
    """How many of a device's tokens may go to one other device in a round."""
    share_that_goes = 1 - (1 - 1 / devices) ** choices
    return min(math.ceil(_SLACK * share_that_goes * tokens), tokens)


def by_all_to_all(
    own_experts: Callable[[Rows, Shares, Chosen], Rows],
    x: Rows,
    shares: Shares,
    chosen: Chosen,
    experts_a_device: int,
    mesh_axes: tuple[str, ...],
) -> Rows:
    """Under `shard_map`: the sum over the devices of `own_experts`, for this device's tokens."""
    devices = jnp.arange(lax.axis_size(mesh_axes))[:, None]
    capacity = _capacity(len(x), chosen.shape[1], len(devices))
    # By device and token: whether the token goes there, and how many have gone up to it.
    goes = (chosen // experts_a_device == devices[..., None]).any(-1)
    gone = jnp.cumsum(goes, axis=1)

    def exchange(by_device: Array) -> Array:
        return lax.all_to_all(by_device, mesh_axes, split_axis=0, concat_axis=0)

    def add_round(number: Any, total: Rows) -> Rows:
        first = number * capacity
        tokens = jax.vmap(jnp.searchsorted, (0, None))(gone, first + 1 + jnp.arange(capacity))
        arrived = (
            exchange(each.at[tokens].get(mode="fill", fill_value=spare)).reshape(-1, each.shape[1])
            for each, spare in ((x, 0), (shares, 0), (chosen, -1))
        )
        results = exchange(own_experts(*arrived).reshape(*tokens.shape, -1))
        place = gone - 1 - first
        in_this_round = goes & (place >= 0) & (place < capacity)
        return total + jnp.where(in_this_round[..., None], results[devices, place], 0).sum(0)

    total = jnp.zeros(x.shape, jnp.float32)
    if capacity == len(x):
        return add_round(0, total).astype(x.dtype)
    rounds = lax.pmax(-(-gone.max() // capacity), mesh_axes)
    return lax.fori_loop(0, rounds, add_round, total).astype(x.dtype)
