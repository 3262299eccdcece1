"""A cursor over a reply that is still arriving, which labels the text behind it as spans.

Methods that look ahead are generators, which yield until enough text has come. A parser that is
written with them cannot tell how the text was cut up, so a streamed reply equals a whole one.
"""

import enum
import functools
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]

BLANKS = re.compile(r"\s*")


class Kind(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()  # a call up to its arguments; the span's value is the function's name
    ARGUMENTS = enum.auto()  # of the latest call
    MARKUP = enum.auto()  # tags, and the punctuation of calls
    GAP = enum.auto()  # blanks beside a tag


class Span(NamedTuple):
    """A part of a reply. Each begins where the last one ended, so together they hold all of it."""

    kind: Kind
    start: int
    end: int
    value: str  # its text, unless it had to be decoded


@functools.cache
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))


@functools.cache
def _unfinished(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the part of a mark with which a text ends, or else the text's very end."""
    parts = {mark[:size] for mark in marks for size in range(len(mark))}
    return re.compile(rf"(?:{'|'.join(map(re.escape, parts))})\Z")


class Cursor:
    """Text before `labelled` is settled. From there to `position` it can still be put back."""

    def __init__(self, lead: str = "") -> None:
        """`lead` is parsed before the reply, but is no part of it: it came with the prompt."""
        self.text, self.ended = lead, False
        self.position = self.labelled = 0
        self.spans: list[Span] = []
        self._origin = len(lead)

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def label(self, kind: Kind, value: str | None = None) -> None:
        """Settle the text up to the cursor."""
        start, end = max(self.labelled, self._origin), max(self.position, self._origin)
        if value is None:
            # The prompt's share of the arguments is repeated, since a call is of use only whole.
            value = self.text[self.labelled if kind is Kind.ARGUMENTS else start : self.position]
        if value or start < end:
            self.spans.append(Span(kind, start - self._origin, end - self._origin, value))
        self.labelled = self.position

    def put_back(self) -> None:
        self.position = self.labelled

    def advance(self, count: int) -> Parsing[None]:
        while len(self.text) < self.position + count and not self.ended:
            yield
        self.position = min(self.position + count, len(self.text))

    def skip(self, run: re.Pattern[str]) -> Parsing[str]:
        """Pass over any number of the characters that `run` matches, and return them."""
        start = self.position
        while True:
            if match := run.match(self.text, self.position):
                self.position = match.end()
            if self.ended or not self.at_end:
                return self.text[start : self.position]
            yield

    def accept(self, *marks: str) -> Parsing[str | None]:
        """If one of the marks follows any blanks, pass over both, and return the mark."""
        start = self.position
        yield from self.skip(BLANKS)
        while not self.ended and _unfinished(marks).match(self.text, self.position):
            yield
        match = _any_of(marks).match(self.text, self.position)
        self.position = match.end() if match else start
        return match[0] if match else None

    def peek(self, *marks: str) -> Parsing[str | None]:
        """The mark that `accept` would pass over."""
        start = self.position
        mark = yield from self.accept(*marks)
        self.position = start
        return mark

    def seek(
        self,
        marks: tuple[str, ...],
        kind: Kind | None = None,
        decode: Callable[[str], str] | None = None,
    ) -> Parsing[str | None]:
        """Move up to the next mark and return it, or to the reply's end and return `None`.

        With a `kind`, what is passed over is labelled as it comes, and `decode` gives its value.
        """
        longest = max(map(len, marks))
        while True:
            certain = len(self.text)
            tail = max(self.position, certain - longest)
            if not self.ended and (part := _unfinished(marks).search(self.text, tail)):
                certain = part.start()
            match = _any_of(marks).search(self.text, self.position)
            mark = match[0] if match and match.start() < certain else None
            self.position = match.start() if match and mark else certain
            if kind:
                self.label(kind, decode and decode(self.text[self.labelled : self.position]))
            if mark or self.ended:
                return mark
            yield

    def label_rest(self, kind: Kind) -> Parsing[None]:
        while True:
            self.position = len(self.text)
            self.label(kind)
            if self.ended:
                return
            yield
