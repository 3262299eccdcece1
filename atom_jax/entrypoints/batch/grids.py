"""Files with a header, which may stand below a title: CSV, TSV and Excel."""

import abc
import contextlib
import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Row, key_of, listed, text_of
from atom_jax.entrypoints.batch.tables import FileTable, check_distinct
from atom_jax.entrypoints.batch.text_files import open_text

Line = tuple[int, Sequence[Any]]  # its number, and its cells

_HEAD = 50  # lines among which the header is
_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    matches: int  # of the wanted names
    width: int  # in cells that are filled
    line: int
    names: list[str]


def _is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, str) or bool(cell.strip()))


def _header_among(lines: Sequence[Line], wanted: Collection[str]) -> _Header:
    """The first line with the most wanted names, or with none, the first of the widest."""
    keys, found = set(map(key_of, wanted)), [_Header(0, 0, 0, [])]
    for number, cells in lines:
        names = list(map(text_of, cells))
        matches = len(keys.intersection(map(key_of, filter(_is_filled, names))))
        found.append(_Header(matches, sum(map(_is_filled, names)), number, names))

    def merit(header: _Header) -> tuple[int, int]:
        like_a_title = header.width == 1 and _is_filled(header.names[0])
        return header.matches, not like_a_title if header.matches else header.width

    return max(found, key=merit)


class _Grid(FileTable):
    """All of it is read once at the start, so that a fault is found before any work."""

    remedy = "Give that column a name."

    @abc.abstractmethod
    def _lines(self) -> Generator[Line, None, None]: ...

    def _head(self) -> list[Line]:
        lines: list[Line] = []
        with contextlib.closing(self._lines()) as every, contextlib.suppress(csv.Error):
            lines.extend(itertools.islice(every, _HEAD))
        return lines

    def _settle(self, header: _Header, wanted: Collection[str]) -> None:
        if not header.width:
            raise ValueError(f"{self.path} is empty.")
        if not header.matches:
            missing = f"has no column {listed(wanted)}" if wanted else "needs --column"
            raise ValueError(f"{self.path} {missing}. Its header has {listed(header.names)}.")
        names = header.names[: max(i for i, name in enumerate(header.names) if name.strip()) + 1]
        self.columns = [name or f"Unnamed: {i}" * ("" in names[:i]) for i, name in enumerate(names)]
        self._header_line = header.line
        check_distinct(self.columns, self.path)
        self.count = sum(1 for _ in self.rows(()))

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        width = len(self.columns)
        for number, cells in self.while_unchanged(self._lines()):
            # In a table of one column, a line with a blank cell is a row, and an empty line is not.
            is_row = any(map(_is_filled, cells)) or (width == 1 and list(cells) in ([""], [" "]))
            if number > self._header_line and is_row:
                if any(map(_is_filled, cells[width:])):
                    raise ValueError(
                        f"Line {number} of {self.path} has {len(cells)} cells, but the header has "
                        f"{width}. {self.remedy}"
                    )
                yield dict(itertools.zip_longest(self.columns, cells[:width]))


class Delimited(_Grid):
    """Every cell is text, so `0007` stays `0007`."""

    remedy = "Quote the cell that holds a delimiter, name the column, or pass --delimiter."

    def __init__(
        self, path: Path, encoding: str, wanted: Collection[str], usual: str, given: str | None
    ) -> None:
        super().__init__(path)
        self.encoding, choices = encoding, []
        for delimiter in [given] if given else dict.fromkeys(usual + _DELIMITERS):
            self.dialect: dict[str, Any] = {"delimiter": delimiter}
            header = _header_among(head := self._head(), wanted)
            # One column shows no delimiter, so it is one that its cells lack.
            fits = all(len(cells) <= len(header.names) for n, cells in head if n > header.line)
            choices.append(((header.matches, header.width, fits), header, delimiter))
        _, header, delimiter = max(choices, key=lambda choice: choice[0])
        padded = header.width > 1 and all(name.startswith(" ") for name in header.names[1:])
        self.dialect = {"delimiter": delimiter, "skipinitialspace": padded}
        header = _header_among(self._head(), wanted)
        try:
            self.dialect["strict"] = True
            self._settle(header, wanted)
        except csv.Error as error:
            if delimiter != "\t":
                raise ValueError(
                    f"{path} is not CSV from {error}. A cell that begins with a quote must end "
                    "with one, and quotes inside it are doubled."
                ) from None
            self.dialect["quoting"] = csv.QUOTE_NONE  # many programs write TSV so
            self._settle(_header_among(self._head(), wanted), wanted)

    def _lines(self) -> Generator[Line, None, None]:
        csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))
        with open_text(self.path, self.encoding, newline="") as file:
            reader, number = csv.reader(file, **self.dialect), 1
            try:
                for cells in reader:
                    yield number, cells
                    number = reader.line_num + 1
            except csv.Error as error:
                raise csv.Error(f"line {number} on ({error})") from None


class Excel(_Grid):
    def __init__(self, path: Path, wanted: Collection[str], sheet: str | None) -> None:
        super().__init__(path)
        with self._book() as book:
            sheets = [one.title for one in book.worksheets]
        if sheet is not None and sheet not in sheets:
            raise ValueError(f"{path} has no sheet {sheet!r}. Choose from {listed(sheets)}.")
        headers = {}
        for name in sheets if sheet is None else [sheet]:
            self.sheet = name
            headers[name] = _header_among(self._head(), wanted)
        self.sheet = max(headers, key=lambda name: headers[name][:2])
        most = headers[self.sheet].matches
        if most and len(alike := [name for name in headers if headers[name].matches == most]) > 1:
            raise ValueError(f"The sheets {listed(alike)} all have that column. Pass --sheet.")
        self._settle(headers[self.sheet], wanted)

    def _book(self) -> Any:
        openpyxl = import_extra("openpyxl", "tables")
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
                book = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError):
            raise ValueError(
                f"{self.path} is damaged, has a password, or is no workbook. Save it as .xlsx."
            ) from None
        return contextlib.closing(book)

    def _lines(self) -> Generator[Line, None, None]:
        with self._book() as book:
            sheet = book[self.sheet]
            sheet.reset_dimensions()  # some programs state them wrongly
            for number, cells in enumerate(sheet.iter_rows(), 1):
                yield number, list(map(_shown, cells))


def _shown(cell: Any) -> Any:
    """An id such as 0007 may be the number 7 in the format 0000."""
    if isinstance(cell.value, str):
        return cell.value.replace("_x000D_", "\r")
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
