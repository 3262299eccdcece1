"""Reading a sheet of an Excel workbook."""

import contextlib
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Any

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Unreadable, listed
from atom_jax.entrypoints.batch.headers import (
    HEAD_LINES,
    HeaderTable,
    Line,
    find_header,
    header_below_title,
)
from atom_jax.entrypoints.batch.number_formats import shown

_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")  # how a workbook holds what XML cannot
_CALCULATE_ON_LOAD = re.compile(rb'fullCalcOnLoad="(1|true)"')
# What openpyxl lets through from a damaged file. XML's errors are syntax errors.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    SyntaxError,
    LookupError,
    TypeError,
    ValueError,
)


class Workbook(HeaderTable):
    """The sheet that is named, or the one with the wanted columns. Cells are as they are shown."""

    def __init__(self, path: Path, wanted: Collection[str], sheet: str | None) -> None:
        super().__init__(path)
        with self._open(stored_values=True) as book, zipfile.ZipFile(self.path) as archive:
            sheets = [each.title for each in book.worksheets]
            parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
            self._never_calculated = any(_CALCULATE_ON_LOAD.search(archive.read(p)) for p in parts)
        if sheet is not None and sheet not in sheets:
            raise ValueError(f"{path} has no sheet {sheet!r}. Choose from {listed(sheets)}.")
        if not sheets:
            raise ValueError(f"{path} is empty.")

        names = sheets if sheet is None else [sheet]
        headers = {name: self._header_of(name, wanted) for name in names}
        matches = {name: header.count_names(wanted) for name, header in headers.items()}
        self._sheet = max(names, key=lambda name: (matches[name], headers[name].num_filled))
        alike = [name for name in names if 0 < matches[name] == matches[self._sheet]]
        if len(alike) > 1:
            raise ValueError(f"The sheets {listed(alike)} all have that column. Pass --sheet.")
        self._read_through(headers[self._sheet], wanted)

    @contextlib.contextmanager
    def _open(self, stored_values: bool) -> Iterator[Any]:
        openpyxl = import_extra("openpyxl", "tables")
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
                book = openpyxl.load_workbook(self.path, read_only=True, data_only=stored_values)
            with contextlib.closing(book):
                yield book
        except _DAMAGE as error:
            raise ValueError(
                f"{self.path} is damaged, has a password, or is no workbook ({error}). "
                "Save it as .xlsx."
            ) from None

    def _header_of(self, sheet: str, wanted: Collection[str]) -> Line:
        with contextlib.closing(self._lines_of(sheet)) as lines:
            head = list(itertools.islice(lines, HEAD_LINES))
        header = find_header(head, wanted)
        return header_below_title(header, head, wanted) or header

    def _lines(self) -> Generator[Line, None, None]:
        return self._lines_of(self._sheet)

    def _lines_of(self, sheet: str) -> Generator[Line, None, None]:
        """openpyxl gives a cell's formula or its stored value, so the sheet is read both ways."""
        with self._open(stored_values=True) as values, self._open(stored_values=False) as formulas:
            for book in (values, formulas):
                book[sheet].reset_dimensions()  # some programs state them wrongly
            rows = zip(values[sheet].iter_rows(), formulas[sheet].iter_rows(), strict=True)
            for number, (stored, written) in enumerate(rows, 1):
                yield Line(number, list(map(self._read_cell, stored, written)))

    def _read_cell(self, stored: Any, written: Any) -> Any:
        value = stored.value
        if written.data_type == "f" and self._lacks_result(stored):
            formula = str(getattr(written.value, "text", written.value))
            return Unreadable(
                formula,
                f"cell {written.coordinate} is the formula {formula:.60}, whose value is not "
                "stored. Open the workbook in a spreadsheet program, recalculate it and save it.",
            )
        if stored.data_type == "e" and value is not None:
            return Unreadable(value, f"cell {stored.coordinate} is the error {value}. Correct it.")
        if isinstance(value, str):
            return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
        return None if value is None else shown(value, stored.number_format)

    def _lacks_result(self, stored: Any) -> bool:
        """openpyxl stores nothing for a formula. XlsxWriter stores 0, and asks for calculation."""
        if stored.value is None:
            return stored.data_type != "str"  # which is how a result of "" is stored
        return self._never_calculated and stored.value == 0
