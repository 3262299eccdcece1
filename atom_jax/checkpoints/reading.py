"""From a Hugging Face checkpoint's tensors, plain or quantised, to our weights on their devices."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from atom_jax.checkpoints import formats
from atom_jax.checkpoints.formats.base import PackedTensor, Settings
from atom_jax.checkpoints.shards import read_shard, read_whole, turned
from atom_jax.checkpoints.tensors import HEAD_NAMES, StoredTensors
from atom_jax.kernels.quantized import Form, Quantized
from atom_jax.models import ModelConfig, paths, placing
from atom_jax.models.families import FAMILIES
from atom_jax.models.families.base import Source
from atom_jax.models.paths import Path, Shape
from atom_jax.models.quantizing import widen

logger = logging.getLogger("atom_jax")

_ROWS_COMPARED = 4096  # at a time, so that comparing two matrices takes little memory


def resolve_tying(config: ModelConfig, stored: StoredTensors) -> ModelConfig:
    """The config, untied if a tied checkpoint stores a head that differs from the embeddings.

    A tied checkpoint may also store its one matrix under the head's name alone.
    """
    head = next((name for name in HEAD_NAMES if name in stored.entries), None)
    if not config.tied_embeddings or head is None:
        return config
    (name,) = FAMILIES[config.model_type].source(config, ("embed", "tokens"), (0, 0)).tensors
    if name not in stored.entries:
        stored.entries[name] = stored.entries.pop(head)
    elif not _equal(stored.view(name), stored.view(head)):
        logger.warning("The config ties %s to the embeddings, but they differ; using both.", head)
        return dataclasses.replace(config, tied_embeddings=False)
    return config


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    blocks = (slice(row, row + _ROWS_COMPARED) for row in range(0, len(first), _ROWS_COMPARED))
    return all(np.array_equal(first[rows], second[rows]) for rows in blocks)


def _as_stored(shape: Shape, source: Source) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if source.transposed else shape


class Reader:
    """Reads each weight from its stored tensors. All names and shapes are checked before any."""

    def __init__(
        self, config: ModelConfig, stored: StoredTensors, settings: Settings | None
    ) -> None:
        self._config, self._stored = config, stored
        self._layout = paths.layout_of(config.unpadded)
        self._quantizable = paths.quantizable(config.unpadded)
        self._sources: dict[Path, Source] = {}
        self._packed: dict[str, PackedTensor] = {}
        self._orders: dict[Path, np.ndarray] = {}
        self.forms: dict[Path, Form] = {}
        widened = []
        for path, (shape, _) in self._layout.items():
            source = self._sources[path] = self._source(path, shape)
            for name, its_shape in source.tensors.items():
                if settings and (packed := formats.find_packed(settings, stored, name, its_shape)):
                    self._packed[name] = packed
                else:
                    stored.check(name, _as_stored(its_shape, source))
            if form := self._common_form(path):
                self.forms[path] = form
            elif not self._packed.keys().isdisjoint(source.tensors):
                widened.append(paths.dotted(path))
        if widened:
            self._warn_of_widened(widened)

    def _warn_of_widened(self, widened: list[str]) -> None:
        logger.warning(
            "%d weights, such as %s, are dequantised: their layers take only plain weights, "
            "or they fuse tensors that are quantised in different ways.",
            len(widened),
            widened[0],
        )

    def _source(self, path: Path, shape: Shape) -> Source:
        config, found = self._config.unpadded, self._stored.entries.keys()
        source = FAMILIES[config.model_type].source(config, path, shape)
        if (other := source.instead) is None:
            return source
        # Quantised experts are stored one by one, under names of their format's own.
        is_unstacked = len(other.tensors) > len(source.tensors) and found.isdisjoint(source.tensors)
        return other if is_unstacked or other.tensors.keys() <= found else source

    def _common_form(self, path: Path) -> Form | None:
        """The quantised form that holds all of a weight's tensors, if it can stay quantised."""
        parts = [self._packed[name] for name in self._sources[path].tensors if name in self._packed]
        if path not in self._quantizable or len(parts) < len(self._sources[path].tensors):
            return None
        kinds, groups, types, ordered = map(set, zip(*(part.form for part in parts), strict=True))
        if len(kinds) > 1 or (any(ordered) and not self._share_an_order(path, parts)):
            return None
        scale_dtype = types.pop() if len(types) == 1 else "float32"
        return Form(kinds.pop(), math.lcm(*groups), scale_dtype, any(ordered))

    def _share_an_order(self, path: Path, parts: list[PackedTensor]) -> bool:
        """Whether the tensors agree on one order of the inputs, for each expert."""
        source, (shape, axes) = self._sources[path], self._layout[path]
        orders = np.stack([np.arange(shape[-1]) if p.order is None else p.order for p in parts])
        marks = (np.full((*s[:-1], 1), i) for i, s in enumerate(source.tensors.values()))
        origins = read_whole(source.pieces(*marks), (*shape[:-1], 1), int)
        origins = origins.reshape(shape[0] if axes[0] == "experts" else 1, -1)
        self._orders[path] = orders[origins[:, 0]].astype(np.int32)
        return all((orders[np.unique(each)] == orders[each[0]]).all() for each in origins)

    def _plain(self, name: str, transposed: bool) -> np.ndarray:
        if packed := self._packed.get(name):
            order: Any = None if packed.order is None else packed.order[None]
            return np.asarray(widen(Quantized(*packed.read(), order, packed.form.kind), "float32"))
        return turned(self._stored.view(name)) if transposed else self._stored.view(name)

    def __call__(self, path: Path, wanted: Any) -> Any:
        """The weight at `path`, with the shape, type and sharding of `wanted`."""
        source, (shape, axes) = self._sources[path], self._layout[path]
        has_copies = axes[:1] == ("kv_heads",) and wanted.shape[0] != shape[0]
        uncopied = shape if has_copies else None

        def join(leaf: Any, tensors: Iterable[np.ndarray]) -> jax.Array:
            pieces = source.pieces(*tensors)
            return _from_shards(leaf, lambda index: read_shard(pieces, leaf, index, uncopied))

        def place(leaf: Any, *tensors: Any) -> jax.Array:
            return join(leaf, (placing.regroup(np.asarray(t), leaf) for t in tensors))

        if path not in self.forms:
            return join(wanted, (self._plain(n, source.transposed) for n in source.tensors))
        parts = (self._packed[name].read() for name in source.tensors)
        codes, scales, zeros = jax.tree.map(
            place, (wanted.codes, wanted.scales, wanted.zeros), *parts
        )
        order = wanted.order
        if order is not None:
            order = _from_shards(order, self._orders[path].reshape(order.shape).__getitem__)
        return Quantized(codes, scales, zeros, order, wanted.kind)


def _from_shards(wanted: jax.ShapeDtypeStruct, read: Callable[[Any], np.ndarray]) -> jax.Array:
    """An array on its devices, from a function that reads the shard at an index."""
    shards = {}

    def shard(index: Any) -> np.ndarray:
        if (key := str(index)) not in shards:  # replicas read it once
            shards[key] = read(index)
        return shards[key]

    return jax.make_array_from_callback(wanted.shape, wanted.sharding, shard, wanted.dtype)
