"""Which devices hold which replica and which stage of a model."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from atom_jax.config import ParallelOptions
from atom_jax.sharding.rules import Table
from atom_jax.sharding.split import Split


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh with its rules, or one device. An abstract mesh gives sizes, but places nothing."""

    place: Any  # a Mesh, an AbstractMesh or a device
    stage_layers: tuple[int, ...]  # how many each stage holds
    rules: Table = ()

    @property
    def mesh(self) -> Any:
        return self.place if isinstance(self.place, Mesh | AbstractMesh) else None

    @functools.cached_property
    def split(self) -> Split:
        return Split(self.mesh and self.mesh.abstract_mesh, self.rules)

    @property
    def replicas(self) -> int:
        return self.split.ways("replicas")

    @functools.cached_property
    def stages(self) -> list[range]:
        edges = itertools.accumulate(self.stage_layers, initial=0)
        return [range(*pair) for pair in itertools.pairwise(edges)]

    @functools.cached_property
    def devices(self) -> list[Any]:
        return list(self.place.devices.flat) if isinstance(self.place, Mesh) else [self.place]

    @property
    def local_devices(self) -> list[Any]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @functools.cached_property
    def hosts(self) -> list[int]:
        return sorted({device.process_index for device in self.devices})

    @functools.cache  # noqa: B019  (layouts are few and small)
    def part(self, stages: Sequence[int], replica: int | None = None) -> "Layout":
        """The devices of some stages, in one replica or in all."""
        if not isinstance(mesh := self.place, Mesh):
            return self
        devices = mesh.devices
        for axis, wanted in (("layers", stages), ("replicas", [replica])):
            for name in self.split.mesh_axes(axis) if None not in wanted else ():
                devices = devices.take(wanted, mesh.axis_names.index(name))  # type: ignore[arg-type]
        return dataclasses.replace(self, place=Mesh(devices, mesh.axis_names, mesh.axis_types))

    def sharding(self, *axes: str | None) -> Sharding:
        """How an array with these logical axes lies. With none, every device has all of it."""
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(self.place)
        return NamedSharding(self.mesh, self.split.spec(*axes))

    @property
    def options(self) -> ParallelOptions:
        """The options that make this layout again, if it has a mesh."""
        rules = {"cache_heads": None, **dict(self.rules)}
        return ParallelOptions(mesh=self.mesh, rules=rules, pipeline_layers=self.stage_layers)

    def __str__(self) -> str:
        sizes = (self.mesh.shape if self.mesh else {}).items()
        return " x ".join(f"{name} {size}" for name, size in sizes if size > 1) or "one device"
