"""A Griffe extension that turns our docstrings' conventions into the reference's Markdown."""

import re
import textwrap
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^Example:\n((?:    .*\n?|\n)+)", re.MULTILINE)
_PAGE = re.compile(r"\bdocs/([\w-]+\.md(?:#[\w-]+)?)")


# Griffe would take what follows the first space of `text, token_ids:` for a type.
_SEVERAL_NAMES = re.compile(r"^    \w+(?:, \w+)+:", re.MULTILINE)


class Markdown(griffe.Extension):
    """Shows an `Example:` as Python code, and makes a link of a page such as docs/engine.md."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _PAGE.sub(r"[\g<0>](../\1)", obj.docstring.value)
            text = _SEVERAL_NAMES.sub(lambda names: names[0].replace(", ", ",\xa0"), text)
            obj.docstring.value = _EXAMPLE.sub(_fenced, text)


def _fenced(example: re.Match[str]) -> str:
    return f"**Example:**\n\n```python\n{textwrap.dedent(example[1]).strip()}\n```\n\n"
