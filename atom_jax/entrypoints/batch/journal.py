"""The progress file: a SQLite database of finished rows. docs/batch.md gives its format."""

import contextlib
import dataclasses
import json
import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from atom_jax.entrypoints.batch.cells import Row

VERSION = 1
APPLICATION_ID = 0x41744A78  # "AtJx"
_SAVE_SECONDS = 1.0
_CREATE = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE answers (
    row INTEGER PRIMARY KEY, cells TEXT NOT NULL, tokens INTEGER, failed INTEGER, truncated INTEGER
);
COMMIT;
"""


class Answer(NamedTuple):
    row: int
    cells: Row
    tokens: int = 0  # generated
    failed: bool = False
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class BatchSummary:
    """What `run_batch` returns for a file: the whole job's counts, over all its runs.

    Attributes:
        rows, failed: All rows, and those that have an error.
        truncated: Rows that were cut short by `max_tokens` or the context.
        completion_tokens: The tokens generated.
        resumed: Rows that were finished before this run.
        skipped: Lines that are no rows: empty ones, and those above the header.
        escaped: Cells of a CSV or TSV output that got a `'`, so as not to run as formulas.
    """

    rows: int
    failed: int
    truncated: int  # by `max_tokens` or the context
    completion_tokens: int
    resumed: int  # rows that were finished before this run
    skipped: int = 0  # lines that are no rows: empty ones, and those above the header
    escaped: int = 0  # cells of a CSV or TSV output that got a ' so as not to run as formulas

    @property
    def answered(self) -> int:
        """The rows that did not fail."""
        return self.rows - self.failed

    def __str__(self) -> str:
        rows = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        sentences = [
            f"{rows}: {self.failed:,} failed, {self.answered:,} answered "
            f"({self.truncated:,} truncated), {self.completion_tokens:,} tokens generated."
        ]
        if self.skipped:
            sentences.append(f"Lines skipped, as empty or above the header: {self.skipped:,}.")
        if self.escaped:
            sentences.append(
                f"Cells given a leading ' so as not to run as formulas: {self.escaped:,}. "
                "An .xlsx output needs none."
            )
        if self.resumed:
            sentences.append(f"{self.resumed:,} rows were from an earlier run.")
        return " ".join(sentences)


def _with_old_value(name: str, value: Any) -> str:
    is_digest = isinstance(value, str) and re.fullmatch("[0-9a-f]{40,}", value)
    if is_digest:
        return name
    return f"{name} (it was not set)" if value is None else f"{name} (it was {value!r:.80})"


class Journal:
    """Locked while it is open. With no `path`, it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        with self._explained():
            self._db = sqlite3.connect(path or ":memory:", timeout=0, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        # Taken first, it spares WAL its shared memory, which network file systems lack.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        marks = self._one("PRAGMA application_id"), self._one("PRAGMA user_version")
        is_new = not self._one("SELECT count(*) FROM sqlite_master")
        if not is_new and marks[0] != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's")
        if marks[1] > VERSION:
            raise ValueError(f"{self.path} is from a newer atom_jax. Upgrade to resume.")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        self._db.executescript(_CREATE if is_new else "BEGIN EXCLUSIVE; COMMIT;")

    def _one(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise OSError(f"Another job is using {self.path}. Wait, or stop it.") from None
            raise OSError(
                f"{self.path} cannot be written ({error}). Make room, or check the folder's "
                "permissions; then the same command resumes."
            ) from None
        except sqlite3.DatabaseError as error:
            raise OSError(
                f"{self.path} is damaged, or is no progress file ({error}). Move it away."
            ) from None

    def __len__(self) -> int:
        with self._explained():
            return self._one("SELECT count(*) FROM answers")

    def fact(self, name: str) -> Any:
        with self._explained():
            found = self._db.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return found and json.loads(found[0])

    def note(self, name: str, value: Any) -> None:
        with self._explained(), self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", [name, json.dumps(value)])

    def begin(self, job: Mapping[str, Any], details: Mapping[str, Any], restart: bool) -> None:
        """Keep the finished rows if they are this job's. Older progress files lack `details`."""
        earlier_details = self.fact("details")
        now = {**job, **details}
        before = self.fact("job") or {}
        before |= dict(details) if earlier_details is None else earlier_details
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        if restart:
            with self._explained(), self._db:
                self._db.execute("DELETE FROM answers")
        elif changed and (count := len(self)):
            told = [_with_old_value(name, before.get(name)) for name in changed]
            raise ValueError(
                f"{self.path} holds {count:,} finished rows, but since then this has changed: "
                f"{', '.join(told)}. Change it back, pick another output, or pass --restart to "
                "discard them."
            )
        self.note("job", job)
        self.note("details", details)

    def missing(self, count: int) -> list[range]:
        """The rows still to do. Rows finish nearly in order, so these are few ranges."""
        gaps, start = [], 0
        with self._explained():
            for (row,) in self._db.execute("SELECT row FROM answers ORDER BY row"):
                gaps += [range(start, row)] * (row > start)
                start = row + 1
        return gaps + [range(start, count)] * (count > start)

    def _save(self, answers: Iterable[Answer]) -> None:
        rows = ((row, json.dumps(cells), *rest) for row, cells, *rest in answers)
        with self._explained(), self._db:
            self._db.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?)", rows)

    def keep(self, groups: Iterable[list[Answer]]) -> None:
        """A thread saves them, so neither a slow disk nor a long step holds up the other."""
        pending, faults, ended = list[Answer](), list[Exception](), threading.Event()

        def save_regularly() -> None:
            last = False
            while not last:
                last = ended.wait(_SAVE_SECONDS)
                try:
                    self._save(pending[: (count := len(pending))])
                except Exception as error:
                    return faults.append(error)
                del pending[:count]

        saver = threading.Thread(target=save_regularly, name="atom_jax-journal")
        saver.start()
        try:
            for group in groups:
                pending.extend(group)
                if faults:
                    break
        finally:
            ended.set()
            saver.join()
        if faults:
            raise faults[0]

    def answers(self) -> Iterator[Row]:
        with self._explained():
            for (cells,) in self._db.execute("SELECT cells FROM answers ORDER BY row"):
                yield json.loads(cells)

    def summary(self, resumed: int) -> BatchSummary:
        query = "SELECT count(*), total(failed), total(truncated), total(tokens) FROM answers"
        rows, failed, truncated, tokens = map(int, self._db.execute(query).fetchone())
        return BatchSummary(rows, failed, truncated, tokens, resumed)

    def close(self, delete: bool) -> None:
        with contextlib.suppress(OSError):
            delete = delete or not len(self)
        self._db.close()
        if delete and self.path:
            self.path.unlink()
