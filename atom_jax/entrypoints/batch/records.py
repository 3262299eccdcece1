"""Files with no header: JSON, JSON Lines and plain lines."""

import abc
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from atom_jax.entrypoints.batch.cells import Row
from atom_jax.entrypoints.batch.tables import FileTable
from atom_jax.entrypoints.batch.text_files import TextFile

TEXT = "text"  # the column of a file that names none
_BLOCK = 1 << 16
MAX_DEPTH = 128  # of lists and objects; the writers recurse, and must not fail after the work
_SPACE = re.compile(r"\s*")


class _Records(FileTable):
    """A table of records.

    All of it is read once at the start, so that a fault is found before any work.
    """

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file, self.count, names = file, 0, dict[str, Any]()
        for row in self.rows(()):
            self.count += 1
            names |= row
        self.columns = list(names)

    @abc.abstractmethod
    def _values(self, file: TextIO) -> Iterator[Any]: ...

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._file.open() as file:
            for value in self.while_unchanged(self._values(file)):
                yield value if isinstance(value, dict) else {TEXT: value}


class Lines(_Records):
    def _values(self, file: TextIO) -> Iterator[str]:
        """A blank line keeps its place, unless only blank ones follow."""
        blanks = []
        for line in file:
            blanks.append(line.removesuffix("\n"))
            if line.strip():
                yield from blanks
                blanks.clear()
        self.skipped = len(blanks)


class Json(_Records):
    """A JSON file of records: one list, or a value on each line, whatever its name says."""

    def __init__(self, file: TextFile) -> None:
        named_json = file.path.name.lower().removesuffix(".gz").endswith(".json")
        with file.open() as text:
            stream = _Stream(text, file.path)
            self._one_list = stream.peek() == "[" and (named_json or _lists_rows(stream))
        super().__init__(file)

    def _values(self, file: TextIO) -> Iterator[Any]:
        stream = _Stream(file, self.path)
        if not self._one_list:
            yield from stream.one_after_another()
            self.skipped = stream.blank_lines
            return
        yield from stream.items()
        if stream.peek():
            raise stream.fault("there is more after the list; name JSON Lines .jsonl")


class _Stream:
    """JSON values from a file, of which only a block or one value is in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1
        self._newlines_passed = 0  # by `peek`
        self.blank_lines = 0  # between the values of `one_after_another`

    def _read_more(self) -> bool:
        self._line += self._text.count("\n", 0, self._at)
        rest = self._text[self._at :]
        self._text, self._at = rest + self._file.read(max(_BLOCK, len(rest))), 0
        return len(self._text) > len(rest)

    def fault(self, what: str, offset: int = 0) -> ValueError:
        line = self._line + self._text.count("\n", 0, self._at + offset)
        return ValueError(f"{self._path} is not JSON at line {line}: {what}. Correct it.")

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            end = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            self._newlines_passed += self._text.count("\n", self._at, end)
            self._at = end
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        """Parse the next JSON value.

        No token spans lines, so a result is final once a line's end or much else follows it.
        """
        self.peek()
        while True:
            try:
                (value, end), fault = self._decode(self._text, self._at), None
            except json.JSONDecodeError as error:
                end, fault = error.pos, error.msg.removesuffix(" at").removesuffix(" starting")
            except RecursionError:
                raise self.fault("it is nested too deeply") from None
            except ValueError:
                raise self.fault("a number has thousands of digits") from None
            settled = self._text.find("\n", end) >= 0 if fault else len(self._text) - end > 2
            length = end - self._at
            if settled or not self._read_more():
                if fault:
                    raise self.fault(fault, length)
                if length > 2 * MAX_DEPTH and self._may_nest(length) and _is_too_deep(value):
                    raise self.fault(f"it is nested more than {MAX_DEPTH} deep")
                self._at += length
                return value

    def _may_nest(self, length: int) -> bool:
        """Whether the next characters open enough brackets to be too deep: a quick test."""
        if self._text[self._at] not in "[{":
            return False
        return sum(self._text.count(c, self._at, self._at + length) for c in "[{") > MAX_DEPTH

    def one_after_another(self) -> Iterator[Any]:
        own_newline = 0  # a value's line has one, and any others are blank lines
        while True:
            self._newlines_passed = 0
            more = self.peek()
            self.blank_lines += max(self._newlines_passed - own_newline, 0)
            if not more:
                return
            yield self.value()
            own_newline = 1

    def items(self) -> Iterator[Any]:
        self.peek()
        self._at += 1  # the opening bracket
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self._at += 1
            elif self.peek() != "]":
                raise self.fault("expecting ',' or ']'")
        self._at += 1


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in lists for item in items if isinstance(item, dict | list)]
    return bool(level)


def _lists_rows(stream: _Stream) -> bool:
    """A list on a line of JSON Lines is one prompt: its token ids, or its messages."""
    are_rows = {
        isinstance(item, str) or (isinstance(item, dict) and "role" not in item)
        for item in stream.items()
    }
    return True in are_rows and not stream.peek()
