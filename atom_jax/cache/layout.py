"""How layers with different cache specs share one pool, with no part of it set aside for a kind.

Layers with the same window are dealt into *page groups* of about equal size. The pool is one array
for each layer of a group, and every group uses the same arrays. A page of the pool belongs to one
sequence in one group at a time, so what a window frees can go to any other group.

A model whose layers are all alike has one group, and an array for each layer.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from atom_jax.cache.specs import CacheSpec, PagedKV
from atom_jax.sharding import Split

_MOST_GROUPS = 8  # each has a page table, and costs the scheduler as much as the first
_WINDOWS_LONG = 4  # groups are chosen to save the most on a sequence of this many windows


class Place(NamedTuple):
    """Where one layer's pages lie."""

    group: int
    array: int  # among those of its pipeline stage


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """A model's page groups, and the arrays that hold their pages."""

    windows: tuple[int | None, ...]  # by group, those with none first
    places: tuple[Place | None, ...]  # by layer; `None` for one that keeps nothing
    arrays: tuple[tuple[PagedKV, ...], ...]  # by stage
    drafter_arrays: tuple[PagedKV, ...] = ()  # of speculative decoding; the first group's pages

    def bytes_a_token(self, stage: int, dtype: jnp.dtype, split: Split) -> int:
        """What a token takes on each of a stage's devices, while it is in every window."""
        arrays = self.arrays[stage] + self.drafter_arrays
        in_one_group = sum(array.bytes_a_token(dtype, split) for array in arrays)
        return len(self.windows) * in_one_group


def cache_layout(
    specs: Sequence[CacheSpec],
    stages: Sequence[range],
    context_length: int,
    drafter: Sequence[PagedKV] = (),
) -> CacheLayout:
    """The layout in which a long sequence takes the least memory.

    A drafter's layers need a group that frees no page.
    """
    windows = {
        layer: spec.window if spec.window and spec.window < context_length else None
        for layer, spec in enumerate(specs)
        if spec is not None
    }
    counts = collections.Counter(windows.values())
    # With few windowed layers, one group that frees nothing is the smallest.
    candidates = [_deal(specs, stages, dict.fromkeys(windows), group_size=len(specs))]
    for size in range(max(counts.values(), default=0), 0, -1) if any(counts) else ():
        if sum(-(-count // size) for count in counts.values()) <= _MOST_GROUPS:
            candidates.append(_deal(specs, stages, windows, size))
    length = min(context_length, _WINDOWS_LONG * max(filter(None, counts), default=1))

    def size_of_a_sequence(layout: CacheLayout) -> int:
        arrays = (array for stage in (*layout.arrays, drafter) for array in stage)
        tokens = sum(min(length, window or length) for window in layout.windows)
        return tokens * sum(array.num_kv_heads * array.head_dim for array in arrays)

    usable = (
        dataclasses.replace(layout, drafter_arrays=tuple(drafter))
        for layout in candidates
        if not drafter or layout.windows[0] is None
    )
    return min(usable, key=size_of_a_sequence)


def _deal(
    specs: Sequence[CacheSpec],
    stages: Sequence[range],
    windows: dict[int, int | None],
    group_size: int,
) -> CacheLayout:
    """Deal the layers of each window to its groups in turn, so that each stage has some of all."""
    group_windows, group_of = list[int | None](), dict[int, int]()
    for window in sorted(set(windows.values()), key=lambda window: window or 0):
        layers = [layer for layer in windows if windows[layer] == window]
        count = -(-len(layers) // group_size)
        group_of |= {layer: len(group_windows) + at % count for at, layer in enumerate(layers)}
        group_windows += [window] * count

    places: list[Place | None] = [None] * len(specs)
    arrays = []
    for stage in stages:
        # The n-th layer of some shape in each group shares an array with those of the others.
        array_of = dict[tuple[PagedKV, int], int]()
        seen = collections.Counter[tuple[int, PagedKV]]()
        for layer in stage:
            if (spec := specs[layer]) is not None:
                group, shape = group_of[layer], dataclasses.replace(spec, window=None)
                array = array_of.setdefault((shape, seen[group, shape]), len(array_of))
                seen[group, shape] += 1
                places[layer] = Place(group, array)
        arrays.append(tuple(shape for shape, _ in array_of))
    return CacheLayout(tuple(group_windows) or (None,), tuple(places), tuple(arrays))
