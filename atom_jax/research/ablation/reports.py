"""Reading reports, and comparing two of them."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from atom_jax import display

Report = dict[str, Any]
Row = dict[str, Any]

_NAMES = "op", "shape", "variant", "switch", "workload"


def name_of(row: Row) -> str:
    """What was measured. No two rows of a report have the same."""
    return " | ".join(row[key] for key in _NAMES if key in row)


def rows_of(report: Report) -> list[Row]:
    return [*report.get("ops", ()), *report.get("end_to_end", ())]


def read(report: Report | str | os.PathLike[str]) -> Report:
    """A report, or the one in that file."""
    try:
        found = report if isinstance(report, dict) else json.loads(Path(report).read_bytes())
    except ValueError as error:
        raise ValueError(f"{report} is no JSON: {error}. Pass a file of atom-jax ablate.") from None
    if not isinstance(found, dict) or not rows_of(found):
        name = "This report" if isinstance(report, dict) else report
        raise ValueError(f"{name} has no measurements. Pass a report of atom-jax ablate.")
    return found


class Change(NamedTuple):
    """One measurement in two reports."""

    name: str
    speedup: float  # of the medians; above 1, the second report is faster
    is_clear: bool  # whether each has several readings, and their ranges do not meet


class Comparison(list[Change]):
    """A list that prints, and that a notebook shows, as a table."""

    unmatched: tuple[str, ...] = ()  # the measurements that only one of the reports has

    def _cells(self) -> list[tuple[str, str, str]]:
        cells = [(c.name, f"{c.speedup:.3f}x", "" if c.is_clear else "unclear") for c in self]
        return cells + [(name, "", "only one") for name in self.unmatched]

    def __str__(self) -> str:
        return "\n".join(f"{ratio:>9} {note:8} {name}" for name, ratio, note in self._cells())

    def _repr_html_(self) -> str:
        return display.table("", ("Measurement", "Speed-up", ""), self._cells())


def _speeds(report: Report) -> dict[str, tuple[float, list[float]]]:
    """Each measurement's median and readings, such that more is faster."""
    found = {}
    for row in (row for row in rows_of(report) if "failure" not in row):
        figure, power = (row["us"], -1) if "us" in row else (row["tokens_per_s"], 1)
        found[name_of(row)] = figure**power, [each**power for each in row.get("readings", [figure])]
    return found


def compare(before: Any, after: Any) -> Comparison:
    """How much faster each measurement is in the second of two reports, or of their files."""
    reports = read(before), read(after)
    models = [report["model"] for report in reports if "model" in report]
    if len(set(models)) > 1:
        raise ValueError(f"The reports are of different models, {' and '.join(models)}.")
    try:
        old, new = map(_speeds, reports)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"A row is not as atom-jax ablate writes it ({error}). Pass the reports unedited."
        ) from None
    changes = Comparison()
    changes.unmatched = tuple(sorted(old.keys() ^ new.keys()))
    for name in (name for name in old if name in new):
        (first, firsts), (second, seconds) = old[name], new[name]
        are_apart = max(firsts) < min(seconds) or max(seconds) < min(firsts)
        changes.append(
            Change(name, second / first, are_apart and min(map(len, (firsts, seconds))) > 1)
        )
    if not changes:
        raise ValueError("The reports have no measurement in common. Run the same parts in both.")
    return changes
