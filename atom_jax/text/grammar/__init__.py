"""Structured output: grammars, compiled once by llguidance, and which tokens they allow next."""

from atom_jax.text.grammar.compiler import Grammar, compile_grammar
from atom_jax.text.grammar.definitions import (
    Definition,
    combine,
    definition_of,
    json_definition,
    parse_schema,
)

__all__ = [
    "Definition",
    "Grammar",
    "combine",
    "compile_grammar",
    "definition_of",
    "json_definition",
    "parse_schema",
]
