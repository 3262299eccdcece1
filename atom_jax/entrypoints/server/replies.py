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
from atom_jax.engine.job import Job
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
        if self.request.return_token_ids and not self.begun:
            piece["prompt_token_ids"] = output.prompt_token_ids
        if self.request.prompt_logprobs is not None and not self.begun:
            piece["prompt_logprobs"] = logprobs.by_id(output.prompt_logprobs or [])
        self.characters, self.tokens = len(sample.text), len(sample.token_ids)
        self.begun, self.ended = True, sample.finished()
        return piece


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
    name = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _pieces(request: protocol.OpenAI, choices: Sequence[Choice], news: Outputs) -> list[Json]:
    found = (
        choices[place * request.n + sample.index].piece(output, sample)
        for place, output in sorted(news.items())
        for sample in output.outputs
    )
    return [piece for piece in found if piece is not None]


def whole(
    model: str, request: protocol.OpenAI, choices: Sequence[Choice], outputs: Outputs
) -> Json:
    parts = {"choices": _pieces(request, choices, outputs), "usage": _usage(outputs)}
    return _head(model, request) | parts


async def reply(
    service: Service,
    request: protocol.OpenAI,
    jobs: Sequence[Job],
    choices: Sequence[Choice],
) -> AsyncGenerator[Any, None]:
    if request.stream_options and not request.stream:
        raise ApiError("stream_options needs stream to be true.", "stream_options")
    head, pieces = _head(service.name, request), functools.partial(_pieces, request, choices)
    options, latest = request.stream_options or protocol.StreamOptions(), dict[int, RequestOutput]()
    if request.stream:
        yield EVENTS
        head |= {"usage": None} if options.include_usage else {}
    async with contextlib.aclosing(service.run(jobs, request.stream)) as results:
        async for news in results:
            first = not latest.keys() >= news.keys()
            latest |= news
            if request.stream:
                # A long prompt's logprobs come with its first piece.
                slow = first and any(output.prompt_logprobs for output in news.values())
                new = await asyncio.to_thread(pieces, news) if slow else pieces(news)
                head |= {"usage": _usage(latest)} if options.continuous_usage_stats else {}
                yield [head | {"choices": [piece]} for piece in new]
    if not request.stream:
        yield await asyncio.to_thread(whole, service.name, request, choices, latest)
    elif options.include_usage:
        yield [head | {"choices": [], "usage": _usage(latest)}]
