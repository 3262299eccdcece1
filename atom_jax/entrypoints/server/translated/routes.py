"""`/v1/responses` and `/v1/messages`, and the routes that count their prompts' tokens."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.entrypoints.server import chat
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.service import Service, off_loop
from atom_jax.entrypoints.server.translated.anthropic_events import MessagesWriter
from atom_jax.entrypoints.server.translated.anthropic_request import MessagesRequest
from atom_jax.entrypoints.server.translated.blocks import BlockWriter, PreparedChat
from atom_jax.entrypoints.server.translated.request import TranslatedRequest
from atom_jax.entrypoints.server.translated.responses_events import ResponsesWriter
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.entrypoints.server.transport import NAMED_EVENTS, ApiError, Json

_WRITERS: dict[type, Any] = {ResponsesRequest: ResponsesWriter, MessagesRequest: MessagesWriter}


def prepare(preparer: Preparer, request: TranslatedRequest) -> BlockWriter:
    """The writer of a request's reply, with the chat that it stands for."""
    as_chat = request.as_chat()
    if not preparer.can_reason:
        # Anthropic's clients send `budget_tokens` to any model, so only vLLM's own field counts.
        as_chat.thinking_token_budget = request.thinking_token_budget
    state, markup = chat.process(
        preparer, as_chat, cap_must_fit=request.cap_must_fit, copies=request.logprob_copies
    )
    prepared = PreparedChat(preparer.name_for(request), as_chat, state, markup)
    return _WRITERS[type(request)](prepared, request)


async def _answer(
    service: Service, kind: type[TranslatedRequest], body: Json
) -> AsyncGenerator[Any, None]:
    request = await off_loop(service.parse, kind, body)
    with service.reserve(1, 1) as room:
        writer = await off_loop(prepare, service, request)
        states = [writer.chat.state]
        if not request.stream:
            outputs = await service.finish(room, states)
            yield await asyncio.to_thread(writer.whole, outputs[0])
            return
        yield NAMED_EVENTS
        async with contextlib.aclosing(service.stream(room, states)) as results:
            try:
                async for news in results:
                    yield writer.events(news[0])
            except Exception as error:
                yield writer.on_error(ApiError.of(error))


def responses(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    return _answer(service, ResponsesRequest, body)


def messages(service: Service, body: Json) -> AsyncGenerator[Any, None]:
    return _answer(service, MessagesRequest, body)


def _count(service: Service, kind: type[TranslatedRequest], body: Json) -> Json:
    prompt = service.render(service.parse(kind, body).as_chat())
    return {"input_tokens": len(prompt.token_ids)}


async def count_responses_tokens(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    count = await off_loop(_count, service, ResponsesRequest, body)
    yield {"object": "response.input_tokens"} | count


async def count_messages_tokens(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    yield await off_loop(_count, service, MessagesRequest, body)
