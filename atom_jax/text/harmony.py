"""Harmony, gpt-oss's format. A reply is several messages, whose headers tell what each is."""

import re

from atom_jax.text.calls.json_calls import is_json
from atom_jax.text.cursor import Cursor, Kind, Parsing
from atom_jax.text.markup import CHANNEL, END, END_CALL, END_TURN, MESSAGE, START, Markup, Phase

_ENDINGS = END, END_CALL, END_TURN
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class HarmonyReader:
    """Labels a whole reply. A message to a tool is a call, and one of analysis is reasoning."""

    def __init__(self, cursor: Cursor, markup: Markup) -> None:
        self._cursor, self._markup = cursor, markup
        self.ended_in_arguments = False

    def read(self) -> Parsing[None]:
        cursor = self._cursor
        # The prompt has begun the first header, so a recipient may come at once.
        in_header = self._markup.phase is Phase.START and (yield from cursor.peek("to="))
        while in_header or (yield from cursor.seek((START, CHANNEL, *_ENDINGS), Kind.CONTENT)):
            in_header = False
            if (yield from cursor.accept(*_ENDINGS)):
                cursor.label(Kind.MARKUP)
            else:
                yield from self._message()

    def _message(self) -> Parsing[None]:
        """A header, and the text after it unless that is content."""
        cursor = self._cursor
        has_text = (yield from cursor.seek((MESSAGE, *_ENDINGS))) == MESSAGE
        header = cursor.text[cursor.labelled : cursor.position]
        yield from cursor.accept(MESSAGE)
        recipient = _RECIPIENT.search(header)
        if has_text and recipient and self._markup.tool_format:
            cursor.label(Kind.CALL, recipient[1])
            start = cursor.position
            ending = yield from cursor.seek((START, *_ENDINGS), Kind.ARGUMENTS)
            # The last ending is an end-of-sequence token, which the text may lack.
            self.ended_in_arguments = not ending and not is_json(cursor.text[start:])
            return
        cursor.label(Kind.MARKUP)
        if has_text and _ANALYSIS.search(header):
            yield from cursor.seek((START, CHANNEL, *_ENDINGS), Kind.REASONING)
