"""Writing the input's rows beside their answers, a few at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from atom_jax.entrypoints.batch.arrow_output import with_answers, write_parquet
from atom_jax.entrypoints.batch.cells import Added, Row, plain, text_of
from atom_jax.entrypoints.batch.tables import Table
from atom_jax.entrypoints.batch.workbook_output import write_workbook

SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx"

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the full-width forms too
_SIGNED_NUMBER = re.compile(
    r" *+[+-][$€£¥]?[.,]?[0-9]++([.,][0-9]++)*+\.?([eE][+-]?[0-9]++)?( ?[%€])?\s*+"
)
_LINE_ENDS = re.compile("[\x85\u2028\u2029]")  # for some readers, though JSON allows them


def write(
    path: Path,
    suffix: str,
    table: Table | None,
    added: Added,
    answers: Iterator[Row],
    escape_formulas: bool,
) -> int:
    """Write the output, and count the cells escaped. With no `table`, the answers stand alone."""
    rows, columns = answers, list(added)
    if table is not None:
        if suffix == ".parquet":
            write_parquet(path, table, added, answers)
            return 0
        columns = [*table.columns, *added]
        rows = (row | new for row, new in zip(table.rows(table.columns), answers, strict=True))
    if suffix == ".xlsx":
        write_workbook(path, columns, rows)
        return 0
    # A lone surrogate can only have come from an escape, and becomes JSON's.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if suffix in (".json", ".jsonl"):
            _write_json(file, rows, as_list=suffix == ".json")
            return 0
        delimiter = "," if suffix == ".csv" else "\t"
        return _write_delimited(file, columns, rows, delimiter, escape_formulas)


def _write_delimited(
    file: TextIO, columns: Sequence[str], rows: Iterable[Row], delimiter: str, escape_formulas: bool
) -> int:
    writer, escaped = csv.writer(file, delimiter=delimiter), 0
    lines = ([text_of(row.get(name)) for name in columns] for row in rows)
    for cells in itertools.chain([list(columns)], lines):
        for index, cell in enumerate(cells):
            if escape_formulas and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
                cells[index] = "'" + cell  # which a spreadsheet takes for text
                escaped += 1
        writer.writerow(cells)
    return escaped


def _write_json(file: TextIO, rows: Iterable[Row], as_list: bool) -> None:
    file.write("[" * as_list)
    for index, row in enumerate(rows):
        line = json.dumps(plain(row), ensure_ascii=False)
        line = _LINE_ENDS.sub(lambda end: f"\\u{ord(end[0]):04x}", line)
        file.write(f"{',' * (index > 0)}\n{line}" if as_list else f"{line}\n")
    file.write("\n]\n" * as_list)


def joined(data: Any, added: Added, answers: Sequence[Row]) -> Any:
    """A table in memory with the new columns, of the kind that it was."""
    if hasattr(data, "append_column"):
        return with_answers(data, added, answers)
    new = {name: np.fromiter((row[name] for row in answers), object) for name in added}
    if isinstance(data, Mapping):
        arrays = any(isinstance(cells, np.ndarray) for cells in data.values())  # as Ray's are
        return {**data, **{name: c if arrays else c.tolist() for name, c in new.items()}}
    frame = data.assign(**new)
    return frame.astype({name: "Int64" for name, kind in added.items() if kind is int})
