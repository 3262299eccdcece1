"""Reading CSV and TSV. The header line decides the delimiter; the rows below never do."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import NamedTuple

from atom_jax.entrypoints.batch.headers import (
    HEAD_LINES,
    HeaderTable,
    Line,
    find_header,
    header_below_title,
)
from atom_jax.entrypoints.batch.text_files import TextFile

MAX_CELL_CHARACTERS = 1 << 28  # so that an open quote cannot draw a whole file into memory
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # ASCII's unit separator: the csv module must be given one


class _Dialect(NamedTuple):
    delimiter: str
    quotes: bool  # whether quotes enclose cells, or are text like any other
    padded: bool = True  # whether spaces follow each delimiter


class _Record(NamedTuple):
    line: Line
    source: Sequence[str]  # the lines of text that it was parsed from


class _QuoteError(ValueError):
    """The file's quotes do not enclose cells as CSV has them."""


def _records(file: TextFile, dialect: _Dialect, strict: bool) -> Generator[_Record, None, None]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    source: list[str] = []

    def remembered(lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            source.append(line)
            yield line

    with file.open(newline="") as text:
        reader = csv.reader(
            remembered(text),
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
            skipinitialspace=dialect.padded,
            strict=strict,
        )
        number = 1
        try:
            for cells in reader:
                yield _Record(Line(number, cells), tuple(source))
                number += len(source)
                source.clear()
        except csv.Error as error:
            raise _QuoteError(
                f"{file.path} is not CSV from line {number} on ({error}). A cell that begins with "
                'a quote (") must end with one, and quotes inside it are doubled. If quotes are '
                "only text in this file, pass --no-quotes."
            ) from None


def _head(file: TextFile, dialect: _Dialect) -> list[Line]:
    with contextlib.closing(_records(file, dialect, strict=False)) as records:
        return [record.line for record in itertools.islice(records, HEAD_LINES)]


def _line_numbered(number: int, head: Sequence[Line]) -> Line:
    return next((line for line in head if line.number == number), Line(0, []))


def _find_layout(
    file: TextFile, wanted: Collection[str], delimiters: Sequence[str], quotes: bool
) -> tuple[_Dialect, Line]:
    """The first line that can be the header, and the dialect in which it is one."""
    heads = {delimiter: _head(file, _Dialect(delimiter, quotes)) for delimiter in delimiters}
    headers = {delimiter: find_header(head, wanted) for delimiter, head in heads.items()}

    def rank(delimiter: str) -> tuple[int, int, int]:
        header = headers[delimiter]
        names = header.count_names(wanted)
        return names, -header.number if names else 0, len(header.cells)

    delimiter = max(delimiters, key=rank)
    header = headers[delimiter]
    if len(header.cells) > 1 or len(delimiters) == 1:
        header = header_below_title(header, heads[delimiter], wanted) or header
    else:
        _check_is_no_title(file, header, heads.values(), wanted)
        delimiter = "\t" if delimiter == "\t" else _NO_DELIMITER

    unpadded = _Dialect(delimiter, quotes, padded=False)
    as_written = _line_numbered(header.number, _head(file, unpadded))
    names = as_written.cells[1:]
    if names and all(name.startswith(" ") for name in names):
        return _Dialect(delimiter, quotes, padded=True), header
    return unpadded, as_written


def _check_is_no_title(
    file: TextFile, header: Line, heads: Collection[Sequence[Line]], wanted: Collection[str]
) -> None:
    """A line with one name heads a single column, unless a whole table below has the name too."""
    for head in heads:
        if (other := header_below_title(header, head, wanted)) is None:
            continue
        rows = [line for line in head if line.number > other.number and line.num_filled]
        if all(len(row.cells) == len(other.cells) for row in rows):
            raise ValueError(
                f"Line {header.number} and line {other.number} of {file.path} could each be the "
                f"header. If it is line {other.number}, pass the file's --delimiter. If the file "
                "has one column, pass --delimiter tab."
            )


def _looks_like_rows(source: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one quoted record would each be a row, were its quotes only text."""
    first, *others = (line.rstrip("\r\n").split(delimiter) for line in source if line.strip())
    if not others or len(first) < width or delimiter == _NO_DELIMITER:
        return False
    if not all(len(cells) == width and cells[0].strip() for cells in others):
        return False
    if delimiter == "\t":
        return True
    # Prose has commas too, but seldom as many on several lines, and it puts a space after them.
    has_ids = any(all(cells[end].isdigit() for cells in (first, *others)) for end in (0, -1))
    is_spaced = any(cell.startswith(" ") for cells in others for cell in cells[1:])
    return width > 1 and (has_ids or (len(others) > 1 and not is_spaced))


class Delimited(HeaderTable):
    """A CSV or TSV file. Every cell is text, so `0007` stays `0007`."""

    remedy = "Quote the cell that holds a delimiter, name the column, or pass --delimiter."

    def __init__(
        self,
        file: TextFile,
        wanted: Collection[str],
        usual_delimiter: str,
        delimiter: str | None,
        quotes: bool | None,
    ) -> None:
        super().__init__(file.path)
        self._file, self._quotes = file, quotes
        delimiters = delimiter or list(dict.fromkeys(usual_delimiter + _DELIMITERS))
        self._dialect, header = _find_layout(file, wanted, delimiters, quotes is not False)
        try:
            self._read_through(header, wanted)
        except _QuoteError:
            # TSV has two conventions. Spreadsheets quote cells, and most other programs never do.
            if quotes is not None or self._dialect.delimiter != "\t":
                raise
            self._dialect, header = _find_layout(file, wanted, "\t", quotes=False)
            rows = (line for line in self._lines() if line.number > header.number and line.cells)
            if any(len(row.cells) != len(header.cells) for row in rows):
                raise
            self._read_through(header, wanted)

    def _lines(self) -> Generator[Line, None, None]:
        for line, source in _records(self._file, self._dialect, strict=True):
            if len(source) > 1 and self._quotes is None:
                self._check_swallows_no_rows(line, source)
            yield line

    def _check_swallows_no_rows(self, line: Line, source: Sequence[str]) -> None:
        if _looks_like_rows(source, self._dialect.delimiter, self._width):
            raise ValueError(
                f'A quote (") opens on line {line.number} of {self.path} and closes on line '
                f"{line.number + len(source) - 1}, but each of those lines looks like a row. If "
                "they are rows, pass --no-quotes. If they are one row, pass --quotes."
            )
