"""Ablations of every kernel choice, op by op and end to end. docs/ablations.md is the manual."""

import datetime
import importlib.metadata
import json
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import jax

from atom_jax.kernels import OPS
from benchmarks.ablation.attention import Attention
from benchmarks.ablation.delta_rule import DeltaRule
from benchmarks.ablation.end_to_end import Switch, default_model, run_end_to_end, scale
from benchmarks.ablation.experts import Experts
from benchmarks.ablation.flash_attention import FlashAttention
from benchmarks.ablation.ops import run_ops
from benchmarks.ablation.plots import plot
from benchmarks.ablation.small_ops import Draw, Linear, RopeCache, Routing
from benchmarks.ablation.timing import measure_ceilings

__all__ = [
    "PARTS",
    "Attention",
    "DeltaRule",
    "Draw",
    "Experts",
    "FlashAttention",
    "Linear",
    "RopeCache",
    "Routing",
    "Switch",
    "plot",
    "run",
]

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
    out: str | Path | None = None,
    commit: str | None = None,
) -> dict[str, Any]:
    """A report for `plot`. `cases` and `switches` replace the usual ones.

    `out` is written after every measurement, so a run that is cut short loses nothing.
    """
    parts = [parts] if isinstance(parts, str) else parts
    if unknown := [part for part in parts if part not in PARTS]:
        raise ValueError(f"Unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}.")
    if out is not None and not Path(out).parent.is_dir():
        raise ValueError(f"{Path(out).parent} is not a folder. Create it.")
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    report: dict[str, Any] = {
        "date": str(datetime.date.today()),
        "card": jax.devices()[0].device_kind,
        "versions": packages | {"runtime": jax.devices()[0].client.platform_version},
        "commit": commit or _commit(),
    }

    def record(section: str, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            report.setdefault(section, []).append(row)
            print(*(value for value in row.values() if not isinstance(value, dict)), sep=" | ")
            if out is not None:
                Path(out).write_text(json.dumps(report, indent=1) + "\n")

    if ops := [part for part in parts if part in OPS]:
        ceilings = measure_ceilings()
        report["ceilings"] = ceilings._asdict()
        record("ops", run_ops(ops, ceilings, tiles=tiles, cases=cases))
    if "end-to-end" in parts:
        report |= {"model": model or default_model(), "scale": scale()}
        record("end_to_end", run_end_to_end(model, switches))
    return report
