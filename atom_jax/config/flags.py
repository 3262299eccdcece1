"""Engine options as command-line flags, each with dashes or underscores."""

import argparse
import json
import re
from typing import Any

from atom_jax.config.compat import keywords
from atom_jax.config.kinds import Option, OptionGroup
from atom_jax.config.parsing import GROUPS

# Name: how to parse its value, its help, and any other spellings. `bool` is a switch, `list` may
# be repeated, and `tuple` takes several values.
Table = dict[str, tuple[Any, ...]]


def _help_of(declared: Option) -> str:
    """The manual's words, without their Markdown."""
    text = declared.help
    if declared.kind.choices:
        text += f". One of {', '.join(declared.kind.choices)}"
    if declared.shown_default:
        text += f" (default: {declared.shown_default})"
    return re.sub(r'[`"[]|\]\(.*?\)', "", text).replace("%", "%%")


def table_of(*groups: type[OptionGroup]) -> Table:
    """The flags of these groups of options."""
    return {
        name: (
            declared.kind.from_flag,
            _help_of(declared),
            *filter(None, [declared.alias]),
            *(other for other, ours in keywords.RENAMED.items() if ours == name),
        )
        for group in groups
        for name, declared in group.declared().items()
    }


def all_flags() -> Table:
    """Our options, and then other engines', which `--help` leaves out."""
    others = {name: (parse, argparse.SUPPRESS) for name, parse in keywords.flags().items()}
    return table_of(*GROUPS) | others


def add_flags(parser: argparse.ArgumentParser, title: str, table: Table) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, text, *aliases) in table.items():
        how: dict[str, Any] = {"type": kind, "metavar": "JSON" if kind is json.loads else "X"}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif kind is list:
            how = {"action": "append", "metavar": "TEXT"}
        elif kind is tuple:
            how = {"nargs": "+", "metavar": "X"}
        elif kind is keywords.any_value:  # it may be a switch
            how |= {"nargs": "?", "const": True}
        shown, short = "--" + name.replace("_", "-"), [a for a in aliases if a.startswith("-")]
        group.add_argument(shown, *short, dest=name, help=text, **how)
        long = {name, *aliases}.difference(short)
        spellings = {f"--{n}" for other in long for n in (other, other.replace("_", "-"))}
        if others := sorted(spellings - {shown}):
            group.add_argument(*others, dest=name, help=argparse.SUPPRESS, **how)
