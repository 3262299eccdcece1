"""The kernels' settings that `atom-jax ablate` found best on a GPU, as an engine reads them."""

import dataclasses
import importlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atom_jax.kernels.backends import Backend, Call, Op, Setting, Tuned

_KERNELS = "atom_jax.kernels."


def tiles_as_json(tiles: Any) -> dict[str, Any]:
    """A kernel's `Tiles`, with the module that they belong to."""
    fields = tiles._asdict() if hasattr(tiles, "_asdict") else dataclasses.asdict(tiles)
    return {"module": type(tiles).__module__.removeprefix(_KERNELS), **fields}


def _tiles_from_json(module: str, **fields: float | None) -> Any:
    if not re.fullmatch(r"\w+(\.\w+)*", module):
        raise ValueError(f"{module!r} is no kernel's module")
    if not all(isinstance(value, int | float | None) for value in fields.values()):
        raise ValueError("tiles are numbers")
    return importlib.import_module(_KERNELS + module).Tiles(**fields)


def _setting(op: Op, row: Mapping[str, Any]) -> Setting:
    backend: Backend = {each.name: each for each in op.built_in}[row["backend"]]
    tiles = _tiles_from_json(**row["tiles"]) if row["tiles"] else None
    return Setting(Call(str(row["call"]), int(row["size"])), backend, tiles)


def read_tuning(
    report: str | os.PathLike[str] | Mapping[str, Any], gpu: str, ops: Mapping[str, Op]
) -> dict[str, Tuned]:
    """Each op's best settings, from a report or its file. It must be of this `gpu`."""
    name = "The report" if isinstance(report, Mapping) else os.fspath(report)
    try:
        found = report if isinstance(report, Mapping) else json.loads(Path(report).read_bytes())
        measured_on, by_op = found["card"], dict[str, list[Setting]]()
        for row in found["best"] if measured_on == gpu else ():
            by_op.setdefault(row["op"], []).append(_setting(ops[row["op"]], row))
    except (OSError, ValueError, LookupError, TypeError, ImportError, AttributeError) as error:
        raise ValueError(
            f"{name} cannot serve as kernel_tuning ({type(error).__name__}: {error}). "
            "Pass the unedited JSON of this version's `atom-jax ablate --tune`."
        ) from None
    if measured_on != gpu:
        raise ValueError(
            f"{name} was measured on {measured_on}, and this device is {gpu}. "
            "Run `atom-jax ablate --tune` on this one, or leave out kernel_tuning."
        )
    return {op: Tuned(tuple(settings)) for op, settings in by_op.items()}
