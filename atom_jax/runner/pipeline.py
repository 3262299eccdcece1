"""What passes between a pipeline's stages: hidden states forward, and drawn tokens back."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from atom_jax.models.placing import on_devices
from atom_jax.runner.state import Stage
from atom_jax.sampling.draw import LastTokens

_HOP = "atom_jax_hop"


@functools.cache
def _hop(source: NamedSharding, target: NamedSharding) -> tuple[NamedSharding, Callable[..., Any]]:
    """Both meshes as one, with the source's array on top of the target's; and a swap of the two."""
    names = _HOP, *source.mesh.axis_names
    devices = np.stack([source.mesh.devices, target.mesh.devices])  # type: ignore[union-attr]
    mesh = Mesh(devices, names, (AxisType.Auto,) * len(names))
    spec = PartitionSpec((_HOP, *jax.tree.leaves(tuple(source.spec))))
    send = functools.partial(lax.ppermute, axis_name=_HOP, perm=[(0, 1)])
    return NamedSharding(mesh, spec), jax.jit(
        jax.shard_map(send, mesh=mesh, in_specs=spec, out_specs=spec)
    )


def hand_over(array: Array, target: Any) -> Array:
    """Copy to another stage without waiting. At most the first axis is split."""
    source, (rows, *rest) = array.sharding, array.shape
    if source.is_fully_addressable and target.is_fully_addressable:
        return jax.device_put(array, target)
    # Not every backend can `device_put` to another host, but all have collectives.
    both, send = _hop(source, target)
    halves = array, jnp.zeros(array.shape, array.dtype, device=target)
    shards = [shard.data for half in halves for shard in half.addressable_shards]
    stacked = jax.make_array_from_single_device_arrays(
        (2 * rows, *rest), both, shards, dtype=array.dtype
    )
    return on_devices(send(stacked), array.shape, target)


class Feedback:
    """The last stage's tokens after each batch, on their way to the first stage.

    A batch reads the oldest that has its rows' tokens, so it need not wait for the batches between.
    """

    def __init__(self, first: Stage, stages: int, send: Callable[[Array], Array]) -> None:
        self._send, self._in_transit = send, stages - 2
        self._batches = 0
        self._drawn_in = np.zeros(first.last_tokens.shape, np.int64)  # by slot
        self._unsent: collections.deque[LastTokens] = collections.deque()
        self._arrived = collections.deque([first.last_tokens], maxlen=2 * stages)

    def note(self, slots: Int[np.ndarray, " rows"], last_tokens: LastTokens) -> None:
        """The last stage has drawn a batch's tokens, for these slots."""
        self._batches += 1
        self._drawn_in[slots] = self._batches
        self._unsent.append(last_tokens)

    def send_finished(self, but: int | None = None) -> None:
        """Send the tokens of all but the latest batches.

        Between hosts both stages wait for a copy, so it starts only when it should be due.
        """
        while len(self._unsent) > (self._in_transit if but is None else but):
            self._arrived.append(self._send(self._unsent.popleft()))

    def tokens_for(self, slots: Int[np.ndarray, " decodes"]) -> LastTokens:
        """The oldest copy on the first stage that has the last tokens of all these slots."""
        age = self._batches - int(self._drawn_in[slots].max(initial=0))
        self.send_finished(but=age)
        return self._arrived[max(len(self._arrived) - 1 - (age - len(self._unsent)), 0)]
