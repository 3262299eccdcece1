"""A prompt template, whose `{name}` fields are filled from a row's columns."""

import difflib
import re
from collections.abc import Mapping, Sequence

from atom_jax.entrypoints.batch.cells import find_column, key_of, listed

# A name in braces, or in doubled braces.
_BRACES = re.compile(r"(?P<doubled>\{)?\{(?P<name>[^{}\n]+)\}(?(doubled)\})")
_LATEX_BEFORE = re.compile(r"(\\[A-Za-z]+\*?|[}^_])\Z")  # as in \boxed{x}, \frac{a}{b} and x^{n}
_LONGEST_COMMAND = 40


def names_in(template: str) -> list[str]:
    """What stands in braces, and so may be a column."""
    return [braces["name"] for braces in _BRACES.finditer(template)]


class Template:
    """A template whose fields are matched to a table's columns. Other braces stay as they are."""

    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self._text, self._all_columns = text, columns
        found = {name: find_column(name, columns) for name in names_in(text)}
        self._fields = {name: column for name, column in found.items() if column is not None}
        self.columns = list(dict.fromkeys(self._fields.values()))

    def check_fields(self) -> None:
        """Refuse what looks like a field and is no column, or every prompt would lack it."""
        keys = list(map(key_of, self._all_columns))
        for braces in _BRACES.finditer(self._text):
            name, start = braces["name"], braces.start()
            if name in self._fields or braces["doubled"]:
                continue
            is_latex = _LATEX_BEFORE.search(self._text, max(start - _LONGEST_COMMAND, 0), start)
            is_words = re.fullmatch(r"[\w -]+", name)
            is_misspelt = is_words and difflib.get_close_matches(key_of(name), keys, cutoff=0.8)
            if is_misspelt or (name.isidentifier() and not is_latex):
                raise ValueError(
                    f"The template has {{{name}}}, which is no column. Choose from "
                    f"{listed(self._all_columns)}, or write {{{{{name}}}}} to keep it as text."
                )

    def fill(self, texts: Mapping[str, str]) -> str:
        """The prompt for a row, given the text of each of `columns`."""

        def replace(braces: re.Match[str]) -> str:
            name = braces["name"]
            if name in self._fields:
                text = texts[self._fields[name]]
                return f"{{{text}}}" if braces["doubled"] else text
            is_escape = braces["doubled"] and re.fullmatch(r"[\w -]+", name)
            return f"{{{name}}}" if is_escape else braces[0]

        return _BRACES.sub(replace, self._text)
