"""From a user's sizes or mesh to a `Layout`. What cannot work is refused here, with what can."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from atom_jax.checks import is_count
from atom_jax.config import ParallelOptions
from atom_jax.sharding.layout import Layout
from atom_jax.sharding.rules import MESH_AXES, resolve, with_expert_parallel

# For each logical axis, what a split must divide: its size, and what the user knows it as.
Extents = Mapping[str, tuple[int, str]]


def _shape(options: ParallelOptions) -> dict[str, int]:
    if options.mesh is None:
        sizes = zip(MESH_AXES, options.sizes, strict=True)
        return {name: size for name, size in sizes if size > 1 or name != "context"}
    shape = options.mesh.shape if isinstance(options.mesh, Mesh | AbstractMesh) else options.mesh
    if not isinstance(shape, Mapping) or not all(map(is_count, shape.values())) or not shape:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, or a dict of positive sizes such as "
            f"{{'tensor': 4}}; got {options.mesh!r:.80}"
        )
    return {name: int(size) for name, size in shape.items()}


def _check_division(layout: Layout, extents: Extents) -> None:
    split = layout.split
    for axis, (size, meaning) in extents.items():
        if size % (ways := split.ways(axis)):
            names = split.mesh_axes(axis)
            alike = [n for other, (n, _) in extents.items() if split.mesh_axes(other) == names]
            common = math.gcd(*alike)
            sizes = ", ".join(str(n) for n in range(1, min(common, 256) + 1) if common % n == 0)
            raise ValueError(
                f"A {' x '.join(names)} size of {ways} does not divide the model's {meaning} "
                f"({size}). The sizes that work are {sizes}."
            )


def _check_experts(layout: Layout, extents: Extents) -> None:
    if "experts" not in extents:
        raise ValueError("This model has no experts. Leave out enable_expert_parallel.")
    if layout.split.ways("experts") == 1 and layout.mesh.size > layout.split.ways("layers"):
        raise ValueError(
            "enable_expert_parallel shares the experts among a replica's tensor-parallel devices, "
            "and there is only one. Set tensor_parallel_size, or leave the option out."
        )


def _stage_layers(given: Sequence[int] | None, layers: int, stages: int) -> tuple[int, ...]:
    if stages > max(layers, 1):
        raise ValueError(
            f"A pipeline size of {stages} is above the model's {layers} layers. "
            f"The sizes that work are 1 to {layers}."
        )
    # The last stage also has the head, so the spare layers go to the first ones.
    even = [layers // stages + (stage < layers % stages) for stage in range(stages)]
    if given is not None and (len(given), sum(given)) != (stages, layers):
        raise ValueError(
            f"pipeline_layers={list(given)} must share {layers} layers among a pipeline size of "
            f"{stages}, as {even} does."
        )
    return tuple(map(int, given or even))


def abstract_layout(options: ParallelOptions, layers: int, extents: Extents) -> Layout:
    """The layout that `options` give, as far as it does not depend on the devices at hand."""
    shape = _shape(options)
    # `jax.make_mesh` makes explicit axes, under which a row-parallel matmul raises.
    mesh = AbstractMesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape))
    rules = with_expert_parallel(options.rules, options.enable_expert_parallel)
    layout = Layout(mesh, (layers,), resolve(rules, shape, "experts" in extents))
    if options.enable_expert_parallel:
        _check_experts(layout, extents)
    _check_division(layout, extents)
    stage_layers = _stage_layers(options.pipeline_layers, layers, layout.split.ways("layers"))
    return dataclasses.replace(layout, stage_layers=stage_layers)


def _devices(count: int, wanted: str) -> list[Any]:
    """Equally many from each host, in the hosts' order: the last mesh axis stays inside one."""
    hosts = jax.process_count() if count > 1 else 1
    if count % hosts:
        raise ValueError(
            f"The mesh ({wanted}) has {count} devices, which {hosts} hosts cannot share equally. "
            "Change a size, or pass a mesh of this host's devices."
        )
    ranks = range(hosts) if hosts > 1 else [jax.process_index()]
    found = [d for rank in ranks for d in jax.local_devices(rank)[: count // hosts]]
    if len(found) < count:
        raise ValueError(
            f"The mesh ({wanted}) needs {count} devices, but JAX has {jax.device_count()}. Lower "
            "a size, or add hosts with nnodes. To try it on a CPU, set the environment variables "
            f"JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={count // hosts} before JAX starts."
        )
    return found


def make_layout(options: ParallelOptions, layers: int, extents: Extents) -> Layout:
    layout = abstract_layout(options, layers, extents)
    shape = layout.mesh
    if isinstance(options.mesh, Mesh):
        devices = options.mesh.devices
    elif shape.size == 1 and options.mesh is None and options.rules is None:
        (device,) = jax.device_put(0).devices()  # honours `jax.default_device`
        return dataclasses.replace(layout, place=device)
    else:
        devices = np.array(_devices(shape.size, str(layout))).reshape(shape.axis_sizes)
    layout = dataclasses.replace(layout, place=Mesh(devices, shape.axis_names, shape.axis_types))
    if layout.hosts not in ([jax.process_index()], list(range(jax.process_count()))):
        raise ValueError("A mesh must have devices of every host, or of this host alone.")
    return layout
