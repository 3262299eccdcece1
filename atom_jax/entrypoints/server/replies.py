"""What completions and chat share: from the engine's results to chunks, or to one whole reply."""

import abc
import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

from atom_jax.engine.background import Outputs
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import logprobs, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.service import Service, off_loop
from atom_jax.entrypoints.server.transport import EVENTS, ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput

R = TypeVar("R", bound=protocol.OpenAI)


class Choice(abc.ABC):
    """Describes one completion, piece by piece. Unless it is streamed, there is one piece."""

    def __init__(self, index: int, request: protocol.OpenAI) -> None:
        self.index, self.request = index, request
        self.sent_characters = self.sent_tokens = 0
        self.begun = self.ended = False

    @abc.abstractmethod
    def describe(self, output: RequestOutput, completion: CompletionOutput) -> Json:
        """The fields for what is new."""

    def piece(self, output: RequestOutput, completion: CompletionOutput) -> Json | None:
        """The choice's next piece, or `None` if nothing is new."""
        reason, ids = completion.finish_reason, completion.token_ids
        if self.ended or (len(ids) == self.sent_tokens and not reason):
            return None
        piece: Json = {"index": self.index, "logprobs": None, "finish_reason": reason}
        piece |= self.describe(output, completion)
        if reason:
            piece["stop_reason"] = completion.stop_reason
        if self.request.return_token_ids:
            piece["token_ids"] = ids[self.sent_tokens :]
        self.sent_characters, self.sent_tokens = len(completion.text), len(ids)
        self.begun, self.ended = True, completion.finished()
        return piece


Prepared = tuple[list[RequestState], list[Choice]]  # a state for each prompt, and `n` choices


def prompt_fields(request: protocol.OpenAI, output: RequestOutput) -> Json:
    """What the request asks to be told of a prompt."""
    fields: Json = {}
    if request.return_token_ids:
        fields["prompt_token_ids"] = output.prompt_token_ids
    if request.prompt_logprobs is not None:
        fields["prompt_logprobs"] = logprobs.by_id(output.prompt_logprobs or [])
    return fields


def _top_level_fields(request: protocol.OpenAI, outputs: Outputs) -> Json:
    """A chat has one prompt, so vLLM describes it beside the choices and not in each."""
    return prompt_fields(request, outputs[0]) if isinstance(request, protocol.Chat) else {}


def _usage(outputs: Outputs) -> Json:
    prompt = sum(len(output.prompt_token_ids) for output in outputs.values())
    made = sum(len(each.token_ids) for output in outputs.values() for each in output.outputs)
    cached = sum(output.num_cached_tokens for output in outputs.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": made,
        "total_tokens": prompt + made,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _head(model: str, request: protocol.OpenAI) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(request, protocol.Chat):
        prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * request.stream
    name = f"{prefix}-{request.request_id or uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _pieces(request: protocol.OpenAI, choices: Sequence[Choice], news: Outputs) -> list[Json]:
    found = (
        choices[index * request.n + completion.index].piece(output, completion)
        for index, output in sorted(news.items())
        for completion in output.outputs
    )
    return [piece for piece in found if piece is not None]


def _chunks(
    request: protocol.OpenAI, choices: Sequence[Choice], news: Outputs, opening: bool
) -> list[Json]:
    """A chunk for each piece. `opening` says that none has been sent before."""
    chunks: list[Json] = [{"choices": [piece]} for piece in _pieces(request, choices, news)]
    if chunks and opening:
        chunks[0] |= _top_level_fields(request, news)
    return chunks


def whole(
    model: str, request: protocol.OpenAI, choices: Sequence[Choice], outputs: Outputs
) -> Json:
    """The reply to a request that is not streamed."""
    parts = {"choices": _pieces(request, choices, outputs), "usage": _usage(outputs)}
    return _head(model, request) | parts | _top_level_fields(request, outputs)


async def _streamed(
    model: str,
    request: protocol.OpenAI,
    choices: Sequence[Choice],
    results: AsyncGenerator[Outputs, None],
) -> AsyncGenerator[list[Json], None]:
    """The chunks for each of the engine's results, and last the usage, if that is asked for."""
    options = request.stream_options or protocol.StreamOptions()
    head = _head(model, request) | ({"usage": None} if options.include_usage else {})
    latest, opening = dict[int, RequestOutput](), True
    async for news in results:
        # A long prompt's logprobs come with its first piece.
        has_first = not latest.keys() >= news.keys()
        is_slow = has_first and any(output.prompt_logprobs for output in news.values())
        describe = functools.partial(_chunks, request, choices, news, opening)
        chunks = await asyncio.to_thread(describe) if is_slow else describe()
        latest |= news
        opening = opening and not chunks
        if options.continuous_usage_stats:
            head["usage"] = _usage(latest)
        yield [head | chunk for chunk in chunks]
    if options.include_usage:
        yield [head | {"choices": [], "usage": _usage(latest)}]


async def reply(
    service: Service, kind: type[R], prepare: Callable[[Preparer, R], Prepared], body: Json
) -> AsyncGenerator[Any, None]:
    """Answer a completion or a chat: parse it, queue it, prepare it and run it."""
    request = await off_loop(service.parse, kind, body)
    if request.stream_options and not request.stream:
        raise ApiError("stream_options needs stream to be true.", "stream_options")
    model = service.name_for(request)
    with service.reserve(request.num_prompts, request.n) as room:
        states, choices = await off_loop(prepare, service, request)
        if not request.stream:
            outputs = await service.finish(room, states)
            yield await asyncio.to_thread(whole, model, request, choices, outputs)
            return
        yield EVENTS
        async with contextlib.aclosing(service.stream(room, states)) as results:
            async for chunks in _streamed(model, request, choices, results):
                yield chunks
