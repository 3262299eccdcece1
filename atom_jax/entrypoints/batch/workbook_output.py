"""Writing an .xlsx file. Its cells have types, so text that looks like a formula needs no mark."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Row, plain, text_of
from atom_jax.entrypoints.batch.tables import Table

# Excel's limits.
MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1 << 20, 1 << 14, 32_767
_MAX_INTEGER = 10**15  # it keeps 15 digits

# What XML cannot hold, and an underscore that would be read as the start of such an escape.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class CellTooLong(ValueError):
    """openpyxl would cut such a cell short without a word."""


def _stored(cell: Any, number: int, column: str) -> str | float | None:
    """The number, truth value or escaped text that stands for a cell."""
    value = plain(cell)
    is_small = isinstance(value, int | float) and abs(value) < _MAX_INTEGER
    # openpyxl writes 16 digits, and a float may need 17.
    if value is None or (is_small and float(f"{value:.16g}") == value):
        return value
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text_of(value))
    if len(text) > MAX_CHARACTERS:
        raise CellTooLong(
            f"Row {number:,} has {len(text):,} characters in {column!r:.60}, and a workbook's "
            f"cell holds {MAX_CHARACTERS:,}."
        )
    return text


def check_fits(table: Table, num_added: int) -> None:
    """Refuse, before any work, an input that a sheet cannot hold."""
    remedy = "Write .csv, .jsonl or .parquet instead."
    if table.count >= MAX_ROWS or len(table.columns) + num_added > MAX_COLUMNS:
        raise ValueError(f"A sheet holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} cells. {remedy}")
    try:
        for number, row in enumerate(table.rows(table.columns), 1):
            for column, cell in row.items():
                _stored(cell, number, column)
    except CellTooLong as error:
        raise ValueError(f"{error} {remedy}") from None


def write_workbook(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    openpyxl = import_extra("openpyxl", "tables")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")

    def cell_of(value: Any, number: int, column: str) -> Any:
        cell = openpyxl.cell.WriteOnlyCell(sheet, _stored(value, number, column))
        if isinstance(cell.value, str):
            cell.data_type = "s"  # openpyxl takes text that begins with = for a formula
        return cell

    try:
        sheet.append([cell_of(name, 0, name) for name in columns])
        for number, row in enumerate(rows, 1):
            sheet.append([cell_of(row.get(name), number, name) for name in columns])
    finally:
        book.save(path)  # which also deletes openpyxl's temporary copy of the rows
