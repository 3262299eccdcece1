"""The grammar of a whole reply: a free thought, and then valid calls or valid content."""

import json
import re
from collections.abc import Mapping

from atom_jax.requests import StructuredOutputsParams
from atom_jax.text.grammar import Definition, combine, definition_of, json_definition
from atom_jax.text.markup import ARGS, END_THINK, LLAMA, MISTRAL, THINK, Markup, Phase

_ANYTHING = "/(?s:.*)/"


def enforce(
    markup: Markup,
    content: StructuredOutputsParams | None,
    strict: bool,
    added_tokens: Mapping[str, int],
) -> StructuredOutputsParams | None:
    """The grammar of a whole reply, if any part of it is constrained.

    `content` is the form of an answer that calls nothing; `strict` asks that calls be valid.
    """
    if not markup.must_call and not (strict and markup.form) and content is None:
        return None
    if not markup.may_think and not markup.form:
        return content
    lark, parts = _Lark(added_tokens), dict[str, Definition]()
    replies = []
    if markup.form:
        for index, schema in enumerate(markup.tools.values()):
            parts[f"tool{index}"] = json_definition(schema)
        opener, rest = lark.calls(markup)
        replies.append(f"{lark.tag(opener)} {rest}" if opener else rest)
        if not markup.must_call and content is None and opener:
            replies = [f"{lark.up_to(opener)} {rest}", _ANYTHING]
        elif not markup.must_call and content is None:
            replies += [f"{lark.tag(LLAMA.opener)} {rest}", r"/\s*[^\s{](?s:.*)/"]
    if content is not None and not markup.must_call:
        parts["content"] = definition_of(content)
        replies.append("@content")
    thought = ""
    if markup.may_think:
        ending = rf"{lark.up_to(END_THINK)} /\s{{1,4}}/?"
        thought = f"({lark.tag(THINK)} {ending})?" if markup.phase is Phase.START else ending
    rules = f"start: {thought} ({' | '.join(replies)})", *lark.rules
    return combine("\n".join(rules), parts)


class _Lark:
    """Pieces of a grammar. A tag that is a token of its own must be named by its id."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.ids, self.rules = added_tokens, list[str]()

    def tag(self, text: str) -> str:
        return f"<[{self.ids[text]}]>" if text in self.ids else json.dumps(text)

    def up_to(self, text: str) -> str:
        """A rule for any text, and then the tag."""
        if text in self.ids:
            return f"{_ANYTHING} {self.tag(text)}"
        name, pattern = f"text{len(self.rules)}", re.escape(text).replace("/", r"\/")
        self.rules.append(f"{name}[lazy]: /(?s:.*){pattern}/")
        return name

    def calls(self, markup: Markup) -> tuple[str | None, str]:
        """The tag that opens the first call, and all that follows it."""
        form, key = markup.form, "parameters" if markup.form == LLAMA else "arguments"
        assert form is not None
        by_name = form == MISTRAL and ARGS in self.ids  # as Mistral's newer tokenizers write them
        calls = [
            f"{json.dumps(name)} {self.tag(ARGS)} @tool{index}"
            if by_name
            else json.dumps(f'{{"name": {json.dumps(name)}, "{key}": ') + f' @tool{index} "}}"'
            for index, name in enumerate(markup.tools)
        ]
        self.rules.append(f"call: {' | '.join(calls)}")

        def several(one: str, between: str) -> str:
            return one if markup.one_call else f"{one} ({between} {one})*"

        if form.closer:
            one = rf'"\n" call "\n" {self.tag(form.closer)}'
            return form.opener, several(one, rf'"\n" {self.tag(form.opener)}')
        if form.bare:
            return None, several("call", '"; "')
        if by_name:
            return form.opener, several("call", self.tag(form.opener))
        return form.opener, '" "? "[" ' + several("call", '", "') + ' "]"'
