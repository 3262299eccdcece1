"""Rewriting a JSON schema into one that llguidance can enforce, and that allows nothing more.

This runs in the trial process, so it imports nothing from the package.
"""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Schema = dict[str, Any]

# The keywords that hold other schemas: by name; or else one, or a list of them.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", *_COMBINATIONS)

_ANY_TEXT_FORMATS = ("path", "password", "binary")  # pydantic's Path, SecretStr and bytes
_ANNOTATIONS = {"type", "title", "description"}


def _subschemas(root: Schema) -> Iterator[Schema]:
    """The root and every schema in it. Each may be changed before its own are looked for."""
    unvisited: list[Any] = [root]
    while unvisited:
        if isinstance(schema := unvisited.pop(), list):
            unvisited += schema
        elif isinstance(schema, dict):
            yield schema
            unvisited += [schema.get(keyword) for keyword in _IN_PLACE]
            for keyword in _BY_NAME:
                if isinstance(schema.get(keyword), dict):
                    unvisited += schema[keyword].values()


def _uuid_pattern(format_name: object) -> str | None:
    if not (found := re.fullmatch("uuid([1-8]?)", str(format_name))):
        return None
    digit = "[0-9a-fA-F]"
    version, variant = (found[1], "[89abAB]") if found[1] else (digit, digit)
    groups = f"{digit}{{8}}", f"{digit}{{4}}", f"{version}{digit}{{3}}", f"{variant}{digit}{{3}}"
    return f"^{'-'.join(groups)}-{digit}{{12}}$"


def _rewrite_format(schema: Schema) -> None:
    name = schema.get("format")
    if name in _ANY_TEXT_FORMATS:
        del schema["format"]
    elif name != "uuid" and "pattern" not in schema and (pattern := _uuid_pattern(name)):
        schema["pattern"] = pattern
        del schema["format"]


def _resolved(schema: Schema, root: Schema) -> Any:
    """What a reference to one of the root's definitions stands for."""
    if schema.keys() == {"$ref"} and (found := re.fullmatch(r"#/\$defs/(\w+)", schema["$ref"])):
        return root.get("$defs", {}).get(found[1], schema)
    return schema


def _pattern_of_names(names: Schema) -> str | None:
    keywords = names.keys() - _ANNOTATIONS
    if keywords == {"pattern"}:
        return names["pattern"]
    if keywords == {"format"}:
        return "" if names["format"] in _ANY_TEXT_FORMATS else _uuid_pattern(names["format"])
    if keywords <= {"minLength", "maxLength"}:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _rewrite_property_names(schema: Schema, root: Schema) -> None:
    """A map with restricted keys, such as `dict[Enum, int]`. Other uses are left to be refused."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or {"properties", "patternProperties"} & schema.keys():
        return
    names, values = _resolved(names, root), schema.get("additionalProperties", True)
    listed = [names["const"]] if "const" in names else names.get("enum")
    is_only_listed = len(names.keys() - _ANNOTATIONS) == 1
    if listed and is_only_listed and all(isinstance(name, str) for name in listed):
        schema["properties"] = dict.fromkeys(listed, values)
    elif (pattern := _pattern_of_names(names)) is not None:
        schema["patternProperties"] = {pattern: values}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _require_discriminator(schema: Schema) -> None:
    """A tagged union is read by its tag, even where each member gives the tag a default."""
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and "propertyName" in discriminator and "oneOf" in schema:
        tagged = {"type": "object", "required": [discriminator["propertyName"]]}
        schema["oneOf"] = [{"allOf": [member, tagged]} for member in schema["oneOf"]]


def _offers_keys_that_do_not_exist(
    schema: Schema, declared: list[str], byte_vocabulary: "LLTokenizer"
) -> bool:
    """Whether llguidance would allow a comma for an undeclared key, and then find none."""
    from llguidance import LLMatcher

    patterns = schema["patternProperties"]
    only_undeclared = {
        "type": "object",
        "properties": dict.fromkeys(declared, False),
        "patternProperties": {pattern: value is not False for pattern, value in patterns.items()},
        "additionalProperties": schema.get("additionalProperties") is not False,
        "minProperties": 1,
    }
    source = json.dumps({"grammars": [{"json_schema": only_undeclared}]})
    matcher = LLMatcher(byte_vocabulary, source, log_level=0)
    return not matcher.is_error() and not matcher.consume_tokens(list(b'{"'))


def _fold_spent_patterns(schema: Schema, byte_vocabulary: "LLTokenizer") -> None:
    """Patterns that match only declared properties become part of those properties' schemas."""
    if not schema.get("patternProperties"):
        return
    properties = schema.get("properties", {})
    declared = list(dict.fromkeys([*properties, *schema.get("required", [])]))
    if not _offers_keys_that_do_not_exist(schema, declared, byte_vocabulary):
        return
    patterns, others = schema.pop("patternProperties"), schema.get("additionalProperties", True)
    schema["properties"], schema["additionalProperties"] = {}, False
    for name in declared:
        parts = [properties[name]] if name in properties else []
        parts += [value for pattern, value in patterns.items() if re.search(pattern, name)]
        schema["properties"][name] = {"allOf": parts} if parts else others


def make_enforceable(root: Schema, byte_vocabulary: "LLTokenizer") -> None:
    """Change the schema in place. In `byte_vocabulary`, a byte's token id is its value."""
    try:
        for schema in _subschemas(root):
            _rewrite_format(schema)
            _rewrite_property_names(schema, root)
            _require_discriminator(schema)
            _fold_spent_patterns(schema, byte_vocabulary)
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(
            f"The schema does not compile: a keyword is malformed ({error})."
        ) from None
