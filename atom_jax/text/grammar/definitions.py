"""The forms that output can be asked to take, written as llguidance's grammars."""

import json
from typing import Any

from atom_jax.requests import StructuredOutputsParams

# One gap between the tokens of JSON. It is bounded, or a model could write blanks for ever.
WHITESPACE = r"[ ]|\n[ \t]{0,32}"

Definition = dict[str, Any]  # an entry of llguidance's list of grammars


def parse_schema(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The JSON schema is not JSON ({error}). Correct it.") from None


def json_definition(schema: Any, whitespace: str | None = WHITESPACE) -> Definition:
    """The grammar of a JSON schema, given as a dict, its text, or a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        from atom_jax.text.grammar.pydantic_schemas import schema_of  # pydantic is optional

        schema = schema_of(schema)
    elif isinstance(schema, str):
        schema = parse_schema(schema)
    if not isinstance(schema, dict):
        raise TypeError(f"A JSON schema must be an object or a pydantic model; got {schema!r:.60}")
    return {"json_schema": schema | {"x-guidance": _options(schema.get("x-guidance"), whitespace)}}


def _options(given: Any, whitespace: str | None) -> dict[str, Any]:
    """llguidance's options for a schema: the schema's own, and ours where it names none."""
    if not isinstance(given := given or {}, dict):
        raise TypeError(f"x-guidance must be an object of llguidance's options; got {given!r:.60}")
    options = {"json_allow_general_unicode_escapes": True} | given
    has_spacing = given.keys() & {"whitespace_pattern", "whitespace_flexible"}
    if has_spacing and whitespace == WHITESPACE:
        return options
    return options | {"whitespace_pattern": whitespace, "whitespace_flexible": bool(whitespace)}


def definition_of(wanted: StructuredOutputsParams) -> Definition:
    from llguidance import regex_to_lark

    if wanted.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(wanted.regex, 'd')}/"}  # \d is 0 to 9
    if wanted.choice is not None:
        # One terminal, since a rule may have only 2,000 alternatives.
        return {"lark_grammar": "start: ANY\nANY: " + " | ".join(map(json.dumps, wanted.choice))}
    if wanted.grammar is not None:
        return {"lark_grammar": wanted.grammar}  # or GBNF, which the trial compilation converts
    whitespace = None if wanted.disable_any_whitespace else wanted.whitespace_pattern or WHITESPACE
    return json_definition({"type": "object"} if wanted.json_object else wanted.json, whitespace)


def combine(lark: str, parts: dict[str, Definition]) -> StructuredOutputsParams:
    """A Lark grammar that refers to each of `parts` as `@name`."""
    named = [part | {"name": name} for name, part in parts.items()]
    grammars = {"grammars": [{"lark_grammar": lark}, *named]}
    return StructuredOutputsParams(grammar=json.dumps(grammars))


def source_of(wanted: StructuredOutputsParams) -> str:
    """The text of llguidance's list of grammars."""
    if wanted.grammar is not None and wanted.grammar.lstrip().startswith("{"):
        return wanted.grammar
    try:
        return json.dumps({"grammars": [definition_of(wanted)]})
    except RecursionError:
        raise ValueError("The schema is nested too deeply. Flatten it with $defs.") from None


def takes_every_escape(source: str) -> bool:
    """Whether a list of grammars is JSON, perhaps inside markup, with no escape switched off."""
    first, *parts = json.loads(source)["grammars"]
    schemas = [grammar.get("json_schema") for grammar in parts or [first]]
    return all(
        isinstance(schema, dict)
        and (options := schema.get("x-guidance", {})).get("json_allow_general_unicode_escapes")
        and "json_allowed_escapes" not in options
        for schema in schemas
    )
