"""Reading DeepSeek's calls: a list of them, each a name and JSON, which V3 puts in a code block."""

from atom_jax.text.calls.json_calls import NAME, CallReader
from atom_jax.text.cursor import BLANKS, Kind, Parsing
from atom_jax.text.markup import CALL_BEGIN, CALL_END, SEPARATOR


class DeepseekReader(CallReader):
    def _named_call(self) -> Parsing[bool]:
        cursor, found = self._cursor, False
        while name := (yield from self._name()):
            found = True
            yield from self._stream_arguments(name)
            yield from cursor.accept("```")
            yield from cursor.accept(CALL_END)
            cursor.label(Kind.MARKUP)
        return found

    def _name(self) -> Parsing[str | None]:
        """Pass over a call up to its arguments. V3 has its type where V3.1 has its name."""
        cursor = self._cursor
        if not (yield from cursor.accept(CALL_BEGIN)):
            return None
        yield from cursor.skip(BLANKS)
        name = yield from cursor.skip(NAME)
        if not (yield from cursor.accept(SEPARATOR)):
            return None
        name = (yield from cursor.skip(NAME)) or name
        yield from cursor.accept("```json")
        return name if (yield from cursor.peek("{")) else None
