"""Files with no header: JSON, JSON Lines and plain lines."""

import abc
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from atom_jax.entrypoints.batch.cells import Row
from atom_jax.entrypoints.batch.tables import FileTable
from atom_jax.entrypoints.batch.text_files import open_text

TEXT = "text"  # the column of a file that names none
_BLOCK = 1 << 16
_SPACE = re.compile(r"\s*")


class _Records(FileTable):
    """All of it is read once at the start, so that a fault is found before any work."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self.encoding, self.count, names = encoding, 0, dict[str, Any]()
        for row in self.rows(()):
            self.count += 1
            names |= row
        self.columns = list(names)

    @abc.abstractmethod
    def _values(self, file: TextIO) -> Iterator[Any]: ...

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with open_text(self.path, self.encoding) as file:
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


class Json(_Records):
    """One list, or a value on each line, whatever the file's name says."""

    def __init__(self, path: Path, encoding: str) -> None:
        named_json = path.name.lower().removesuffix(".gz").endswith(".json")
        with open_text(path, encoding) as file:
            stream = _Stream(file, path)
            self._one_list = stream.peek() == "[" and (named_json or _lists_rows(stream))
        super().__init__(path, encoding)

    def _values(self, file: TextIO) -> Iterator[Any]:
        stream = _Stream(file, self.path)
        if not self._one_list:
            yield from stream.one_after_another()
            return
        yield from stream.items()
        if stream.peek():
            raise stream.fault("there is more after the list; name JSON Lines .jsonl")


class _Stream:
    """JSON values from a file, of which only a block or one value is in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decode = file, path, json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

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
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        """No token spans lines, so a result is final once a line's end or much else follows it."""
        self.peek()
        while True:
            try:
                (value, end), fault = self._decode(self._text, self._at), None
            except json.JSONDecodeError as error:
                end, fault = error.pos, error.msg.removesuffix(" at").removesuffix(" starting")
            except RecursionError:
                raise self.fault("it is nested too deeply") from None
            settled = self._text.find("\n", end) >= 0 if fault else len(self._text) - end > 2
            length = end - self._at
            if settled or not self._read_more():
                if fault:
                    raise self.fault(fault, length)
                self._at += length
                return value

    def one_after_another(self) -> Iterator[Any]:
        while self.peek():
            yield self.value()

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


def _lists_rows(stream: _Stream) -> bool:
    """A list on a line of JSON Lines is one prompt: its token ids, or its messages."""
    are_rows = {
        isinstance(item, str) or (isinstance(item, dict) and "role" not in item)
        for item in stream.items()
    }
    return True in are_rows and not stream.peek()
