"""The grammar of a whole reply: free reasoning, and then valid calls or valid content.

Enforced arguments are always JSON, which a schema can describe. So a model that has a syntax of its
own for them is made to write JSON inside its tags, and every reader of calls takes that too.
"""

import json
import re
from collections.abc import Mapping

from atom_jax.requests import StructuredOutputsParams
from atom_jax.text import markup as tags
from atom_jax.text.grammar import combine, definition_of, json_definition
from atom_jax.text.markup import ARGS, LLAMA, MISTRAL, Markup, Phase, Syntax

_ANYTHING = "/(?s:.*)/"
_FENCE, _END_FENCE = "\n```json\n", "\n```"


def enforce(
    markup: Markup,
    content: StructuredOutputsParams | None,
    strict: bool,
    added_tokens: Mapping[str, int],
) -> StructuredOutputsParams | None:
    """The grammar of a whole reply, if any part of it is constrained.

    `content` is the form of an answer that calls nothing; `strict` asks that calls be valid.
    """
    if not markup.must_call and not (strict and markup.tool_format) and content is None:
        return None
    if not markup.may_reason and not markup.tool_format:
        return content
    parts = {
        f"tool{index}": json_definition(schema)
        for index, schema in enumerate(markup.tools.values() if markup.tool_format else ())
    }
    if content is not None and not markup.must_call:
        parts["content"] = definition_of(content)
    lark = _Lark(added_tokens)
    if markup.is_harmony:
        start = lark.harmony(markup, "@content" if content else _ANYTHING)
    else:
        answers = lark.answers(markup, has_content="content" in parts)
        start = f"{lark.reasoning(markup)} ({' | '.join(answers)})"
    return combine("\n".join([f"start: {start}", *lark.rules]), parts)


class _Lark:
    """Pieces of a grammar. A tag that is a token of its own must be named by its id."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.ids, self.rules = added_tokens, list[str]()

    def tag(self, text: str) -> str:
        return f"<[{self.ids[text]}]>" if text in self.ids else json.dumps(text)

    def text(self, *pieces: str) -> str:
        """Tags and plain text, one after another. Only what begins with `<` may be a tag."""
        return " ".join(
            self.tag(piece) if piece.startswith("<") else json.dumps(piece)
            for piece in pieces
            if piece
        )

    def reasoning(self, markup: Markup) -> str:
        """Any reasoning that the reply may begin with, up to the blanks after its closing tag."""
        if not markup.may_reason:
            return ""
        opener, closer, label = markup.reasoning_format
        rest = rf"{self.up_to(closer)} /\s{{1,4}}/?"
        return f"({self.text(opener, label)} {rest})?" if markup.phase is Phase.START else rest

    def answers(self, markup: Markup, has_content: bool) -> list[str]:
        """The alternatives after the reasoning. `has_content` says that content has a grammar."""
        if not markup.tool_format:
            return ["@content"]
        opener, rest = self.calls(markup)
        calls = f"{self.tag(opener)} {rest}" if opener else rest
        if markup.must_call:
            return [calls]
        if has_content:
            return [calls, "@content"]
        if opener:
            return [f"{self.up_to(opener)} {rest}", _ANYTHING]
        # Calls need no tag, so free text may not begin with a brace.
        return [calls, f"{self.tag(LLAMA.opener)} {rest}", r"/\s*[^\s{](?s:.*)/"]

    def harmony(self, markup: Markup, answer: str) -> str:
        """A reply in Harmony: a message of analysis, if any, and then the answer or one call."""
        again = self.text(tags.START, "assistant")
        replies = [
            self.text(tags.CHANNEL, f"commentary to=functions.{name} ", tags.CONSTRAIN, "json")
            + f" {self.tag(tags.MESSAGE)} @tool{index}"
            for index, name in enumerate(markup.tools if markup.tool_format else ())
        ]
        if not markup.may_reason:  # the prompt has opened the answer
            calls = f"{self.tag(tags.END)} {again} ({' | '.join(replies)})"
            return calls if markup.must_call else answer
        if not markup.must_call:
            replies.append(f"{self.text(tags.CHANNEL, 'final', tags.MESSAGE)} {answer}")
        analysis = f"{self.text(tags.CHANNEL, 'analysis', tags.MESSAGE)} {self.up_to(tags.END)}"
        return f"({analysis} {again})? ({' | '.join(replies)})"

    def up_to(self, text: str) -> str:
        """A rule for any text, and then the tag."""
        if text in self.ids:
            return f"{_ANYTHING} {self.tag(text)}"
        name, pattern = f"text{len(self.rules)}", re.escape(text).replace("/", r"\/")
        self.rules.append(f"{name}[lazy]: /(?s:.*){pattern}/")
        return name

    def calls(self, markup: Markup) -> tuple[str | None, str]:
        """The tag that opens the first call, and all that follows it."""
        form = markup.tool_format
        assert form is not None
        key = "parameters" if form == LLAMA else "arguments"
        by_name = form == MISTRAL and ARGS in self.ids  # as Mistral's newer tokenizers write them

        def call(name: str, arguments: str) -> str:
            if by_name:
                return f"{json.dumps(name)} {self.tag(ARGS)} {arguments}"
            if form.syntax is Syntax.GEMMA:
                return f"{json.dumps(f'call:{name}')} {arguments}"
            if form.syntax is Syntax.DEEPSEEK_V31:
                heading = self.text(tags.CALL_BEGIN, name, tags.SEPARATOR)
                return f"{heading} {arguments} {self.tag(tags.CALL_END)}"
            if form.syntax is Syntax.DEEPSEEK_V3:
                heading = self.text(tags.CALL_BEGIN, "function", tags.SEPARATOR, name + _FENCE)
                return f"{heading} {arguments} {self.text(_END_FENCE, tags.CALL_END)}"
            return json.dumps(f'{{"name": {json.dumps(name)}, "{key}": ') + f' {arguments} "}}"'

        calls = [call(name, f"@tool{index}") for index, name in enumerate(markup.tools)]
        self.rules.append(f"call: {' | '.join(calls)}")

        def several(one: str, between: str) -> str:
            return one if markup.one_call else f"{one} ({between} {one})*"

        if form.opener == tags.CALLS_BEGIN:
            between = r'"\n"' if form.syntax is Syntax.DEEPSEEK_V3 else ""
            return form.opener, f"{several('call', between)} {self.tag(tags.CALLS_END)}"
        if form.closer and form.syntax is Syntax.GEMMA:
            return form.opener, several(f"call {self.tag(form.closer)}", self.tag(form.opener))
        if form.closer:
            one = rf'"\n" call "\n" {self.tag(form.closer)}'
            return form.opener, several(one, rf'"\n" {self.tag(form.opener)}')
        if form.bare:
            return None, several("call", '"; "')
        if by_name:
            return form.opener, several("call", self.tag(form.opener))
        return form.opener, '" "? "[" ' + several("call", '", "') + ' "]"'
