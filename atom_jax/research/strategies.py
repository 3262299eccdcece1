"""The strategies that `rank_plans` tries: every mesh of some devices, under each table of rules."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from atom_jax.config import ParallelOptions
from atom_jax.models import ModelConfig, placing
from atom_jax.sharding import RULES, Rules, abstract_layout
from atom_jax.sharding.rules import ALL_TO_ALL, with_expert_parallel

# Each device has its own sequences, and its share of every matrix, which it gathers for use.
_FSDP = {**RULES["megatron"], "embed": "fsdp", "tokens": ("fsdp", "context")}


class Strategy(NamedTuple):
    name: str  # of its rules
    parallel: ParallelOptions


def _built_in(config: ModelConfig, training: bool) -> dict[str, Rules]:
    tables = {**RULES, "fsdp": _FSDP} if training else dict(RULES)
    if config.experts:
        tables |= {f"{name} + experts": with_expert_parallel(tables[name], True) for name in tables}
        tables[ALL_TO_ALL] = with_expert_parallel(ALL_TO_ALL, True)
    return tables


def _own(rules: Any) -> dict[str, Rules]:
    """The user's tables by name, from one table, a list of them, or a dict of them."""
    if isinstance(rules, list | tuple):
        rules = {f"own {number}": table for number, table in enumerate(rules, 1)}
    elif isinstance(rules, Mapping) and not any(isinstance(t, Mapping) for t in rules.values()):
        rules = {"own": rules} if rules else {}
    if not isinstance(rules, Mapping) or not all(isinstance(t, Mapping) for t in rules.values()):
        raise TypeError(
            "A ranking tries the built-in rules anyway. As rules, pass a dict of logical to mesh "
            f"axes, a list of those, or a dict from names to those; got {rules!r:.80}"
        )
    return {str(name): with_expert_parallel(table, None) for name, table in rules.items()}


def _mesh_axes(rules: Rules, training: bool) -> list[str]:
    """The mesh axes that the rules name. Those that split a layer's matmuls come last."""
    names: list[str] = []
    for axis, target in rules.items():
        if target and not (training and axis == "layers"):  # a gradient is one program
            names += target if isinstance(target, tuple | list) else [target]
    if wrong := [name for name in names if not isinstance(name, str | None)]:
        raise TypeError(f"A rule's target must be the name of a mesh axis; got {wrong[0]!r}")
    return sorted(dict.fromkeys(filter(None, names)), key=lambda name: name == "tensor")


def _meshes(names: Sequence[str], devices: int) -> Iterator[dict[str, int]]:
    """Every way to share the devices among these axes."""
    if not names:
        yield from [{}] * (devices == 1)
        return
    for size in range(devices, 0, -1):
        if devices % size == 0:
            yield from ({names[0]: size} | rest for rest in _meshes(names[1:], devices // size))


def strategies(config: ModelConfig, devices: int, rules: Any, training: bool) -> list[Strategy]:
    """The strategies that the model's sizes allow. Of those that split it alike, only the first."""
    found, extents = dict[Any, Strategy](), placing.extents(config)

    def add(name: str, table: Rules) -> None:
        refusals, meshes = [], list(_meshes(_mesh_axes(table, training), devices))
        for mesh in meshes:
            parallel = ParallelOptions(mesh=mesh or {"data": 1}, rules=table)
            try:
                layout = abstract_layout(parallel, len(config.layers), extents)
            except ValueError as refusal:
                refusals.append(str(refusal))
                continue
            sizes = frozenset(axis for axis in mesh.items() if axis[1] > 1)
            found.setdefault((sizes, layout.rules), Strategy(name, parallel))
        if len(refusals) == len(meshes):
            reason = refusals[0] if refusals else "They name no mesh axis."
            raise ValueError(f"No mesh of {devices} devices suits the rules {name!r}. {reason}")

    for name, table in _built_in(config, training).items():
        with contextlib.suppress(ValueError):
            add(name, table)
    for name, table in _own({} if rules is None else rules).items():
        add(name, table)
    return list(found.values())
