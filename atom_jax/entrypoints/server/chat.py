"""`/v1/chat/completions`, with tool calls and reasoning."""

import contextlib
import dataclasses
import secrets
import string
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import limits, logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.replies import Choice, reply
from atom_jax.entrypoints.server.service import Service, aside
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.chat_sampling import ChatSamplingParams
from atom_jax.text.deltas import CallPiece, MessageBuilder
from atom_jax.text.markup import LLAMA, Markup, phase_after
from atom_jax.text.messages import final_text
from atom_jax.text.prompts import Prompt
from atom_jax.text.reply import open_call_in
from atom_jax.text.reply_grammar import enforce

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_MAX_OPEN_CALL = 1 << 16  # characters, over all samples, since each parses the call again


def _describe_call(piece: CallPiece, streamed: bool) -> Json:
    call: Json = {"index": piece.index} if streamed else {}
    if piece.name is None:
        return call | {"function": {"arguments": piece.arguments}}
    # Nine letters or digits, because Mistral's templates take no other id back.
    call["id"] = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return call | {
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }


class _Choice(Choice):
    request: protocol.Chat

    def __init__(
        self, index: int, request: protocol.Chat, state: RequestState, markup: Markup
    ) -> None:
        super().__init__(index, request)
        self.builder, self.decoder = MessageBuilder(markup), state.decoder

    def describe(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        streamed, text = self.request.stream, sample.text[self.characters :]
        if sample.finished():
            delta = self.builder.finish(text, cut_short=sample.finish_reason != "stop")
        else:
            delta = self.builder.feed(text)
        message: Json = {} if self.begun else {"role": "assistant", "content": "", "refusal": None}
        if delta.content:
            message["content"] = delta.content
        elif not streamed and (delta.calls or delta.reasoning):
            message["content"] = None
        if delta.reasoning:  # vLLM has used both names
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [_describe_call(piece, streamed) for piece in delta.calls]
        piece: Json = {"delta" if streamed else "message": message}
        if sample.finish_reason == "stop" and self.builder.made_calls:
            piece["finish_reason"] = "tool_calls"
        if sample.logprobs is not None and self.decoder is not None:
            new = sample.token_ids[self.tokens :], sample.logprobs[self.tokens :]
            piece["logprobs"] = logprobs.for_chat(*new, self.request.top_logprobs, self.decoder)
        return piece


def _tool_markup(service: Preparer, request: protocol.Chat) -> Markup:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice or "auto"
    tools = {f.name: {"type": "object"} | (f.parameters or _NO_ARGUMENTS) for f in functions}
    if len(tools) < len(functions):
        raise ApiError("Two tools have one name. Rename one.", "tools")
    if choice == "none" or (choice == "auto" and not tools):
        return Markup()
    form, single = service.tool_format, not request.parallel_tool_calls
    if choice == "auto":
        if form is None or service.settings.enable_auto_tool_choice is False:
            raise ApiError(
                "tool_choice 'auto' needs a server started with --enable-auto-tool-choice and "
                "--tool-call-parser. Or pass 'required', 'none' or one function.",
                "tool_choice",
            )
        return Markup(form=form, tools=tools, one_call=single)
    if isinstance(choice, protocol.Tool):
        tools, single = {k: v for k, v in tools.items() if k == choice.function.name}, True
    if not tools:
        raise ApiError("tool_choice asks for a tool that is not in tools. Add it.", "tool_choice")
    # Llama's format is plain JSON, which a model that knows none can write too.
    return Markup(form=form or LLAMA, tools=tools, must_call=True, one_call=single)


def _resumed(markup: Markup, service: Preparer, request: protocol.Chat, prompt: Prompt) -> Markup:
    """`markup`, beginning where the prompt leaves off."""
    prefill = final_text(request.messages) if request.continue_final_message else ""
    if thought := service.thought_format:
        always_thinks = service.settings.reasoning_parser == "deepseek_r1"
        phase = phase_after(prompt.text or "", prefill, always_thinks, thought)
        markup = dataclasses.replace(markup, phase=phase, thought=thought)
    open_call = open_call_in(prefill, markup)
    if len(open_call) * request.n > _MAX_OPEN_CALL:
        raise ApiError(
            f"The unfinished call in the final message has over {_MAX_OPEN_CALL} characters, "
            "counted for each sample. Shorten it, or lower n.",
            "messages",
        )
    return dataclasses.replace(markup, open_call=open_call)


def _with_markup(
    options: SamplingParams, markup: Markup, service: Preparer, strict: bool
) -> ChatSamplingParams:
    chat = ChatSamplingParams(**vars(options), markup=markup)
    chat.structured_outputs = enforce(
        markup, options.structured_outputs, strict, service.added_tokens
    )
    if markup.open_call and (markup.must_call or options.structured_outputs):
        raise ApiError(
            "The final message ends inside a tool call, where a grammar cannot begin. Use "
            "tool_choice 'auto' with no response_format, or end the message before the call.",
            "messages",
        )
    tag_ids = {service.added_tokens.get(tag) for tag in markup.tags}
    if options.skip_special_tokens and service.special_ids & tag_ids:  # the parser must see them
        chat.skip_special_tokens = False
        chat.skipped_token_ids = service.special_ids - tag_ids
    return chat


def prepare(service: Preparer, request: protocol.Chat) -> tuple[list[RequestState], list[Choice]]:
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    cap = request.max_completion_tokens
    cap = request.max_tokens if cap is None else cap
    top = request.top_logprobs if request.logprobs else None
    # With no cap from the client or the checkpoint, a chat may take the rest of the context.
    max_tokens = service.defaults.get("max_tokens") if cap is None else cap
    options = service.sampling(request, max_tokens=max_tokens, logprobs=top)
    markup, prompt = _tool_markup(service, request), service.render(request)
    markup = _resumed(markup, service, request, prompt)
    strict = any(tool.function.strict for tool in request.tools)
    options = _with_markup(options, markup, service, strict)
    state = service.process(request, prompt, options, "The chat", cap)
    limits.fit_reply(request, [state], cap, service.settings)
    return [state], [_Choice(index, request, state, markup) for index in range(request.n)]


async def chat(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    request = await aside(service.parse, protocol.Chat, body)
    with service.place(1, request.n):
        states, choices = await aside(prepare, service, request)
        async with contextlib.aclosing(reply(service, request, states, choices)) as parts:
            async for part in parts:
                yield part
