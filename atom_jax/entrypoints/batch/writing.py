"""Writing the input's rows beside their answers, a few at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Row, plain, text_of
from atom_jax.entrypoints.batch.tables import BATCH_ROWS, Table

SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".parquet"
Added = Mapping[str, Any]  # each new column's type: str, int, or a list of one of them

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the full-width forms too
_NUMBER = re.compile(r"\s*[+-]\d+(\.\d+)?\s*")
_GROUP_BYTES = 8 << 20


def _as_text(cell: Any) -> Any:
    """A spreadsheet takes a cell that begins with an apostrophe for text."""
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return "'" + cell if runs else cell


def write(
    path: Path, suffix: str, table: Table | None, added: Added, answers: Iterator[Row], guard: bool
) -> None:
    """With no `table`, the answers stand alone."""
    if suffix == ".parquet":
        assert table is not None
        return _write_parquet(path, table, added, answers)
    if guard and suffix in (".csv", ".tsv"):
        answers = ({name: _as_text(cell) for name, cell in row.items()} for row in answers)
    rows, columns = answers, [*(table.columns if table else ()), *added]
    if table is not None:
        rows = (row | new for row, new in zip(table.rows(table.columns), answers, strict=True))
    # A lone surrogate can only have come from a JSON escape, and becomes that again.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if suffix in (".json", ".jsonl"):
            return _write_json(file, rows, as_list=suffix == ".json")
        writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
        writer.writerow(columns)
        writer.writerows([text_of(row.get(name)) for name in columns] for row in rows)


def _write_json(file: TextIO, rows: Iterable[Row], as_list: bool) -> None:
    file.write("[" * as_list)
    for index, row in enumerate(rows):
        line = json.dumps(plain(row), ensure_ascii=False)
        line = re.sub("[\x85\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", line)  # end lines too
        file.write(f"{',' * (index > 0)}\n{line}" if as_list else f"{line}\n")
    file.write("\n]\n" * as_list)


def joined(data: Any, added: Added, answers: Sequence[Row]) -> Any:
    """A table in memory with the new columns, of the kind that it was."""
    if hasattr(data, "append_column"):
        return _with_answers(data, added, answers)
    new = {name: np.fromiter((row[name] for row in answers), object) for name in added}
    if isinstance(data, Mapping):
        arrays = any(isinstance(cells, np.ndarray) for cells in data.values())  # as Ray's are
        return {**data, **{name: c if arrays else c.tolist() for name, c in new.items()}}
    frame = data.assign(**new)
    return frame.astype({name: "Int64" for name, kind in added.items() if kind is int})


def _with_answers(batch: Any, added: Added, answers: Sequence[Row]) -> Any:
    """An Arrow table or batch with the new columns."""
    pa = import_extra("pyarrow", "tables")

    def arrow(kind: Any) -> Any:
        if isinstance(kind, list):
            return pa.list_(arrow(kind[0]))
        return pa.string() if kind is str else pa.int64()

    for name, kind in added.items():
        batch = batch.append_column(name, pa.array([row[name] for row in answers], arrow(kind)))
    return batch


def _chunks(table: Table) -> Iterator[dict[str, list[Any]]]:
    rows = table.rows(table.columns)
    while chunk := list(itertools.islice(rows, BATCH_ROWS)):
        yield {name: [row.get(name) for row in chunk] for name in table.columns}


def _types(table: Table) -> dict[str, Any]:
    """Each column's Arrow type, or `None` if no one type holds all its cells."""
    pa = import_extra("pyarrow", "tables")
    types = dict.fromkeys(table.columns, pa.null())
    for chunk in _chunks(table):
        for name in [name for name, kind in types.items() if kind is not None]:
            kinds = set(map(type, chunk[name])) - {type(None)}
            try:
                both = (pa.schema({name: t}) for t in (types[name], pa.array(chunk[name]).type))
                merged = pa.unify_schemas(list(both), promote_options="permissive").types[0]
                types[name] = merged if len(kinds) < 2 or kinds == {int, float} else None
            except (pa.ArrowException, OverflowError, UnicodeError):
                types[name] = None
    return {name: None if "struct<>" in str(kind) else kind for name, kind in types.items()}


def _as_arrow(table: Table) -> tuple[Any, Iterator[Any]]:
    if table.schema is not None:
        return table.schema, table.batches(table.columns)
    pa, types = import_extra("pyarrow", "tables"), _types(table)
    schema = pa.schema({name: kind or pa.string() for name, kind in types.items()})

    def stored(cell: Any) -> bytes | None:
        return None if cell is None else text_of(cell).encode(errors="backslashreplace")

    chunks = (
        {name: cells if types[name] else list(map(stored, cells)) for name, cells in chunk.items()}
        for chunk in _chunks(table)
    )
    return schema, (pa.record_batch(chunk, schema=schema) for chunk in chunks)


def _write_parquet(path: Path, table: Table, added: Added, answers: Iterator[Row]) -> None:
    pa, (schema, batches) = import_extra("pyarrow", "tables"), _as_arrow(table)
    schema, group, size = _with_answers(schema.empty_table(), added, []).schema, [], 0
    with (
        path.open("wb") as file,
        import_extra("pyarrow.parquet", "tables").ParquetWriter(file, schema) as writer,
    ):
        for batch in batches:
            group.append(_with_answers(batch, added, list(itertools.islice(answers, len(batch)))))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
