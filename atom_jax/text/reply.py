"""The state machine that splits a reply, as it arrives, into reasoning, content, calls and markup.

The engine runs it to learn where stop strings apply, and the server to fill in a message.
"""

from atom_jax.text.calls import reader_for
from atom_jax.text.cursor import BLANKS, Cursor, Kind, Parsing, Span
from atom_jax.text.harmony import HarmonyReader
from atom_jax.text.markup import Markup, Phase


class ReplyParser:
    """Labels every character of one reply. Text outside reasoning and calls is content."""

    def __init__(self, markup: Markup) -> None:
        self._tool_format, self._reasoning_format = markup.tool_format, markup.reasoning_format
        self._cursor, self._cut_short = Cursor(markup.open_call), False
        self._harmony = self._calls = None
        if markup.is_harmony:
            self._harmony = HarmonyReader(self._cursor, markup)
        elif markup.tool_format:
            self._calls = reader_for(self._cursor, markup.tool_format, markup.tools)
        self._steps = self._harmony.read() if self._harmony else self._run(markup.phase)

    def feed(self, text: str) -> list[Span]:
        """Add text, and return the spans that have become certain."""
        self._cursor.text += text
        next(self._steps, None)
        spans, self._cursor.spans = self._cursor.spans, []
        return spans

    def finish(self, *, cut_short: bool) -> list[Span]:
        """The remaining spans. `cut_short` says that the model had more to write."""
        self._cursor.ended, self._cut_short = True, cut_short
        return self.feed("")

    @property
    def ended_in_arguments(self) -> bool:
        reader = self._harmony or self._calls
        return reader is not None and reader.ended_in_arguments

    def _run(self, phase: Phase) -> Parsing[None]:
        transitions = {
            Phase.START: self._start,
            Phase.REASONING_OPENED: lambda: self._gap_before(Phase.REASONING),
            Phase.REASONING: self._reasoning,
            Phase.REASONING_CLOSED: lambda: self._gap_before(Phase.ANSWER),
        }
        while phase is not Phase.ANSWER:
            phase = yield from transitions[phase]()
        yield from self._answer()

    def _start(self) -> Parsing[Phase]:
        if not (yield from self._cursor.accept(self._reasoning_format.heading)):
            return Phase.ANSWER
        self._cursor.label(Kind.MARKUP)
        return Phase.REASONING_OPENED

    def _gap_before(self, phase: Phase) -> Parsing[Phase]:
        yield from self._cursor.skip(BLANKS)
        self._cursor.label(Kind.GAP)
        return phase

    def _reasoning(self) -> Parsing[Phase]:
        """Read the reasoning. A call in it counts only if the model ends without closing it."""
        cursor, closer = self._cursor, self._reasoning_format.closer
        openers = (self._tool_format.opener,) if self._tool_format else ()
        yield from cursor.seek((closer, *openers), Kind.REASONING)
        closed = yield from cursor.seek((closer,))
        if not closed and not self._cut_short:
            cursor.put_back()
            yield from self._up_to_a_call(Kind.REASONING)
            return Phase.ANSWER
        cursor.label(Kind.REASONING)
        yield from cursor.accept(closer)
        cursor.label(Kind.MARKUP)
        return Phase.REASONING_CLOSED

    def _answer(self) -> Parsing[None]:
        if self._calls:
            yield from self._calls.read()  # only here may a call come without its tag
        while (yield from self._up_to_a_call(Kind.CONTENT)):
            pass

    def _up_to_a_call(self, kind: Kind) -> Parsing[bool]:
        """Label text as `kind`, and read the call that ends it. Returns whether there was one."""
        cursor = self._cursor
        if self._tool_format is None or self._calls is None:
            yield from cursor.label_rest(kind)
            return False
        while opener := (yield from cursor.seek((self._tool_format.opener,), kind)):
            if (yield from self._calls.read()):
                return True
            yield from cursor.advance(len(opener))  # it was only mentioned
        return False


def open_call_in(prefill: str, markup: Markup) -> str:
    """The call that the final message of a prompt has begun and not finished, if any."""
    form, answer = markup.tool_format, prefill.rpartition(markup.reasoning_format.closer)[2]
    if form is None or markup.may_reason or markup.is_harmony:
        return ""
    _, opener, rest = answer.rpartition(form.opener)
    parser = ReplyParser(Markup(tool_format=form, tools=markup.tools))
    kinds = {span.kind for span in parser.feed(opener + rest)}
    closed = form.closer in rest if form.closer else Kind.MARKUP in kinds
    return "" if closed or Kind.CONTENT in kinds else (opener + rest).lstrip()
