"""Models name their axes; only a table of rules says how they are split."""

from collections.abc import Mapping
from types import MappingProxyType

from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]
Rules = Mapping[str, str | None]

# Split the first matmul of each sublayer by columns and the second by rows.
TENSOR_PARALLEL: Rules = MappingProxyType(
    {
        "vocab": "tensor",
        "kv_heads": "tensor",
        "heads": "tensor",
        "mlp": "tensor",
        "embed": None,
        "head_dim": None,
        "positions": None,
    }
)


def sharding_for(axes: Axes, mesh: Mesh, rules: Rules = TENSOR_PARALLEL) -> NamedSharding:
    """How an array with these logical axes lies on `mesh`. An axis with no rule is replicated."""
    spec = [rules.get(axis) if axis else None for axis in axes]
    if missing := [axis for axis in spec if axis and axis not in mesh.axis_names]:
        raise ValueError(
            f"The rules use the mesh axis {missing[0]!r}, but the mesh has {mesh.axis_names}. "
            "Rename the axis, or pass other rules."
        )
    # `jax.make_mesh` makes explicit axes, under which a row-parallel matmul raises.
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return NamedSharding(automatic, PartitionSpec(*spec))
