"""What CSV files and workbooks share: a header, which may stand below a title, and rows."""

import abc
import contextlib
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from atom_jax.entrypoints.batch.cells import Row, key_of, listed, text_of
from atom_jax.entrypoints.batch.tables import FileTable, check_distinct

HEAD_LINES = 50  # among which the header is
_LONGEST_NAME = 1000  # a longer cell is not compared with column names


def _is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, str) or bool(cell.strip()))


class Line(NamedTuple):
    """A line of a file, or a row of a sheet."""

    number: int
    cells: Sequence[Any]

    def cell(self, place: int) -> Any:
        return self.cells[place] if place < len(self.cells) else None

    @property
    def num_filled(self) -> int:
        return sum(map(_is_filled, self.cells))

    def count_names(self, wanted: Collection[str]) -> int:
        """How many of the wanted column names are among the cells."""
        texts = map(text_of, filter(_is_filled, self.cells))
        keys = {key_of(text) for text in texts if len(text) <= _LONGEST_NAME}
        return len(keys.intersection(map(key_of, wanted)))


def find_header(head: Sequence[Line], wanted: Collection[str]) -> Line:
    """The first line with the most wanted names. With none, the widest, for an error to show."""
    header = max(head, key=lambda line: line.count_names(wanted), default=Line(0, []))
    if header.count_names(wanted):
        return header
    return max(head, key=lambda line: line.num_filled, default=header)


def header_below_title(title: Line, head: Sequence[Line], wanted: Collection[str]) -> Line | None:
    """The header of a table of several columns, if `title` only repeats one of their names."""
    wide = [line for line in head if line.number >= title.number and line.num_filled > 1]
    if len(wide) > 1 and wide[0].number > title.number and wide[0].count_names(wanted):
        return wide[0]
    return None


def _column_names(header: Line) -> list[str]:
    """The header's names, up to the last. One column may have none, as pandas leaves its index."""
    names = list(map(text_of, header.cells))
    while not names[-1].strip():
        names.pop()
    for index, name in enumerate(names):
        if not name and "" in names[:index]:
            names[index] = f"Unnamed: {index}"
    return names


class HeaderTable(FileTable):
    """A table whose every line is the header, a row, or counted in `skipped`."""

    remedy = "Give that column a name."  # for a row that is wider than the header

    @abc.abstractmethod
    def _lines(self) -> Generator[Line, None, None]: ...

    def _read_through(self, header: Line, wanted: Collection[str]) -> None:
        """Take the columns from `header` and count the rows, so a fault is found before work."""
        if not header.num_filled:
            raise ValueError(f"{self.path} is empty.")
        if not header.count_names(wanted):
            missing = f"has no column {listed(wanted)}" if wanted else "needs --column"
            found = map(text_of, header.cells)
            raise ValueError(f"{self.path} {missing}. Its header has {listed(found)}.")
        names = _column_names(header)
        check_distinct(names, self.path)
        self._header_number, self._width = header.number, len(names)
        self.count, self.skipped = 0, header.number - 1
        # Columns with no name and no cell, such as the margin of a table that begins in column B.
        margins = {place for place in range(self._width) if not _is_filled(header.cells[place])}
        with contextlib.closing(self._lines()) as lines:
            for line in lines:
                if line.number <= header.number:
                    continue
                if self._is_row(line):
                    self._check_row(line)
                    self.count += 1
                    margins -= {place for place in margins if _is_filled(line.cell(place))}
                else:
                    self.skipped += 1
        self._places = {name: place for place, name in enumerate(names) if place not in margins}
        self.columns = list(self._places)

    def _is_row(self, line: Line) -> bool:
        # A blank cell in a table of one column is written as "", unlike an empty line.
        if self._width == 1 and list(line.cells) in ([""], [" "]):
            return True
        is_fence = list(line.cells) == ["```"] and self._width > 1  # of a table pasted from a chat
        return any(map(_is_filled, line.cells)) and not is_fence

    def _check_row(self, line: Line) -> None:
        width = self._width
        if any(map(_is_filled, line.cells[width:])):
            raise ValueError(
                f"Line {line.number} of {self.path} has {len(line.cells)} cells, but the header "
                f"has {width}. {self.remedy}"
            )

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for line in self.while_unchanged(self._lines()):
            if line.number > self._header_number and self._is_row(line):
                yield {name: line.cell(place) for name, place in self._places.items()}
