"""What completions and chat share: from the engine's results to chunks, or to one whole reply."""

import abc
import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from atom_jax.engine.background import Outputs
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import logprobs, protocol
from atom_jax.entrypoints.server.service import Service
from atom_jax.entrypoints.server.transport import EVENTS, ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput


class Choice(abc.ABC):
    """One sample's side of a reply. A reply that is not streamed is a single, last piece."""

    def __init__(self, index: int, request: protocol.OpenAI) -> None:
        self.index, self.request = index, request
        self.characters, self.tokens = 0, 0  # sent so far
        self.begun = self.ended = False

    @abc.abstractmethod
    def describe(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        """The fields for what is new."""

    def piece(self, output: RequestOutput, sample: CompletionOutput) -> Json | None:
        if self.ended or (len(sample.token_ids) == self.tokens and not sample.finish_reason):
            return None
        piece: Json = {"index": self.index, "logprobs": None, "finish_reason": sample.finish_reason}
        piece |= self.describe(output, sample)
        if sample.finish_reason:
            piece["stop_reason"] = sample.stop_reason
        if self.request.return_token_ids:
            piece["token_ids"] = sample.token_ids[self.tokens :]
        self.characters, self.tokens = len(sample.text), len(sample.token_ids)
        self.begun, self.ended = True, sample.finished()
        return piece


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
    made = sum(len(sample.token_ids) for output in outputs.values() for sample in output.outputs)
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
        choices[place * request.n + sample.index].piece(output, sample)
        for place, output in sorted(news.items())
        for sample in output.outputs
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
    parts = {"choices": _pieces(request, choices, outputs), "usage": _usage(outputs)}
    return _head(model, request) | parts | _top_level_fields(request, outputs)


async def reply(
    service: Service,
    request: protocol.OpenAI,
    states: Sequence[RequestState],
    choices: Sequence[Choice],
) -> AsyncGenerator[Any, None]:
    if request.stream_options and not request.stream:
        raise ApiError("stream_options needs stream to be true.", "stream_options")
    head, opening = _head(service.name_for(request), request), True
    options, latest = request.stream_options or protocol.StreamOptions(), dict[int, RequestOutput]()
    if request.stream:
        yield EVENTS
        head |= {"usage": None} if options.include_usage else {}
    async with contextlib.aclosing(service.run(states, request.stream)) as results:
        async for news in results:
            first = not latest.keys() >= news.keys()
            latest |= news
            if request.stream:
                # A long prompt's logprobs come with its first piece.
                slow = first and any(output.prompt_logprobs for output in news.values())
                describe = functools.partial(_chunks, request, choices, news, opening)
                chunks = await asyncio.to_thread(describe) if slow else describe()
                opening = opening and not chunks
                head |= {"usage": _usage(latest)} if options.continuous_usage_stats else {}
                yield [head | chunk for chunk in chunks]
    if not request.stream:
        yield await asyncio.to_thread(whole, service.name_for(request), request, choices, latest)
    elif options.include_usage:
        yield [head | {"choices": [], "usage": _usage(latest)}]
