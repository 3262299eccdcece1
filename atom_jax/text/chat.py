"""Conversations to prompts, through the model's chat template.

Templates disagree on how a message with tool calls is spelled. Given another spelling than their
own, they fail or leave the calls out. So the spellings are tried, and one that shows them is used.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from atom_jax.config import Tokenizer
from atom_jax.text.messages import Message, function_of, normalise, with_function, without_arrays
from atom_jax.text.prompts import RenderedChat, check_text

Render = Callable[[list[Message]], str]


class _Spelling(NamedTuple):
    arguments_as_text: bool  # or else as a dict
    no_content: str | None  # what stands for the content of a message that only calls
    calls_apart: bool = False  # text and calls go in a message each


_USUAL = _Spelling(arguments_as_text=False, no_content="")
_SPELLINGS = [
    _USUAL,
    _Spelling(arguments_as_text=True, no_content=""),
    _Spelling(arguments_as_text=False, no_content=None),
    _Spelling(arguments_as_text=True, no_content=None),
    _Spelling(arguments_as_text=False, no_content=None, calls_apart=True),
    _Spelling(arguments_as_text=True, no_content=None, calls_apart=True),
]


def _spelled_call(call: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = function_of(call)["arguments"]
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model may have broken them
            arguments = json.loads(arguments)
    spelled = with_function(call, arguments=arguments)
    return {"type": "function"} | spelled if as_text else spelled


def _spelled(messages: Iterable[Message], spelling: _Spelling) -> list[Message]:
    spelled = []
    for message in messages:
        if "tool_calls" not in message:
            spelled.append(message)
            continue
        content = message["content"]
        if content and spelling.calls_apart:
            spelled.append({"role": message["role"], "content": content})
            content = ""
        calls = [_spelled_call(call, spelling.arguments_as_text) for call in message["tool_calls"]]
        spelled.append(message | {"content": content or spelling.no_content, "tool_calls": calls})
    return spelled


def _with_calls_in_content(message: Message) -> Message:
    """Write a message's tool calls into its content, for a template that knows no calls.

    They take the form of the plain JSON in which such a model is made to call.
    """
    if "tool_calls" not in message:
        return message
    functions = [function_of(_spelled_call(call, as_text=False)) for call in message["tool_calls"]]
    calls = "; ".join(
        json.dumps({"name": each["name"], "parameters": each["arguments"]}, ensure_ascii=False)
        for each in functions
    )
    return message | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}


def _with_marked_calls(messages: Iterable[Message], mark: str) -> list[Message]:
    """Gives each call a name and an argument by which to find it in a prompt."""
    marked = []
    for place, message in enumerate(messages):
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            name = f"{mark}_{place}_{index}"
            arguments = function_of(_spelled_call(call, as_text=False))["arguments"]
            known = arguments if isinstance(arguments, dict) else {}
            calls.append(with_function(call, name=name, arguments=known | {f"{name}_key": name}))
        marked.append(message | {"tool_calls": calls} if calls else message)
    return marked


def _render_with_calls(render: Render, messages: list[Message]) -> str:
    mark = f"call{uuid.uuid4().hex}"
    marked = _with_marked_calls(messages, mark)
    num_calls = sum(len(message.get("tool_calls", ())) for message in messages)
    best_text, best_score, refusals = "", (0, True), {}
    for spelling in _SPELLINGS:
        try:
            trial = render(_spelled(marked, spelling))
            num_shown = len(set(re.findall(rf"{mark}_\d+_\d+", trial)))
            as_json = not re.search(rf"'{mark}\w+_key'", trial)  # and not as Python prints a dict
            if (num_shown, as_json) > best_score:
                best_text, best_score = render(_spelled(messages, spelling)), (num_shown, as_json)
        except ValueError as refusal:
            refusals[spelling] = refusal
        if best_score == (num_calls, True):
            break
    if best_text:
        return best_text
    if _USUAL in refusals:  # it knows calls, and objects to these
        raise refusals[_USUAL]
    return render(_spelled(map(_with_calls_in_content, messages), _USUAL))


def _apply_template(tokenizer: Tokenizer, messages: list[Message], options: dict[str, Any]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    if all(message["content"] is not None for message in messages):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    # `apply_chat_template` would remove the null that the template looks for.
    template = tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
    variables = tokenizer.special_tokens_map | options | {"chat_template": template}
    (text,), _ = render_jinja_template([messages], **variables)
    return text


def chat_text(tokenizer: Tokenizer, conversation: Any, label: str, **template_options: Any) -> str:
    """Render a conversation with its chat template.

    `template_options` go to transformers' `apply_chat_template`, and on to the template.
    """
    if tokenizer is None or not (template_options.get("chat_template") or tokenizer.chat_template):
        raise ValueError(
            "This model has no chat template. Use generate, load an instruction-tuned model, "
            "or pass chat_template= (to a server, --chat-template)."
        )
    # Some templates take an empty list for an offer of tools.
    template_options["tools"] = without_arrays(template_options.get("tools")) or None

    def render(messages: list[Message]) -> str:
        try:
            return _apply_template(tokenizer, messages, template_options)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"{label} was refused by the chat template: {error}") from error

    messages = normalise(conversation, label)
    has_calls = any("tool_calls" in message for message in messages)
    text = _render_with_calls(render, messages) if has_calls else render(messages)
    check_text(text, label)
    return text


def render_chat(
    tokenizer: Tokenizer, conversation: Any, label: str, **template_options: Any
) -> RenderedChat:
    """A prompt for the engine, which tokenises it once it knows that it may fit."""
    return RenderedChat(chat_text(tokenizer, conversation, label, **template_options))
