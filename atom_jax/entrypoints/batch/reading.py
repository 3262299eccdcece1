"""From a file's name to its reader."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from atom_jax.entrypoints.batch.delimited import Delimited
from atom_jax.entrypoints.batch.records import Json, Lines
from atom_jax.entrypoints.batch.tables import Parquet, Table
from atom_jax.entrypoints.batch.text_files import TextFile
from atom_jax.entrypoints.batch.workbooks import Workbook

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON = ".json", ".jsonl", ".ndjson"
_EXCEL = ".xlsx", ".xlsm"


class Reading(NamedTuple):
    """The options that settle what a file may leave open."""

    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    quotes: bool | None = None

    def allow_only(self, *names: str, source: object) -> None:
        for name, value in self._asdict().items():
            if value is not None and name not in names:
                raise ValueError(f"--{name} does not apply to {source}. Leave it out.")


def open_table(path: Path, wanted: Collection[str], reading: Reading) -> Table:
    """Open a file as a table. Its header is found by `wanted`, the names that it may hold."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. A job reads its input more than once.")
    if path.suffix.lower() == ".parquet":
        reading.allow_only(source=path)
        return Parquet(path)
    if path.suffix.lower() in _EXCEL:
        reading.allow_only("sheet", source=path)
        return Workbook(path, wanted, reading.sheet)

    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in (*_DELIMITERS, *_JSON, ".txt", ""):
        raise ValueError(
            f"{path} is of no known kind. Save it as .csv, .tsv, .json, .jsonl, .parquet, .xlsx, "
            "or .txt with a prompt on each line."
        )
    delimiter = "\t" if reading.delimiter in ("tab", r"\t") else reading.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter must be one character, or tab; got {delimiter!r}")
    file = TextFile(path, reading.encoding)
    if kind in _DELIMITERS or (delimiter and kind not in _JSON):
        reading.allow_only("delimiter", "encoding", "quotes", source=path)
        return Delimited(file, wanted, _DELIMITERS.get(kind, ","), delimiter, reading.quotes)
    reading.allow_only("encoding", source=path)
    return Json(file) if kind in _JSON else Lines(file)
