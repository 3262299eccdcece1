"""From a request's `lora_request` to a checked copy of its adapter, in the host's memory."""

import itertools
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.checkpoints import peft
from atom_jax.checkpoints.files import ModelFiles
from atom_jax.models import ModelConfig
from atom_jax.models.adapter import Adapter, check_fits
from atom_jax.requests import LoRARequest, RequestAdapter

# None is used again, so that no two adapters' pages are taken for equal.
_numbers = itertools.count(1)


class _Entry(NamedTuple):
    copy: RequestAdapter
    source: Any  # kept, so that no other array can get one of its leaves' `id`s


class AdapterCache:
    """The adapters that were asked for lately. Any thread may use it.

    An adapter is known by its arrays, or by its files' times. So a changed one is a new one,
    whatever its name and `lora_int_id`.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, size: int) -> None:
        self._config, self._dtype, self._size = config, dtype, size
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used first
        self._lock = threading.Lock()

    def get_each(self, given: list[Any]) -> list[RequestAdapter | None]:
        """`get` for one call's requests, during which nothing changes."""
        found = {id(each): each for each in given}
        copies = {key: self.get(each) for key, each in found.items()}
        return [copies[id(each)] for each in given]

    def get(self, given: LoRARequest | Adapter | None) -> RequestAdapter | None:
        if given is None:
            return None
        source = given.lora_path if isinstance(given, LoRARequest) else given
        if not isinstance(given, LoRARequest | Adapter):
            raise TypeError(
                "lora_request must be a LoRARequest(name, id, path), or an Adapter; got "
                f"{given!r:.60}"
            )
        key = _identity(source)
        with self._lock:
            entry = self._entries.pop(key, None) or _Entry(self._copy(source), source)
            self._entries[key] = entry
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return entry.copy

    def _copy(self, source: Any) -> RequestAdapter:
        if isinstance(source, Adapter):
            check_fits(source, self._config)
            adapter = jax.tree.map(np.array, jax.device_get(source))
        else:
            adapter = peft.read_adapter(ModelFiles(source), self._config)
        # Every token meets every slot's factors, if only with zeros, so a NaN would spoil them all.
        largest = float(jnp.finfo(self._dtype).max)
        for name, scale in adapter.scales:
            a, b = (
                np.abs(adapter.weights[name][factor], dtype=np.float32).max() for factor in "ab"
            )
            if not (a <= largest and float(b) * abs(scale) <= largest):
                raise ValueError(
                    f"The adapter's factors of {name} are not finite in {self._dtype}. "
                    "Its training has diverged: use an earlier one."
                )
        return RequestAdapter(next(_numbers), adapter)


def _identity(source: Any) -> Hashable:
    """A value that is equal only as long as the adapter is."""
    if isinstance(source, Adapter):
        leaves, structure = jax.tree.flatten(source)
        can_change = not all(isinstance(leaf, jax.Array) for leaf in leaves)
        return object() if can_change else (structure, *map(id, leaves))
    if (folder := ModelFiles(source).folder) is None:
        return source  # on the Hub
    statuses = [file.stat() for file in sorted(folder.glob("adapter_*"))]
    return folder.resolve(), *((each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)
