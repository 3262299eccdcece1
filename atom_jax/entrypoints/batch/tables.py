"""Tables, which can be read many times and are never held whole. Here: in memory, and Parquet."""

import abc
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Row, listed, plain

BATCH_ROWS = 1024


def check_distinct(columns: Sequence[str], source: object) -> None:
    if len(set(columns)) < len(columns):
        twice = {name: None for name in columns if columns.count(name) > 1}
        raise ValueError(f"{source} has several columns named {listed(twice)}. Rename one.")


class Table(abc.ABC):
    columns: list[str]
    count: int
    skipped = 0  # lines that are no rows: empty ones, and those above the header
    schema: Any = None  # Arrow's, if it has `batches`

    @abc.abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """Yield the rows, each with at least those of `columns` that it has."""

    def batches(self, columns: Sequence[str]) -> Iterator[Any]:
        raise NotImplementedError

    def digest(self, columns: Sequence[str]) -> str:
        """A hash of the table's contents, which covers at least these columns."""
        found = hashlib.sha256()
        for row in self.rows(columns):
            found.update(json.dumps(plain(row)).encode())
        return found.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # a Ray worker reads it from another folder
        self._stamp = self._stat()

    def _stat(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def while_unchanged(self, items: Iterator[Any]) -> Iterator[Any]:
        """Answers are matched to rows by place, which an edit could shift."""
        for item in items:
            if self._stat() != self._stamp:
                raise OSError(f"{self.path} changed while it was in use. Restore it to resume.")
            yield item

    def digest(self, columns: Sequence[str]) -> str:
        return file_digest(self.path)


class Frame(Table):
    """A pandas DataFrame."""

    def __init__(self, frame: Any) -> None:
        self.frame, self.count, self.columns = frame, len(frame), list(map(str, frame.columns))
        check_distinct(self.columns, "The DataFrame")

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        places = list(map(self.columns.index, columns))
        for start in range(0, self.count, BATCH_ROWS):
            part = self.frame.iloc[start : start + BATCH_ROWS, places].astype(object)
            for cells in part.where(part.notna(), None).itertuples(index=False, name=None):
                yield dict(zip(columns, cells, strict=True))


class Columns(Table):
    """A dict of equally long lists or arrays, such as Ray's batches."""

    def __init__(self, cells: Mapping[str, Any]) -> None:
        self.cells, self.columns = cells, list(cells)
        sized = all(isinstance(column, list | np.ndarray) for column in cells.values())
        if not sized or len(lengths := set(map(len, cells.values()))) != 1:
            raise ValueError("A dict must hold a list for each column, all of one length.")
        (self.count,) = lengths

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for cells in zip(*(self.cells[name] for name in columns), strict=True):
            yield dict(zip(columns, cells, strict=True))


class Arrow(Table):
    def __init__(self, table: Any) -> None:
        self.table = table
        self._describe(table.schema, len(table), "The table")

    def _describe(self, schema: Any, count: int, source: object) -> None:
        self.schema, self.count, self.columns = schema, count, schema.names
        check_distinct(self.columns, source)

    def batches(self, columns: Sequence[str]) -> Iterator[Any]:
        return iter(self.table.select(columns).to_batches(BATCH_ROWS))

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for batch in self.batches(columns):
            # Python's own times have no nanoseconds.
            fine = [getattr(column.type, "unit", None) == "ns" for column in batch.columns]
            cells = [
                (column.cast("string") if as_text else column).to_pylist()
                for column, as_text in zip(batch.columns, fine, strict=True)
            ]
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


class Parquet(FileTable, Arrow):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            self._describe(file.schema_arrow, file.metadata.num_rows, path)

    def _open(self) -> Any:
        parquet = import_extra("pyarrow.parquet", "tables")
        try:
            return parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False)
        except ValueError as error:
            raise ValueError(
                f"{self.path} is not whole Parquet ({error}). Save it again."
            ) from None

    def batches(self, columns: Sequence[str]) -> Iterator[Any]:
        with self._open() as file:
            found = file.iter_batches(BATCH_ROWS, columns=list(columns), use_threads=False)
            yield from self.while_unchanged(batch.select(columns) for batch in found)


def in_memory(data: Any) -> Table:
    if isinstance(data, Mapping):
        return Columns(data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return Frame(data)
    if hasattr(data, "to_batches") and hasattr(data, "append_column"):
        return Arrow(data)
    raise TypeError(
        f"data must be a path, a DataFrame, an Arrow table, or a dict such as {{'text': prompts}}; "
        f"got {type(data).__name__}."
    )
