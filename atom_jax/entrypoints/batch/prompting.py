"""From a row to its prompt: a column, a template, or a conversation."""

import ast
import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from atom_jax.checks import check_switches
from atom_jax.entrypoints.batch.cells import (
    Row,
    find_column,
    listed,
    plain,
    require_column,
    text_of,
)
from atom_jax.text.chat import render_chat

logger = logging.getLogger("atom_jax")

_BRACES = re.compile(r"\{([^{}\n]+)\}")
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{.*["']role["']""", re.DOTALL)


def _messages_in(cell: Any) -> list[Any] | None:
    """A list of them, or its text: JSON, or what pandas writes to a CSV file."""
    if isinstance(cell, str) and _LIKE_MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return list(parse(cell.strip()))
    return cell if isinstance(cell, list) and isinstance(cell[0], dict) else None


@dataclasses.dataclass(frozen=True)
class Prompting:
    column: str | None = None
    template: str | None = None
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_switches(chat=self.chat)
        for name in ("column", "template", "system"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name} must be text; got {getattr(self, name)!r:.60}")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise TypeError("chat_template_kwargs must be a dict of the template's variables.")

    @property
    def wanted(self) -> list[str]:
        """Names that may be columns."""
        names = [self.column] * (self.column is not None) + _BRACES.findall(self.template or "")
        return list(dict.fromkeys(map(str, names)))


class Prompter:
    """A `Prompting`, with its names matched to a table's columns."""

    def __init__(self, prompting: Prompting, columns: Sequence[str]) -> None:
        self._options, column = prompting, prompting.column
        self._chat = prompting.chat or prompting.system is not None
        self._chat |= prompting.chat_template_kwargs is not None
        found = {
            name: find_column(name, columns) for name in _BRACES.findall(prompting.template or "")
        }
        self._fields = {name: column for name, column in found.items() if column is not None}
        if column is not None:
            self._needed = [require_column(column, columns)]
        else:
            self._needed = list(self._fields.values() if prompting.template else columns)
        self.columns = list(dict.fromkeys([*self._needed, *self._fields.values()]))
        if prompting.template is None:
            if len(self._needed) != 1:
                raise ValueError(f"Pass --column or --template. There are {listed(columns)}.")
        elif not self._fields or (column and self._needed[0] not in self._fields.values()):
            raise ValueError(
                f"The template does not use {f'the column {column!r}' if column else 'a column'}. "
                f"Write a name in braces, such as {{{(self._needed or columns)[0]}}}."
            )
        if others := [name for name in found if name.isidentifier() and name not in self._fields]:
            logger.warning("These are not columns, so they stay in braces: %s.", listed(others))

    def __call__(self, row: Row, tokenizer: Any, label: str) -> Any:
        cells, options = [plain(row.get(name)) for name in self._needed], self._options
        if not any(text_of(cell).strip() and cell != [] for cell in cells):
            raise ValueError(f"{label} is blank in {listed(self._needed)}. Fill it in, or drop it.")
        prompt, messages = cells[0], None
        if options.template is not None:
            filled = {name: text_of(row.get(column)) for name, column in self._fields.items()}
            prompt = _BRACES.sub(lambda braces: filled.get(braces[1], braces[0]), options.template)
        elif isinstance(prompt, dict) or (
            isinstance(prompt, list) and not isinstance(prompt[0], dict | int)
        ):
            raise ValueError(
                f"{label} has {text_of(prompt):.60}, which is not text, messages or token ids. "
                "A JSON file must list its rows, as pandas does with orient='records'."
            )
        elif (messages := _messages_in(prompt)) is None and not isinstance(prompt, list):
            prompt = text_of(prompt)
        if messages is None and not self._chat:
            return prompt
        messages = messages or [{"role": "user", "content": prompt}]
        if options.system is not None and messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": options.system}, *messages]
        variables = {"add_generation_prompt": True, **(options.chat_template_kwargs or {})}
        return render_chat(tokenizer, messages, label, **variables)
