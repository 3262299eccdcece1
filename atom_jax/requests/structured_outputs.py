"""`StructuredOutputsParams`: the form that a completion must take."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must take: exactly one of the first five fields.

    Attributes:
        json: A JSON schema as a dict, as text, or as a pydantic model.
        regex: A pattern in Rust's syntax, which the whole text must match.
        choice: The texts to choose among.
        grammar: llguidance's Lark, or GBNF.
        json_object: `True` allows any JSON object.
        whitespace_pattern: A regex for the whitespace between JSON's tokens.
        disable_any_whitespace: Allow no such whitespace.

    Example:
        verdict = StructuredOutputsParams(choice=["yes", "no"])
        atom_jax.generate(params, "Is water wet?", SamplingParams(structured_outputs=verdict))
    """

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False

    def __post_init__(self) -> None:
        forms = self.json, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(form is not None for form in forms) != 1:
            raise ValueError("Pass exactly one of json, regex, choice, grammar and json_object.")
        for name in ("regex", "grammar", "whitespace_pattern"):
            text = getattr(self, name)
            if not isinstance(text, str | None):
                raise TypeError(f"{name} must be text; got {text!r:.60}")
            if text and (half := re.search("[\ud800-\udfff]", text)):
                raise ValueError(f"{name} has a lone surrogate, {half[0]!r}. Remove it.")
        if self.choice is not None:
            listed = isinstance(self.choice, Iterable) and not isinstance(self.choice, str)
            object.__setattr__(self, "choice", list(self.choice) if listed else [])
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise ValueError("choice must be a list of at least one string.")
        spacings = bool(self.whitespace_pattern) + bool(self.disable_any_whitespace)
        if spacings > (self.json is not None or bool(self.json_object)):
            raise ValueError(
                "Pass one of whitespace_pattern and disable_any_whitespace, and for JSON only."
            )


class GuidedDecodingParams(StructuredOutputsParams):
    """`StructuredOutputsParams`, under its older name."""


class GuidedDecodingRequest(StructuredOutputsParams):
    """`StructuredOutputsParams`, with `guided_` before each field."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{name.removeprefix("guided_"): value for name, value in fields.items()})
