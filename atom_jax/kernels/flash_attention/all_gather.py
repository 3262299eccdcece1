"""All-gather attention: context parallelism in the differentiable pass.

Each device has a run of the tokens. It gathers all the keys and values, which grouped heads make
much smaller than the queries, and attends with its own queries alone. In the gradient, the
all-gather becomes a reduce-scatter.
"""

import functools

import jax.numpy as jnp
from jax import lax

from atom_jax.kernels.backends import Backend
from atom_jax.kernels.flash_attention import xla
from atom_jax.kernels.flash_attention.xla import KeysValues
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries


def attend_all_gathered(
    queries: Queries,
    keys_values: KeysValues,
    packing: Packing,
    variant: AttentionVariant,
    *,
    over: tuple[str, ...],
    backend: str | Backend = "auto",
) -> Queries:
    """`flash_attention` under `shard_map`, for tokens that are split `over` these mesh axes.

    Later queries see more keys. So each device swaps the second half of its queries with the device
    that mirrors it, and all have about the same work. `packing` is that of all the tokens.
    """
    if (name := getattr(backend, "name", backend)) not in ("auto", "xla"):
        raise ValueError(
            f"The {name!r} flash_attention backend cannot run: the context is split among "
            "devices, and only 'xla' takes a part of the queries. Use 'auto'."
        )
    ways, own, half = lax.axis_size(over), lax.axis_index(over), len(queries) // 2
    mirrored = [(device, ways - 1 - device) for device in range(ways)]
    swap = functools.partial(lax.ppermute, axis_name=over, perm=mirrored)
    everything = lax.all_gather(keys_values, over, tiled=True)
    runs = jnp.stack([queries[:half], swap(queries[half:])])
    firsts = half * jnp.stack([2 * own, 2 * (ways - 1 - own) + 1])
    ours, theirs = lax.map(
        lambda run: xla.attend(run[0], everything, packing, variant, first=run[1]), (runs, firsts)
    )
    return jnp.concatenate([ours, swap(theirs)])
