"""The state machine that splits a reply, as it arrives, into thought, content, calls and markup.

The engine runs it to learn where stop strings apply, and the server to fill in a message.
"""

from atom_jax.text.calls import reader_for
from atom_jax.text.cursor import BLANKS, Cursor, Kind, Parsing, Span
from atom_jax.text.harmony import HarmonyReader
from atom_jax.text.markup import Markup, Phase


class ReplyParser:
    """Labels every character of one reply. Text that is no thought and no call is content."""

    def __init__(self, markup: Markup) -> None:
        self._form, self._cursor = markup.form, Cursor(markup.open_call)
        self._thought_format, self._cut_short = markup.thought, False
        self._harmony = self._calls = None
        if markup.is_harmony:
            self._harmony = HarmonyReader(self._cursor, markup)
        elif markup.form:
            self._calls = reader_for(self._cursor, markup.form, markup.tools)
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
            Phase.THOUGHT_OPENED: lambda: self._gap_before(Phase.THOUGHT),
            Phase.THOUGHT: self._thought,
            Phase.THOUGHT_CLOSED: lambda: self._gap_before(Phase.ANSWER),
        }
        while phase is not Phase.ANSWER:
            phase = yield from transitions[phase]()
        yield from self._answer()

    def _start(self) -> Parsing[Phase]:
        if not (yield from self._cursor.accept(self._thought_format.heading)):
            return Phase.ANSWER
        self._cursor.label(Kind.MARKUP)
        return Phase.THOUGHT_OPENED

    def _gap_before(self, phase: Phase) -> Parsing[Phase]:
        yield from self._cursor.skip(BLANKS)
        self._cursor.label(Kind.GAP)
        return phase

    def _thought(self) -> Parsing[Phase]:
        """A call in a thought is a draft, unless the model ends without closing the thought."""
        cursor, closer = self._cursor, self._thought_format.closer
        openers = (self._form.opener,) if self._form else ()
        yield from cursor.seek((closer, *openers), Kind.THOUGHT)
        closed = yield from cursor.seek((closer,))
        if not closed and not self._cut_short:
            cursor.put_back()
            yield from self._up_to_a_call(Kind.THOUGHT)
            return Phase.ANSWER
        cursor.label(Kind.THOUGHT)
        yield from cursor.accept(closer)
        cursor.label(Kind.MARKUP)
        return Phase.THOUGHT_CLOSED

    def _answer(self) -> Parsing[None]:
        if self._calls:
            yield from self._calls.read()  # only here may a call come without its tag
        while (yield from self._up_to_a_call(Kind.CONTENT)):
            pass

    def _up_to_a_call(self, kind: Kind) -> Parsing[bool]:
        """Label text as `kind`, and read the call that ends it. Returns whether there was one."""
        cursor = self._cursor
        if self._form is None or self._calls is None:
            yield from cursor.label_rest(kind)
            return False
        while opener := (yield from cursor.seek((self._form.opener,), kind)):
            if (yield from self._calls.read()):
                return True
            yield from cursor.advance(len(opener))  # it was only mentioned
        return False


def open_call_in(prefill: str, markup: Markup) -> str:
    """The call that the final message of a prompt has begun and not finished, if any."""
    form, answer = markup.form, prefill.rpartition(markup.thought.closer)[2]
    if form is None or markup.may_think or markup.is_harmony:
        return ""
    _, opener, rest = answer.rpartition(form.opener)
    parser = ReplyParser(Markup(form=form, tools=markup.tools))
    kinds = {span.kind for span in parser.feed(opener + rest)}
    closed = form.closer in rest if form.closer else Kind.MARKUP in kinds
    return "" if closed or Kind.CONTENT in kinds else (opener + rest).lstrip()
