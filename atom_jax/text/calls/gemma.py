"""Reading Gemma 4's calls: `call:name{key:value}`, whose keys are bare and whose quote is a tag."""

import re

from atom_jax.text.calls.json_calls import NAME, CallReader, escaped, is_json
from atom_jax.text.cursor import BLANKS, Kind, Parsing
from atom_jax.text.markup import GEMMA_QUOTE

_WORD = re.compile(r'[^{}\[\],:<"]*')
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # which some templates write


class GemmaReader(CallReader):
    """Writes the arguments as JSON, a token at a time. It takes JSON's own strings too."""

    def _named_call(self) -> Parsing[bool]:
        cursor = self._cursor
        if not (yield from cursor.accept("call:")):
            return False
        name = yield from cursor.skip(NAME)
        if not name or not (yield from cursor.accept("{")):
            return False
        cursor.label(Kind.CALL, name)
        cursor.label(Kind.ARGUMENTS, "{")
        depth = 1
        while depth and not (yield from cursor.peek(*self._format.delimiters)):
            yield from cursor.skip(BLANKS)
            if cursor.at_end:
                break
            if mark := (yield from cursor.accept(*_PUNCTUATION)):
                depth += (mark in "{[") - (mark in "}]")
                cursor.label(Kind.ARGUMENTS, _PUNCTUATION[mark])
            elif (yield from cursor.accept(GEMMA_QUOTE)):
                yield from self._quoted()
            elif (yield from cursor.peek('"')):
                cursor.label(Kind.ARGUMENTS, "")
                yield from self._value(Kind.ARGUMENTS)
                cursor.label(Kind.ARGUMENTS)
            else:
                yield from self._word()
        cursor.label(Kind.ARGUMENTS, "")
        self.ended_in_arguments = depth > 0 and cursor.at_end
        return True

    def _quoted(self) -> Parsing[None]:
        cursor = self._cursor
        cursor.label(Kind.ARGUMENTS, '"')
        if (yield from cursor.seek((GEMMA_QUOTE,), Kind.ARGUMENTS, escaped)):
            yield from cursor.advance(len(GEMMA_QUOTE))
            cursor.label(Kind.ARGUMENTS, '"')

    def _word(self) -> Parsing[None]:
        """A key, a number, a constant, or a string that lacks its quotes."""
        cursor = self._cursor
        start = cursor.position
        yield from cursor.advance(1)  # which may be a `<` that begins no tag
        yield from cursor.skip(_WORD)
        word = cursor.text[start : cursor.position].strip()
        constant, is_key = _PYTHON.get(word, word), (yield from cursor.peek(":"))
        is_constant = (
            not is_key and is_json(constant) and word.lstrip("-") not in ("NaN", "Infinity")
        )
        cursor.label(Kind.ARGUMENTS, constant if is_constant else f'"{escaped(word)}"')
