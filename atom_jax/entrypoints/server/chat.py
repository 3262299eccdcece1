"""`/v1/chat/completions`, with tool calls and reasoning."""

import dataclasses
import secrets
import string
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import limits, logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.replies import Choice, Prepared, reply
from atom_jax.entrypoints.server.service import Service
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.chat_sampling import ChatSamplingParams
from atom_jax.text.deltas import CallPiece, Delta, MessageBuilder
from atom_jax.text.markup import LLAMA, Markup, phase_after
from atom_jax.text.messages import final_text
from atom_jax.text.prompts import Prompt
from atom_jax.text.reply import open_call_in
from atom_jax.text.reply_grammar import enforce

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_MAX_OPEN_CALL = 1 << 16  # characters, over all sequences, since each parses the call again


def new_call_id() -> str:
    """Nine letters or digits, because Mistral's templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class MessageReader:
    """Follows one sequence's text as it grows, and splits what is new."""

    def __init__(self, markup: Markup) -> None:
        self._builder, self._characters = MessageBuilder(markup), 0

    def read(self, completion: CompletionOutput) -> Delta:
        text, self._characters = completion.text[self._characters :], len(completion.text)
        if completion.finished():
            return self._builder.finish(text, cut_short=completion.finish_reason != "stop")
        return self._builder.feed(text)

    def awaits_tools(self, completion: CompletionOutput) -> bool:
        """Whether the completion has ended with whole calls, for the client to run."""
        return completion.finish_reason == "stop" and self._builder.made_calls


def _describe_call(piece: CallPiece, streamed: bool) -> Json:
    call: Json = {"index": piece.index} if streamed else {}
    if piece.name is None:
        return call | {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return call | {"id": new_call_id(), "type": "function", "function": function}


class _Choice(Choice):
    request: protocol.Chat

    def __init__(
        self, index: int, request: protocol.Chat, state: RequestState, markup: Markup
    ) -> None:
        super().__init__(index, request)
        self.reader, self.decoder = MessageReader(markup), state.decoder

    def describe(self, output: RequestOutput, completion: CompletionOutput) -> Json:
        request = self.request
        message = self._message(self.reader.read(completion))
        piece: Json = {"delta" if request.stream else "message": message}
        if self.reader.awaits_tools(completion):
            piece["finish_reason"] = "function_call" if request.functions else "tool_calls"
        if completion.logprobs is not None and self.decoder is not None:
            content = logprobs.for_chat(
                completion.token_ids[self.sent_tokens :],
                completion.logprobs[self.sent_tokens :],
                request.top_logprobs,
                self.decoder,
                request.return_tokens_as_token_ids,
            )
            piece["logprobs"] = {"content": content, "refusal": None}
        return piece

    def _message(self, delta: Delta) -> Json:
        streamed, reasoning = self.request.stream, delta.reasoning
        calls = [_describe_call(piece, streamed) for piece in delta.calls]
        message: Json = {} if self.begun else {"role": "assistant", "content": "", "refusal": None}
        if content := delta.content:
            message["content"] = content
        elif not streamed and (calls or reasoning):
            message["content"] = None
        if reasoning and self.request.include_reasoning:  # vLLM has used both names
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls and self.request.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message


def _arguments_schema(function: protocol.Function) -> Json:
    """A function's schema. If it simply lists its parameters, it takes no others.

    JSON Schema would allow any, and a model that is made to call may then invent them for ever.
    """
    schema: Json = {"type": "object"} | (function.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and listed.keys() >= set(map(str, required))
    )
    return schema | {"additionalProperties": False} if is_plain else schema


def _tool_markup(preparer: Preparer, request: protocol.Chat) -> Markup:
    """The calls that `tools` and `tool_choice` allow or demand."""
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    tools = {function.name: _arguments_schema(function) for function in functions}
    if len(tools) < len(functions):
        raise ApiError("Two tools have one name. Rename one.", "tools")
    form, single = preparer.tool_format, not request.parallel_tool_calls
    if isinstance(choice, protocol.Tool):
        tools, choice, single = _only([choice], tools), "required", True
    elif isinstance(choice, protocol.AllowedToolsChoice):
        tools, choice = _only(choice.allowed_tools.tools, tools), choice.allowed_tools.mode
    if choice == "none" or (choice == "auto" and not tools):
        return Markup()
    if choice == "auto":
        if form is None or preparer.settings.enable_auto_tool_choice is False:
            raise ApiError(
                "tool_choice 'auto' needs a server started with --enable-auto-tool-choice and "
                "--tool-call-parser. Or have tool_choice require a call, name a tool, or be none.",
                "tool_choice",
            )
        return Markup(tool_format=form, tools=tools, one_call=single)
    if not tools:
        raise ApiError("tool_choice requires a call, but no tool is offered.", "tool_choice")
    # Llama's format is plain JSON, which a model that knows none can write too.
    return Markup(tool_format=form or LLAMA, tools=tools, must_call=True, one_call=single)


def _only(chosen: list[protocol.Tool], schemas: Json) -> Json:
    """The schemas of the tools that `tool_choice` names."""
    names = [tool.function.name for tool in chosen]
    if missing := [name for name in names if name not in schemas]:
        message = f"tool_choice asks for {missing[0]!r}, which is not in tools. Add it."
        raise ApiError(message, "tool_choice")
    return {name: schemas[name] for name in names}


def _after_prompt(
    markup: Markup, preparer: Preparer, request: protocol.Chat, prompt: Prompt
) -> Markup:
    """`markup`, beginning where the prompt leaves off."""
    prefill = final_text(request.messages) if request.continue_final_message else ""
    if tags := preparer.reasoning_format:
        always_reasons = preparer.settings.reasoning_parser == "deepseek_r1"
        phase = phase_after(prompt.text or "", prefill, always_reasons, tags)
        markup = dataclasses.replace(markup, phase=phase, reasoning_format=tags)
    open_call = open_call_in(prefill, markup)
    if len(open_call) * request.n > _MAX_OPEN_CALL:
        raise ApiError(
            f"The unfinished call in the final message has over {_MAX_OPEN_CALL} characters, "
            "counted for each sequence. Shorten it, or lower n.",
            "messages",
        )
    return dataclasses.replace(markup, open_call=open_call)


def _with_markup(
    options: SamplingParams, markup: Markup, preparer: Preparer, strict: bool
) -> ChatSamplingParams:
    """`options`, with the whole reply's grammar, and with its tags kept in the text."""
    chat = ChatSamplingParams(**vars(options), markup=markup)
    chat.structured_outputs = enforce(
        markup, options.structured_outputs, strict, preparer.added_tokens
    )
    if markup.open_call and (markup.must_call or options.structured_outputs):
        raise ApiError(
            "The final message ends inside a tool call, where a grammar cannot begin. Use "
            "tool_choice 'auto' with no response_format, or end the message before the call.",
            "messages",
        )
    tag_ids = {preparer.added_tokens.get(tag) for tag in markup.tags}
    if options.skip_special_tokens and preparer.special_ids & tag_ids:  # the parser must see them
        chat.skip_special_tokens = False
        chat.skipped_token_ids = preparer.special_ids - tag_ids
    return chat


def process(
    preparer: Preparer, request: protocol.Chat, *, cap_must_fit: bool = True, copies: int = 1
) -> tuple[RequestState, Markup]:
    """A chat's request to the engine, and what to expect of its reply.

    Without `cap_must_fit`, a `max_tokens` that passes the context is lowered instead of refused.
    `copies` is for `limits.fit_reply`.
    """
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    cap = request.max_completion_tokens
    cap = request.max_tokens if cap is None else cap
    top = request.top_logprobs if request.logprobs else None
    # With no cap from the client or the checkpoint, a chat may take the rest of the context.
    max_tokens = preparer.defaults.get("max_tokens") if cap is None else cap
    options = preparer.sampling_params(request, max_tokens=max_tokens, logprobs=top)
    markup, prompt = _tool_markup(preparer, request), preparer.render(request)
    markup = _after_prompt(markup, preparer, request, prompt)
    if request.reasoning_effort == "none" and markup.may_reason and not markup.is_harmony:
        options.thinking_token_budget = 0  # the template has no switch for it
    strict = any(tool.function.strict for tool in request.tools)
    strict |= len(markup.tools) < len(request.tools)  # only a grammar keeps it from the others
    options = _with_markup(options, markup, preparer, strict)
    state = preparer.process(request, prompt, options, "The chat", cap if cap_must_fit else None)
    limits.fit_reply(request, [state], cap, preparer.settings, copies)
    return state, markup


def prepare(preparer: Preparer, request: protocol.Chat) -> Prepared:
    state, markup = process(preparer, request)
    return [state], [_Choice(index, request, state, markup) for index in range(request.n)]


def chat(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    return reply(service, protocol.Chat, prepare, body)
