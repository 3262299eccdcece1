"""`/v1/chat/completions`, with tool calls and reasoning."""

import contextlib
import dataclasses
import secrets
import string
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.engine.job import Job
from atom_jax.entrypoints.server import logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.replies import Choice, reply
from atom_jax.entrypoints.server.service import Service, aside
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.text.markup import LLAMA, Markup, enforce
from atom_jax.text.reply import CallPiece, ReplyParser

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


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

    def __init__(self, index: int, request: protocol.Chat, job: Job, markup: Markup) -> None:
        super().__init__(index, request)
        self.parser, self.decoder = ReplyParser(markup), job.decoder

    def describe(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        streamed = self.request.stream
        delta = self.parser.feed(sample.text[self.characters :], last=sample.finished())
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
        if sample.finish_reason == "stop" and self.parser.num_calls:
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


def prepare(service: Preparer, request: protocol.Chat) -> tuple[list[Job], list[Choice]]:
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    cap = request.max_completion_tokens
    cap = request.max_tokens if cap is None else cap
    top = request.top_logprobs if request.logprobs else None
    options = service.sampling(request, max_tokens=cap, logprobs=top)
    markup, prompt = _tool_markup(service, request), service.render(request)
    if service.splits_reasoning:
        always = service.settings.reasoning_parser == "deepseek_r1"
        markup = markup.after(prompt.text or "", always and not request.continue_final_message)
    strict = any(tool.function.strict for tool in request.tools)
    form = enforce(markup, options.structured_outputs, strict, service.added_tokens)
    options = dataclasses.replace(options, structured_outputs=form)
    if service.special_tokens.intersection(markup.tags):  # the parser must see them
        options.skip_special_tokens = False
    job = service.job(request, prompt, options, "The chat", cap)
    return [job], [_Choice(index, request, job, markup) for index in range(request.n)]


async def chat(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    request = await aside(service.parse, protocol.Chat, body)
    with service.place(1, request.n):
        jobs, choices = await aside(prepare, service, request)
        async with contextlib.aclosing(reply(service, request, jobs, choices)) as parts:
            async for part in parts:
                yield part
