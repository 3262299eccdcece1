"""Ablations of every kernel choice, op by op and end to end. docs/ablations.md is the manual."""

import datetime
import importlib.metadata
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from atom_jax.kernels import OPS
from benchmarks.ablation.attention import Attention
from benchmarks.ablation.end_to_end import Switch, run_end_to_end
from benchmarks.ablation.ops import run_ops
from benchmarks.ablation.plots import plot
from benchmarks.ablation.small_ops import Draw, Linear, RopeCache

__all__ = ["PARTS", "Attention", "Draw", "Linear", "RopeCache", "Switch", "plot", "run"]

PARTS = (*OPS, "end-to-end")


def _commit() -> str | None:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def run(
    parts: Collection[str] = PARTS,
    *,
    tiles: bool = True,
    cases: list[Any] | None = None,
    model: str | None = None,
    switches: dict[str, Switch] | None = None,
) -> dict[str, Any]:
    """A report that `json.dumps` and `plot` take. `cases` and `switches` replace the usual ones."""
    parts = [parts] if isinstance(parts, str) else parts
    if unknown := [part for part in parts if part not in PARTS]:
        raise ValueError(f"Unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}.")
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    report: dict[str, Any] = {
        "date": str(datetime.date.today()),
        "card": jax.devices()[0].device_kind,
        "versions": packages | {"runtime": jax.devices()[0].client.platform_version},
        "commit": _commit(),
    }
    if ops := [part for part in parts if part in OPS]:
        report |= run_ops(ops, tiles=tiles, cases=cases)
    if "end-to-end" in parts:
        report |= run_end_to_end(model, switches)
    return report
