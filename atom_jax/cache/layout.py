"""How layers with different cache specs share one pool, with no part of it set aside for a kind.

Layers with the same window are dealt into *page groups* of about equal size. The pool is one array
for each layer of a group, and every group uses the same arrays. A page of the pool belongs to one
sequence in one group at a time, so what a window frees can go to any other group.

A model whose layers are all alike has one group, and an array for each layer.

Recurrent layers are dealt to the same arrays. A sequence holds a fixed number of pages for them,
which a page table of their own lists, after those of the groups.

A layer with several caches counts here as that many layers; see `ModelGraph.cache_parts`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from atom_jax.cache.specs import Paged, PagedKV, PartSpec, RecurrentState, SharedKV
from atom_jax.sharding import Split

_MOST_GROUPS = 8  # each has a page table, and costs the scheduler as much as the first
_WINDOWS_LONG = 4  # groups are chosen to save the most on a sequence of this many windows
_STATES_ONLY_HEAD_DIM = 128  # of an array that no layer has keys in


class Place(NamedTuple):
    """Where one layer's pages lie."""

    group: int
    array: int  # among those of its pipeline stage
    first: int = 0  # of a recurrent layer: where its pages begin among a sequence's state pages


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """A model's page groups, and the arrays that hold their pages."""

    windows: tuple[int | None, ...]  # by group, those with none first
    places: tuple[Place | None, ...]  # by layer; `None` for one that keeps nothing
    arrays: tuple[tuple[Paged, ...], ...]  # by stage
    drafter_arrays: tuple[Paged, ...] = ()  # of speculative decoding; the first group's pages
    state_pages: int = 0  # that hold one sequence's recurrent states
    max_pending: int = 0  # tokens that a recurrent state keeps aside until they are verified

    @property
    def num_tables(self) -> int:
        """The page tables: one for each group, and one for any recurrent states."""
        return len(self.windows) + (self.state_pages > 0)

    def bytes_a_token(self, stage: int, dtype: jnp.dtype, split: Split) -> int:
        """What a token takes on each of a stage's devices, while it is in every window."""
        arrays = self.arrays[stage] + self.drafter_arrays
        in_one_group = sum(array.bytes_a_token(dtype, split) for array in arrays)
        return len(self.windows) * in_one_group


def cache_layout(
    specs: Sequence[PartSpec],
    stages: Sequence[range],
    context_length: int,
    drafter: Sequence[Paged] = (),
) -> CacheLayout:
    """The layout in which a long sequence takes the least memory.

    A drafter's layers need a group that frees no page. `with_states` adds the recurrent layers.
    """
    windows = {
        layer: spec.window if spec.window and spec.window < context_length else None
        for layer, spec in enumerate(specs)
        if isinstance(spec, Paged)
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
        return tokens * sum(array.bytes_a_token(jnp.dtype("uint8"), Split()) for array in arrays)

    usable = (
        dataclasses.replace(layout, drafter_arrays=tuple(drafter))
        for layout in candidates
        if not drafter or layout.windows[0] is None
    )
    return min(usable, key=size_of_a_sequence)


def _deal(
    specs: Sequence[PartSpec],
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
        array_of = dict[tuple[Paged, int], int]()
        seen = collections.Counter[tuple[int, Paged]]()
        for layer in stage:
            if isinstance(spec := specs[layer], SharedKV):
                _check_same_stage(layer, spec, stage)
                places[layer] = places[spec.layer]
            elif isinstance(spec, Paged):
                group, shape = group_of[layer], dataclasses.replace(spec, window=None)
                array = array_of.setdefault((shape, seen[group, shape]), len(array_of))
                seen[group, shape] += 1
                places[layer] = Place(group, array)
        arrays.append(tuple(shape for shape, _ in array_of))
    return CacheLayout(tuple(group_windows) or (None,), tuple(places), tuple(arrays))


def _check_same_stage(layer: int, spec: SharedKV, stage: range) -> None:
    if spec.layer not in stage:
        raise ValueError(
            f"Layer {layer} reads the keys and values of layer {spec.layer}, which is in another "
            "pipeline stage. Use tensor_parallel_size, or pipeline_layers that keep them together."
        )


def with_states(
    layout: CacheLayout,
    specs: Sequence[PartSpec],
    stages: Sequence[range],
    *,
    page_size: int,
    dtype: jnp.dtype,
    max_pending: int,
) -> CacheLayout:
    """The layout with places for the recurrent layers, which take a stage's KV arrays in turn."""
    places, arrays, state_pages = list(layout.places), list(layout.arrays), 0
    for index, stage in enumerate(stages):
        states = {at: spec for at in stage if isinstance(spec := specs[at], RecurrentState)}
        if not states:
            continue
        # Only these arrays are split by heads, as a state is.
        if not any(isinstance(array, PagedKV) for array in arrays[index]):
            heads = max(spec.num_heads for spec in states.values())
            arrays[index] += (PagedKV(heads, _STATES_ONLY_HEAD_DIM),)
        used = {at: 0 for at, array in enumerate(arrays[index]) if isinstance(array, PagedKV)}
        for (layer, spec), array in zip(states.items(), itertools.cycle(list(used))):
            places[layer] = Place(len(layout.windows), array, first=used[array])
            page_bytes = page_size * arrays[index][array].bytes_a_token(dtype, Split())
            used[array] += -(-spec.bytes_a_sequence(max_pending) // page_bytes)
        state_pages = max(state_pages, *used.values())
    return dataclasses.replace(
        layout,
        places=tuple(places),
        arrays=tuple(arrays),
        state_pages=state_pages,
        max_pending=max_pending if state_pages else 0,
    )
