"""The adapters on a runner's devices: `max_loras` slots, side by side in each factor."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from atom_jax.models.adapter import LayerFactors, sites_of
from atom_jax.models.layers.linear import NO_ADAPTER, LowRank
from atom_jax.requests import RequestAdapter
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.state import Stage, Zeros
from atom_jax.scheduler import Admission, Plan


def table_shapes(spec: RunnerSpec, stage: int, layout: Any) -> dict[int, LayerFactors]:
    """The shapes and shardings of a stage's factors, by layer."""
    tables: dict[int, LayerFactors] = {}
    for site in sites_of(spec.graph) if spec.max_loras else ():
        if max(site.layer, 0) in spec.layout.stages[stage]:
            width = spec.max_loras * len(site.modules) * spec.lora_rank
            *outputs, inputs = site.axes
            a = (width, site.inputs), layout.sharding(None, inputs)
            b = (*site.rows.shape, width), layout.sharding(*outputs)
            arrays: Any = [
                jax.ShapeDtypeStruct(s, spec.dtype, sharding=where) for s, where in (a, b)
            ]
            tables.setdefault(site.layer, {})[site.path] = LowRank(*arrays)
    return tables


class AdapterSlots:
    """Brings each step's adapters on to the devices, in place of the least recently used."""

    def __init__(self, spec: RunnerSpec, stages: Sequence[Stage], zeros: Zeros) -> None:
        self._spec = spec
        shapes = [table_shapes(spec, index, stage.layout) for index, stage in enumerate(stages)]
        self.tables = jax.tree.map(lambda x: zeros(x.shape, x.dtype, x.sharding), shapes)
        self._of_sequence: list[RequestAdapter | None] = [None] * spec.max_num_seqs
        self._slots: dict[int, int] = {}  # by the adapter's id; the least recently used first

    def admit(self, admitted: Sequence[Admission]) -> None:
        for admission in admitted:
            self._of_sequence[admission.slot] = admission.request.adapter

    def slots_for(self, plan: Plan) -> list[int]:
        """The slot of each row's adapter. The scheduler runs no more than there are slots."""
        adapters = [self._of_sequence[slot] for slot in plan.slots.tolist()]
        needed = {adapter.id: adapter for adapter in adapters if adapter is not None}
        for number in needed.keys() & self._slots.keys():
            self._slots[number] = self._slots.pop(number)
        for number in needed.keys() - self._slots.keys():
            is_full = len(self._slots) == self._spec.max_loras
            slot = self._slots.pop(next(iter(self._slots))) if is_full else len(self._slots)
            self._write(slot, needed[number])
            self._slots[number] = slot
        return [NO_ADAPTER if adapter is None else self._slots[adapter.id] for adapter in adapters]

    def _write(self, slot: int, adapter: RequestAdapter) -> None:
        spec, sites = self._spec, {site[:2]: site for site in sites_of(self._spec.graph)}
        for tables in self.tables:
            for layer, held in tables.items():
                new = {
                    path: sites[layer, path].stack(adapter.value, spec.lora_rank, spec.dtype)
                    for path in held
                }
                shardings = tuple(each.sharding for each in jax.tree.leaves(held))
                tables[layer] = _with_slot(held, new, np.int32(slot), shardings)


@functools.partial(jax.jit, donate_argnames="held", static_argnames="shardings")
def _with_slot(
    held: LayerFactors, new: LayerFactors, slot: Int[Array, ""], shardings: tuple[Any, ...]
) -> LayerFactors:
    def write(table: LowRank, factors: LowRank) -> LowRank:
        first = slot * len(factors.a)
        return LowRank(
            lax.dynamic_update_slice_in_dim(table.a, factors.a, first, axis=0),
            lax.dynamic_update_slice_in_dim(table.b, factors.b, first, axis=-1),
        )

    leaves, tree = jax.tree.flatten({path: write(held[path], new[path]) for path in held})
    return jax.tree.unflatten(tree, map(lax.with_sharding_constraint, leaves, shardings))
