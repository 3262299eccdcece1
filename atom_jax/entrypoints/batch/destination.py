"""The output file and the progress beside it. The output appears whole, or not at all."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atom_jax.checks import import_extra
from atom_jax.entrypoints.batch.journal import Journal
from atom_jax.entrypoints.batch.tables import file_digest
from atom_jax.entrypoints.batch.workbook_output import CellTooLong
from atom_jax.entrypoints.batch.writing import SUFFIXES


class Destination:
    def __init__(self, output: str | os.PathLike[str], source: Any, overwrite: bool) -> None:
        self.path, self._overwrite = Path(output).expanduser(), overwrite
        self.suffix = self.path.suffix.lower()
        self.progress, self._partial = (Path(f"{self.path}.{n}") for n in ("progress", "partial"))
        if self.suffix not in SUFFIXES or self.path.is_dir():
            raise ValueError(f"The output must be a file that ends in {', '.join(SUFFIXES)}.")
        if not self.path.parent.is_dir():
            raise ValueError(f"The output is in {self.path.parent}, which is no folder. Create it.")
        if isinstance(source, Path) and self.path.exists() and self.path.samefile(source):
            raise ValueError("The output is the input. Give it another name.")
        if self.suffix == ".parquet":
            import_extra("pyarrow.parquet", "tables")
        if self.suffix == ".xlsx":
            import_extra("openpyxl", "tables")

    def check_free(self, journal: Journal) -> None:
        """A job may have been killed just after it put its output there."""
        if self.path.exists() and not self._overwrite:
            ours = journal.fact("output")
            if ours is None or ours != file_digest(self.path):
                raise FileExistsError(f"{self.path} exists. Pass --overwrite, or another output.")

    def publish(self, write: Callable[[Path], int], journal: Journal) -> int:
        """Put what `write` writes in the output's place, and return its count of escaped cells."""
        try:
            try:
                escaped = write(self._partial)
                with self._partial.open("rb+") as file:
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(
                    f"{self.path} could not be written ({error}). No row is lost: mend that, and "
                    "the same command finishes the job."
                ) from error
            except CellTooLong as error:
                other = self.path.with_suffix(".jsonl")
                raise ValueError(
                    f"{error} No row is lost: rename {self.progress} to {other}.progress, and run "
                    f"the job with the output {other}."
                ) from None
            self.check_free(journal)
            journal.note("output", file_digest(self._partial))
            self._partial.replace(self.path)
        finally:
            self._partial.unlink(missing_ok=True)
        if os.name == "posix":  # the new name must be on the disk before the progress is deleted
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return escaped
