"""From a row to its prompt: a column, a template, or a conversation."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from atom_jax.checks import check_switches
from atom_jax.config import Tokenizer
from atom_jax.entrypoints.batch.cells import (
    Row,
    Unreadable,
    listed,
    plain,
    require_column,
    text_of,
)
from atom_jax.entrypoints.batch.templates import Template, names_in
from atom_jax.text.chat import render_chat
from atom_jax.text.prompts import check_characters

_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{.*["']role["']""", re.DOTALL)


def _messages_in(cell: Any) -> list[Any] | None:
    """A list of them, or its text: JSON, or what pandas writes to a CSV file."""
    if isinstance(cell, str) and _LIKE_MESSAGES.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                return list(parse(cell.strip()))
    return cell if isinstance(cell, list) and isinstance(cell[0], dict) else None


def _read_cell(row: Row, column: str, label: str) -> Any:
    """A cell as the model is to read it: bytes are UTF-8 text."""
    cell = row.get(column)
    if isinstance(cell, Unreadable):
        raise ValueError(f"{label} has no value in {column!r}: {cell.reason}")
    try:
        return plain(cell, decode=bytes.decode)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{label} has bytes in {column!r} that are not UTF-8 ({error}). Decode them to text."
        ) from None


@dataclasses.dataclass(frozen=True)
class Prompting:
    """The options that say how a row becomes a prompt."""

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
        names = [self.column] * (self.column is not None) + names_in(self.template or "")
        return list(dict.fromkeys(map(str, names)))


class Prompter:
    """A `Prompting`, with its names matched to a table's columns."""

    def __init__(self, prompting: Prompting, columns: Sequence[str]) -> None:
        self._options, column = prompting, prompting.column
        self._chat = prompting.chat or prompting.system is not None
        self._chat |= prompting.chat_template_kwargs is not None
        text = prompting.template
        self._template = None if text is None else Template(text, columns)
        fields = self._template.columns if self._template else []
        if column is not None:
            self._needed = [require_column(column, columns)]
        else:
            self._needed = list(fields if self._template else columns)
        self.columns = list(dict.fromkeys([*self._needed, *fields]))
        if self._template is None:
            if len(self._needed) != 1:
                raise ValueError(f"Pass --column or --template. There are {listed(columns)}.")
        elif not fields or self._needed[0] not in fields:
            raise ValueError(
                f"The template does not use {f'the column {column!r}' if column else 'a column'}. "
                f"Write a name in braces, such as {{{(self._needed or columns)[0]}}}."
            )
        else:
            self._template.check_fields()

    def __call__(self, row: Row, tokenizer: Tokenizer, max_model_len: int, label: str) -> Any:
        """The row's text, token ids or rendered chat. Errors begin with `label`."""
        options = self._options
        cells = {column: _read_cell(row, column, label) for column in self.columns}
        texts = {column: text_of(cell) for column, cell in cells.items()}
        for column, text in texts.items():  # parsing a huge cell as messages takes gigabytes
            check_characters(text, max_model_len, f"{label}'s {column!r}")
        if not any(texts[column].strip() and cells[column] != [] for column in self._needed):
            raise ValueError(f"{label} is blank in {listed(self._needed)}. Fill it in, or drop it.")
        prompt, messages = cells[self._needed[0]], None
        if self._template is not None:
            prompt = self._template.fill(texts)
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
        first_role = messages[0].get("role") if isinstance(messages[0], dict) else None
        if options.system is not None and first_role not in ("system", "developer"):
            messages = [{"role": "system", "content": options.system}, *messages]
        variables = {"add_generation_prompt": True, **(options.chat_template_kwargs or {})}
        return render_chat(tokenizer, messages, label, **variables)
