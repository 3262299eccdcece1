"""Reading tool calls whose arguments are JSON: the formats of Hermes, Llama 3 and Mistral."""

import json
import re
from collections.abc import Mapping
from typing import Any

from atom_jax.text.cursor import BLANKS, Cursor, Kind, Parsing
from atom_jax.text.markup import ARGS, CALL_ID, ToolFormat

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("id", "type")  # some models copy these from OpenAI's calls
NAME = re.compile(r"[\w.-]*")
SCALAR = re.compile(r"[\w.+-]*")  # a number, true, false or null
_SPARE_BRACKETS = re.compile(r"[\s}\]]*")


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)  # models do write newlines in strings
    except (ValueError, RecursionError):
        return False
    return True


def escaped(text: str) -> str:
    """A part of a string, as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _arguments_in(value: str) -> str:
    """The arguments that a JSON value stands for. Some models put them inside a string."""
    if value.startswith('"') and is_json(value):
        value = json.loads(value, strict=False)
    return "{}" if value in ("", "null") else value


class CallReader:
    """Reads calls at a cursor. Text is labelled only once it is known to be a call."""

    def __init__(self, cursor: Cursor, form: ToolFormat, tools: Mapping[str, Any]) -> None:
        self._cursor, self._format, self._tools = cursor, form, tools
        self.ended_in_arguments = False

    def read(self) -> Parsing[bool]:
        """Read the calls that begin at the cursor. If there is none, nothing is taken."""
        cursor, form = self._cursor, self._format
        tagged = bool((yield from cursor.accept(form.opener)))
        if tagged and not (yield from cursor.peek("[", "{")):
            found = yield from self._named_call()
        else:
            found = (tagged or form.bare) and (yield from self._objects(tagged))
        cursor.put_back()
        if found:
            yield from self._ending()
        return found

    def _ending(self) -> Parsing[None]:
        """The closing tag, with any brackets too many before it, and the blanks after the calls."""
        cursor, closer = self._cursor, self._format.closer
        if closer:
            yield from cursor.skip(_SPARE_BRACKETS)
            if (yield from cursor.accept(closer)):
                cursor.label(Kind.MARKUP)
            cursor.put_back()
        yield from cursor.skip(BLANKS)
        cursor.label(Kind.GAP)

    def _named_call(self) -> Parsing[bool]:
        """Parse a call that is no JSON object: here `name[ARGS]{...}`, as newer Mistrals write.

        The readers of other syntaxes override this.
        """
        cursor = self._cursor
        if ARGS not in self._format.inner_tags:
            return False
        yield from cursor.skip(BLANKS)
        name = yield from cursor.skip(NAME)
        if (yield from cursor.accept(CALL_ID)):
            yield from cursor.skip(NAME)
        yield from cursor.accept(ARGS)
        if not name or not (yield from cursor.peek("{")):
            return False
        yield from self._stream_arguments(name)
        return True

    def _objects(self, tagged: bool) -> Parsing[bool]:
        """Calls that are JSON objects, in a list or just in a row."""
        cursor, found = self._cursor, False
        listed = yield from cursor.accept("[")
        while (yield from cursor.accept("{")) and (yield from self._object(tagged)):
            found = True
            yield from cursor.accept(",", ";")
        cursor.put_back()
        if found and listed:
            yield from cursor.accept(",")
            if (yield from cursor.accept("]")):
                cursor.label(Kind.MARKUP)
        return found

    def _object(self, tagged: bool) -> Parsing[bool]:
        """An object, from after its brace. Returns whether it was a call.

        Without a tag, it is one only if it names a known tool and gives arguments.
        """
        cursor = self._cursor
        name = arguments = None
        has_other_keys = False
        while (key := (yield from self._key())) is not None:
            if key == "name":
                name = yield from self._string()
                if not name or not (tagged or name in self._tools):
                    return False
            elif key in _ARGUMENT_KEYS and name and (yield from cursor.peek("{")):
                yield from self._stream_arguments(name)
                yield from self._rest_of_object()
                return True
            elif key in _ARGUMENT_KEYS:
                if (value := (yield from self._value())) is None:
                    return False
                arguments = _arguments_in(value)
            else:
                has_other_keys |= key not in _LABEL_KEYS
                if (has_other_keys and not tagged) or (yield from self._value()) is None:
                    return False
            if not (yield from cursor.accept(",")):
                break

        # Other keys may be the arguments in a shape of the model's own, which must not be lost.
        takes_none = tagged and not has_other_keys
        closer = self._format.closer
        closed = (yield from cursor.accept("}")) or (closer and (yield from cursor.peek(closer)))
        if not closed or not name or (arguments is None and not takes_none):
            return False
        cursor.label(Kind.CALL, name)
        cursor.label(Kind.ARGUMENTS, arguments or "{}")
        return True

    def _rest_of_object(self) -> Parsing[None]:
        """What follows a call's arguments, up to its closing brace."""
        cursor = self._cursor
        while (yield from cursor.accept(",")) and (yield from self._key()) is not None:
            if (yield from self._value()) is None:
                break
        if (yield from cursor.accept("}")):
            cursor.label(Kind.MARKUP)
        cursor.put_back()

    def _stream_arguments(self, name: str) -> Parsing[None]:
        yield from self._cursor.skip(BLANKS)
        self._cursor.label(Kind.CALL, name)
        arguments = yield from self._value(Kind.ARGUMENTS)
        self._cursor.label(Kind.ARGUMENTS)
        self.ended_in_arguments = arguments is None and self._cursor.at_end

    def _key(self) -> Parsing[str | None]:
        key = yield from self._string()
        return key if key is not None and (yield from self._cursor.accept(":")) else None

    def _string(self) -> Parsing[str | None]:
        if not (yield from self._cursor.peek('"')):
            return None
        text = yield from self._value()
        return json.loads(text, strict=False) if text and is_json(text) else None

    def _value(self, kind: Kind | None = None) -> Parsing[str | None]:
        """The text of one JSON value, or `None` if a tag or the reply's end comes before its end.

        A tag inside a string may be quoted, or may follow a quote that was never closed. It
        counts as quoted if the whole value turns out to be JSON.
        """
        cursor, tags = self._cursor, self._format.delimiters
        yield from cursor.skip(BLANKS)
        if not (yield from cursor.peek("{", "[", '"')):
            return (yield from cursor.skip(SCALAR)) or None

        start, depth, in_string = cursor.position, 0, False
        value = first_tag = None
        while value is None:
            marks = ('"', "\\") if in_string else ('"', "{", "}", "[", "]")
            mark = yield from cursor.seek(tags + marks, kind)
            if mark is None or (mark in tags and not in_string):
                break
            if mark in tags and first_tag is None:
                first_tag, kind = cursor.position, None  # from here, nothing is certain
            yield from cursor.advance(2 if mark == "\\" else len(mark))
            in_string ^= mark == '"'
            depth += (mark in ("{", "[")) - (mark in ("}", "]"))
            if not in_string and not depth:
                value = cursor.text[start : cursor.position]

        if first_tag is not None and not (value and is_json(value)):
            cursor.position = first_tag
            return None
        return value
