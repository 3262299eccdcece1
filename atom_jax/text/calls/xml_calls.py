"""Reading calls that have a tag for each argument: Qwen's XML, and GLM's.

Their strings have no quotes, so only the tool's schema tells the text `3` from the number.
"""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from atom_jax.text.calls.json_calls import NAME, CallReader, escaped
from atom_jax.text.cursor import BLANKS, Kind, Parsing
from atom_jax.text.markup import ARG_KEY, ARG_VALUE, END_ARG_KEY, END_ARG_VALUE

_KEY = re.compile(r"[^<>\n]*")
_DEEPEST_SCHEMA = 6  # of references and unions, which may form a cycle
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def _types_of(schema: Any, name: str) -> set[str]:
    """The JSON types that a tool's schema allows an argument. It is empty if that does not say."""
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    level = [properties.get(name)] if isinstance(properties, Mapping) else []
    types: set[str] = set()
    for _ in range(_DEEPEST_SCHEMA):
        distinct = {id(each): each for each in level if isinstance(each, Mapping)}
        level = []
        for each in distinct.values():
            stated = each.get("type")
            types.update(map(str, _listed(stated) or filter(None, [stated])))
            for value in [each["const"]] if "const" in each else _listed(each.get("enum")):
                types |= _JSON_TYPES.get(type(value), set())
            level += [
                part for key in ("anyOf", "oneOf", "allOf") for part in _listed(each.get(key))
            ]
            level.append(_referent(schema, each.get("$ref")))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _referent(schema: Any, reference: Any) -> Any:
    """What a reference such as `#/$defs/City` points to, or `None`."""
    if not isinstance(reference, str):
        return None
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape
        return ast.literal_eval(text)


def _as_json(text: str, types: set[str]) -> str:
    """A value that is not known to be a string. Some templates write Python's `True` and `None`."""
    for parse in (json.loads, _python_literal):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            found = _JSON_TYPES.get(type(value), {"string"})
            if found != {"string"} and (not types or types & found):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return f'"{escaped(text)}"'


class _ArgumentReader(CallReader):
    """Reads arguments that each stand in tags. A subclass finds the names between them."""

    def _arguments(self, name: str, endings: tuple[str, ...], *closers: str) -> Parsing[None]:
        """Read a call's arguments, up to a closing tag. Each value ends at one of the `endings`."""
        cursor, separator = self._cursor, ""
        cursor.label(Kind.CALL, name)
        cursor.label(Kind.ARGUMENTS, "{")
        while (key := (yield from self._next_key())) is not None:
            cursor.label(Kind.ARGUMENTS, f'{separator}"{escaped(key)}": ')
            types, separator = _types_of(self._tools.get(name), key), ", "
            if not (yield from self._typed_value(types, endings)):
                self.ended_in_arguments = True
                return
            yield from cursor.accept(endings[0])
        # Only a tag shows that no more arguments were meant. What comes before it is no content.
        last_tag = yield from cursor.seek((*closers, *self._format.delimiters))
        cursor.label(Kind.ARGUMENTS, "}" if last_tag else "")
        self.ended_in_arguments = last_tag is None

    def _typed_value(self, types: set[str], endings: tuple[str, ...]) -> Parsing[bool]:
        """Read a value, and return whether it was whole. A string is labelled as it comes."""
        cursor = self._cursor
        if types == {"string"}:
            cursor.label(Kind.ARGUMENTS, '"')
            ending = yield from cursor.seek(endings, Kind.ARGUMENTS, escaped)
            cursor.label(Kind.ARGUMENTS, '"' if ending else "")
        else:
            ending = yield from cursor.seek(endings)
            text = cursor.text[cursor.labelled : cursor.position]
            cursor.label(Kind.ARGUMENTS, _as_json(text, types) if ending else text)
        return ending is not None

    def _next_key(self) -> Parsing[str | None]:
        """Pass over the tags before the next value, and return its name; or take nothing."""
        raise NotImplementedError


class QwenReader(_ArgumentReader):
    """`<function=name>`, `<parameter=key>` and a value and `</parameter>`, and `</function>`."""

    # Models sometimes leave out the first. The newline before a tag is no part of the value.
    _ENDINGS = "</parameter>", "\n</parameter>", "\n<parameter=", "\n</function>"

    def _named_call(self) -> Parsing[bool]:
        name = yield from self._tag_value("<function=")
        if not name:
            return False
        yield from self._arguments(name, self._ENDINGS, "</function>")
        if (yield from self._cursor.accept("</function>")):
            self._cursor.label(Kind.MARKUP)
        return True

    def _next_key(self) -> Parsing[str | None]:
        key = yield from self._tag_value("<parameter=")
        if key is not None:
            start = self._cursor.position
            yield from self._cursor.advance(1)
            self._cursor.position = start + self._cursor.text.startswith("\n", start)
        return key

    def _tag_value(self, opening: str) -> Parsing[str | None]:
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.accept(opening)):
            value = yield from cursor.skip(_KEY)
            if (yield from cursor.accept(">")):
                return value.strip()
        cursor.position = start
        return None


class GlmReader(_ArgumentReader):
    """The name, and then `<arg_key>key</arg_key><arg_value>value</arg_value>` for each argument."""

    def _named_call(self) -> Parsing[bool]:
        cursor = self._cursor
        yield from cursor.skip(BLANKS)
        name = yield from cursor.skip(NAME)
        if not name or not (yield from cursor.peek(ARG_KEY, *self._format.delimiters[1:])):
            return False
        yield from self._arguments(name, (END_ARG_VALUE,))
        return True

    def _next_key(self) -> Parsing[str | None]:
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.accept(ARG_KEY)):
            key = yield from cursor.skip(_KEY)
            if (yield from cursor.accept(END_ARG_KEY)) and (yield from cursor.accept(ARG_VALUE)):
                return key.strip()
        cursor.position = start
        return None
