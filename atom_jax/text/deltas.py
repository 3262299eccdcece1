"""From the spans of a reply to what a client is given: reasoning, content and tool calls."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from atom_jax.text.cursor import Kind, Span
from atom_jax.text.markup import Markup
from atom_jax.text.reply import ReplyParser


@dataclasses.dataclass
class CallPiece:
    """What one tool call has gained."""

    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


class Piece(NamedTuple):
    """Some reasoning, some content, some of a call's arguments, or the name that opens a call."""

    kind: Kind
    text: str
    start: int  # in the reply
    end: int
    call: int  # the index of the latest call


@dataclasses.dataclass
class Delta:
    """What a message has gained, in the order in which the model wrote it."""

    pieces: list[Piece] = dataclasses.field(default_factory=list)

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind is Kind.REASONING)

    @property
    def content(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind is Kind.CONTENT)

    @property
    def calls(self) -> list[CallPiece]:
        calls: dict[int, CallPiece] = {}
        for piece in self.pieces:
            if piece.kind is Kind.CALL:
                calls[piece.call] = CallPiece(piece.call, piece.text)
            elif piece.kind is Kind.ARGUMENTS:
                calls.setdefault(piece.call, CallPiece(piece.call, None)).arguments += piece.text
        return list(calls.values())


class MessageBuilder:
    """Turns a reply into deltas. Blanks before a tag are left out, unless they separate words."""

    def __init__(self, markup: Markup) -> None:
        self._markup, self._parser = markup, ReplyParser(markup)
        self._num_calls = 0
        self._has_content = False
        self._last_span: Span | None = None
        self._kind_began = 0  # where the latest spans of one kind begin
        # The blanks with which each part ends so far. They are sent when more of it follows.
        self._blanks = dict.fromkeys((Kind.REASONING, Kind.CONTENT, Kind.ARGUMENTS), "")

    @property
    def made_calls(self) -> bool:
        """Whether the message has calls, and the reply did not end in the middle of one."""
        is_cut = self._parser.ended_in_arguments and self._call_is_wanted
        return self._num_calls > 0 and not is_cut

    def feed(self, text: str) -> Delta:
        return self._delta_of(self._parser.feed(text))

    def finish(self, text: str, *, cut_short: bool) -> Delta:
        """Add the last text. `cut_short` says that the model had more to write."""
        spans = self._parser.feed(text) + self._parser.finish(cut_short=cut_short)
        delta = self._delta_of(spans)
        if (last := self._last_span) and last.kind in self._blanks:  # no tag followed them
            self._add(delta, last.kind, self._blanks[last.kind], last.end)
        return delta

    def _delta_of(self, spans: Iterable[Span]) -> Delta:
        delta = Delta()
        for span in spans:
            if self._last_span and self._last_span.kind is not span.kind:
                self._kind_began = span.start
            self._last_span = span
            if span.kind is Kind.CALL:
                self._num_calls += 1
                self._blanks[Kind.ARGUMENTS] = ""
                self._add(delta, span.kind, span.value, span.end)
            elif span.kind is Kind.GAP and self._has_content:
                self._blanks[Kind.CONTENT] = self._blanks[Kind.CONTENT] or span.value
            elif span.kind is Kind.CONTENT and self._markup.tool_format is None:
                self._add(delta, span.kind, span.value, span.end)  # no tag can follow
            elif span.kind in self._blanks:
                text = self._blanks[span.kind] + span.value
                trimmed = text.rstrip()
                self._blanks[span.kind] = text[len(trimmed) :]
                self._add(delta, span.kind, trimmed, span.end - len(self._blanks[span.kind]))
        return delta

    @property
    def _call_is_wanted(self) -> bool:
        return self._num_calls == 1 or not self._markup.one_call

    def _add(self, delta: Delta, kind: Kind, text: str, end: int) -> None:
        if text and (kind in (Kind.REASONING, Kind.CONTENT) or self._call_is_wanted):
            start = max(end - len(text), self._kind_began)  # its blanks may be from before a tag
            delta.pieces.append(Piece(kind, text, start, end, self._num_calls - 1))
            self._has_content |= kind is Kind.CONTENT
