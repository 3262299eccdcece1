"""Answers as Arrow columns, and the Parquet file that holds them beside the input."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.cells import Added, Row, text_of, without_surrogates
from atom_jax.entrypoints.batch.tables import BATCH_ROWS, Table

if TYPE_CHECKING:
    import pyarrow

_GROUP_BYTES = 8 << 20


def with_answers(batch: Any, added: Added, answers: Sequence[Row]) -> Any:
    """An Arrow table or record batch with the new columns."""
    pa = import_extra("pyarrow", "tables")

    def arrow_type(kind: Any) -> "pyarrow.DataType":
        if isinstance(kind, list):
            return pa.list_(arrow_type(kind[0]))
        return pa.string() if kind is str else pa.int64()

    for name, kind in added.items():
        cells = [row[name] for row in answers]
        if kind is str:  # an error may quote a cell
            cells = [cell and without_surrogates(cell) for cell in cells]
        batch = batch.append_column(name, pa.array(cells, arrow_type(kind)))
    return batch


def write_parquet(path: Path, table: Table, added: Added, answers: Iterator[Row]) -> None:
    pa, parquet = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    input_schema, batches = _as_arrow(table)
    schema = with_answers(input_schema.empty_table(), added, []).schema
    group, size = [], 0
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for batch in batches:
            group.append(with_answers(batch, added, list(itertools.islice(answers, len(batch)))))
            size += group[-1].nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))


def _as_arrow(table: Table) -> tuple["pyarrow.Schema", Iterator["pyarrow.RecordBatch"]]:
    """A column that no one Parquet type holds exactly becomes text."""
    if table.schema is not None:
        return table.schema, table.batches(table.columns)
    pa, types = import_extra("pyarrow", "tables"), _column_types(table)
    fields = [(without_surrogates(name), types.get(name, pa.string())) for name in table.columns]
    schema = pa.schema(fields)

    def as_array(name: str, cells: list[Any]) -> "pyarrow.Array":
        if name in types:
            return pa.array(cells, types[name])
        texts = [None if cell is None else without_surrogates(text_of(cell)) for cell in cells]
        return pa.array(texts, pa.string())

    columns = (list(itertools.starmap(as_array, chunk.items())) for chunk in _chunks(table))
    return schema, (pa.record_batch(arrays, schema=schema) for arrays in columns)


def _chunks(table: Table) -> Iterator[dict[str, list[Any]]]:
    """Yield the table some rows at a time, by column.

    NaN is how pandas writes a missing cell of any type.
    """

    def cell_of(row: Row, name: str) -> Any:
        cell = row.get(name)
        return None if isinstance(cell, float) and math.isnan(cell) else cell

    rows = table.rows(table.columns)
    while chunk := list(itertools.islice(rows, BATCH_ROWS)):
        yield {name: [cell_of(row, name) for row in chunk] for name in table.columns}


def _is_same_kind(cell: Any, stored: Any) -> bool:
    """Beside other cells, Arrow would make 1.0 of True, and bytes of text."""
    if isinstance(cell, list) and isinstance(stored, list):
        return all(map(_is_same_kind, cell, stored))
    if isinstance(cell, dict) and isinstance(stored, dict):
        return all(_is_same_kind(item, stored.get(key)) for key, item in cell.items())
    return all(isinstance(cell, kind) == isinstance(stored, kind) for kind in (bool, str))


def _column_types(table: Table) -> dict[str, "pyarrow.DataType"]:
    """The type of each column that has one. A first pass proposes it, and a second tries it."""
    pa, parquet = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    misfits = pa.ArrowException, OSError, OverflowError, TypeError, ValueError
    types = dict.fromkeys(table.columns, pa.null())
    for chunk in _chunks(table):
        for name in list(types):
            try:
                both = [pa.schema({"": t}) for t in (types[name], pa.array(chunk[name]).type)]
                types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except misfits:
                del types[name]
    for chunk in _chunks(table):
        for name in list(types):
            try:
                stored = pa.array(chunk[name], types[name]).to_pylist()
            except misfits:
                del types[name]
            else:
                if not _is_same_kind(chunk[name], stored):
                    del types[name]
    for name in list(types):
        try:  # Parquet has no empty struct, and its readers limit nesting
            empty = pa.schema({"cell": types[name]}).empty_table()
            parquet.write_table(empty, file := io.BytesIO())
            parquet.read_schema(file)
        except misfits:
            del types[name]
    return types
