"""Ablations of every kernel choice, op by op and end to end. docs/ablations.md is the manual."""

import datetime
import importlib
import json
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from atom_jax.checks import check_counts
from atom_jax.kernels import OPS, TUNABLE
from atom_jax.research.ablation.attention import Attention
from atom_jax.research.ablation.case import Case
from atom_jax.research.ablation.delta_rule import DeltaRule
from atom_jax.research.ablation.end_to_end import (
    GPU_ONLY,
    PORTABLE,
    Switch,
    default_model,
    run_end_to_end,
    scale,
)
from atom_jax.research.ablation.experts import Experts
from atom_jax.research.ablation.flash_attention import FlashAttention
from atom_jax.research.ablation.ops import run_ops
from atom_jax.research.ablation.reports import Report, Row, compare, name_of
from atom_jax.research.ablation.small_ops import Draw, Linear, RopeCache, Routing
from atom_jax.research.ablation.timing import measure_ceilings
from atom_jax.research.ablation.tuning import best_settings, cases_of

__all__ = [
    "PARTS",
    "SWITCHES",
    "Attention",
    "DeltaRule",
    "Draw",
    "Experts",
    "FlashAttention",
    "Linear",
    "RopeCache",
    "Routing",
    "Switch",
    "cases_of",
    "compare",
    "plot",
    "run",
    "tune",
]

PARTS = (*OPS, "end-to-end")
SWITCHES = PORTABLE | GPU_ONLY
_PACKAGES = "atom_jax", "jax", "jaxlib", "flax"


def _commit() -> str | None:
    """The commit of a clone. An installed package may lie inside another project's repository."""
    if not ((root := Path(__file__).parents[3]) / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def run(
    parts: Collection[str] = PARTS,
    *,
    tiles: bool = True,
    repeats: int = 3,
    cases: list[Case] | None = None,
    model: str | None = None,
    switches: dict[str, Switch] | None = None,
    out: str | Path | None = None,
    commit: str | None = None,
) -> Report:
    """Time each variant of the ops and of the engine, and return a report for `plot`.

    Args:
        parts: Names of ops, and "end-to-end".
        tiles: Whether to try other tiles beside each backend's own.
        repeats: The readings of each variant.
        cases, switches: The ops' shapes and the engine's options, in place of the usual ones.
        model: The model that is run end to end, on random weights.
        out: A JSON file. It is rewritten as rows come, so a run that is cut short loses nothing.
        commit: What to record, where this is not a git checkout.

    Example:
        report = ablation.run("attention", cases=[ablation.Attention("few", [(1, 1000)] * 8)])
    """
    check_counts(repeats=repeats)
    parts = [parts] if isinstance(parts, str) else parts
    if unknown := [part for part in parts if part not in PARTS]:
        raise ValueError(f"Unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}.")
    if out is not None and not Path(out).parent.is_dir():
        raise ValueError(f"{Path(out).parent} is not a folder. Create it.")
    packages = {name: importlib.import_module(name).__version__ for name in _PACKAGES}
    report: dict[str, Any] = {
        "date": str(datetime.date.today()),
        "card": jax.devices()[0].device_kind,
        "versions": packages | {"runtime": jax.devices()[0].client.platform_version},
        "commit": commit or _commit(),
    }

    def add(section: str, rows: list[Row]) -> None:
        """A row replaces an earlier one of the same name."""
        latest = {name_of(row): row for row in (*report.get(section, ()), *rows)}
        report[section] = list(latest.values())
        for row in rows:
            cells = (value for value in row.values() if not isinstance(value, dict))
            print(*cells, sep=" | ", flush=True)

    def save() -> None:
        if out is not None:
            Path(out).write_text(json.dumps(report, indent=1) + "\n")

    if ops := [part for part in parts if part in OPS]:
        ceilings = measure_ceilings()
        report["ceilings"] = ceilings._asdict()
        for rows in run_ops(ops, ceilings, tiles=tiles, cases=cases, repeats=repeats):
            add("ops", rows)
            report["best"] = best_settings(report["ops"])
            save()
    if "end-to-end" in parts:
        report |= {"model": model or default_model(), "scale": scale()}
        for row in run_end_to_end(report["model"], switches, repeats):
            add("end_to_end", [row])
            save()
    return report


def tune(
    model: str,
    parts: Collection[str] = TUNABLE,
    *,
    repeats: int = 3,
    out: str | Path | None = None,
    commit: str | None = None,
    **options: Any,
) -> Report:
    """Sweep the tiles at the shapes of a model's engine, and return a report for `kernel_tuning`.

    Args:
        model: A Hub id or a folder. Its weights are not read.
        parts: The ops to tune.
        repeats, out, commit: As for `run`.
        **options: Those of `LLM`, such as `quantization` or `max_num_seqs`.

    Example:
        llm = atom_jax.LLM(model, kernel_tuning=ablation.tune(model, out="tuned.json"))
    """
    if repeats == 1:
        raise ValueError("Tuning tells a gain from noise by repeats, so it needs at least 2.")
    parts = [parts] if isinstance(parts, str) else parts
    if untunable := [part for part in parts if part not in TUNABLE]:
        raise ValueError(f"{untunable[0]!r} cannot be tuned; choose from {', '.join(TUNABLE)}.")
    cases = [case for case in cases_of(model, **options) if case.op in parts]
    if not cases:
        raise ValueError(f"{model} never runs {' or '.join(parts)}. Tune another op.")
    return run(parts, cases=cases, repeats=repeats, out=out, commit=commit)


def plot(report: Any) -> dict[str, Any]:
    """A figure for each op, a roofline, and one for the workloads. It needs the `plots` extra."""
    from atom_jax.research.ablation import plots, reports

    return plots.plot(reports.read(report))
