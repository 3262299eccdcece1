"""From the spans of a reply to what a client is given: reasoning, content and tool calls."""

import dataclasses
from collections.abc import Iterable

from atom_jax.text.cursor import Kind, Span
from atom_jax.text.markup import Markup
from atom_jax.text.reply import ReplyParser


@dataclasses.dataclass
class CallPiece:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclasses.dataclass
class Delta:
    """What a message has gained."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = dataclasses.field(default_factory=list)


class MessageBuilder:
    """Turns a reply into deltas. Blanks before a tag are left out, unless they separate words."""

    def __init__(self, markup: Markup) -> None:
        self._markup, self._parser = markup, ReplyParser(markup)
        self._num_calls = 0
        self._has_content = False
        self._last_kind: Kind | None = None
        # The blanks with which each part ends so far. They are sent when more of it follows.
        self._blanks = dict.fromkeys((Kind.THOUGHT, Kind.CONTENT, Kind.ARGUMENTS), "")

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
        if self._last_kind in self._blanks:  # no tag followed them
            self._add(delta, self._last_kind, self._blanks[self._last_kind])
        return delta

    def _delta_of(self, spans: Iterable[Span]) -> Delta:
        delta = Delta()
        for span in spans:
            self._last_kind = span.kind
            if span.kind is Kind.CALL:
                self._open_call(delta, span.value)
            elif span.kind is Kind.GAP and self._has_content:
                self._blanks[Kind.CONTENT] = self._blanks[Kind.CONTENT] or span.value
            elif span.kind is Kind.CONTENT and self._markup.form is None:  # no tag can follow
                delta.content += span.value
            elif span.kind in self._blanks:
                text = self._blanks[span.kind] + span.value
                trimmed = text.rstrip()
                self._blanks[span.kind] = text[len(trimmed) :]
                self._add(delta, span.kind, trimmed)
        return delta

    @property
    def _call_is_wanted(self) -> bool:
        return self._num_calls == 1 or not self._markup.one_call

    def _open_call(self, delta: Delta, name: str) -> None:
        self._num_calls += 1
        self._blanks[Kind.ARGUMENTS] = ""
        if self._call_is_wanted:
            delta.calls.append(CallPiece(self._num_calls - 1, name))

    def _add(self, delta: Delta, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind is Kind.THOUGHT:
            delta.reasoning += text
        elif kind is Kind.CONTENT:
            delta.content += text
            self._has_content = True
        elif self._call_is_wanted:
            if not delta.calls:
                delta.calls.append(CallPiece(self._num_calls - 1, None))
            delta.calls[-1].arguments += text
