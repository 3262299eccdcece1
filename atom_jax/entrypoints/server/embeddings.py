"""`/v1/embeddings`."""

import base64
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.engine.background import Outputs
from atom_jax.engine.pooling import Pooler
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.service import Service, off_loop
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import PoolingParams
from atom_jax.text.prompts import RenderedChat

_MOST_HELD = 1 << 27  # numbers of hidden states, which wait on the host to be pooled
_BYTES_A_NUMBER = {"float": 22, "base64": 6}


def _prepare(service: Service, request: protocol.Embeddings, pooler: Pooler) -> list[RequestState]:
    states, held, adapter = [], 0, service.adapters.get(request.model or "")
    size = pooler.params.config.residual_size
    each = (request.dimensions or size) * _BYTES_A_NUMBER[request.encoding_format]
    if len(request.inputs) * each > service.settings.max_reply_bytes:
        raise ApiError("The reply would be above --max-reply-bytes. Send fewer inputs.", "input")
    for index, given in enumerate(map(pooler.formatted, request.inputs)):
        label, is_chat = f"Input {index}", isinstance(given, RenderedChat)
        adds = request.add_special_tokens and not is_chat
        prompt = service.tokenise(given.text if is_chat else given, label, adds)
        states.append(pooler.request(service.inputs, prompt, label, adapter))
        if (held := held + len(pooler.rows_of(prompt)) * size) > _MOST_HELD:
            message = f"A request can pool {_MOST_HELD // size} tokens. Send fewer inputs."
            raise ApiError(message, "input")
    return states


def _items(outputs: Outputs, pooler: Pooler, encoding: str) -> list[Json]:
    items = []
    for index, output in sorted(outputs.items()):
        vector = pooler.output(output).outputs.data
        encoded: Any = vector.tolist()
        if encoding == "base64":
            encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        items.append({"object": "embedding", "index": index, "embedding": encoded})
    return items


async def embed(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    request = await off_loop(service.parse, protocol.Embeddings, body)
    options = await off_loop(lambda: PoolingParams(request.dimensions, request.normalize))
    params = dataclasses.replace(
        service.inputs.params, weights=service.thread.engine.executor.weights
    )
    pooler = await off_loop(Pooler, params, "embed", options)
    if not request.inputs:
        raise ApiError("input is empty. Send a text, token ids, or a list of either.", "input")
    with service.reserve(len(request.inputs), 1) as room:
        states = await off_loop(_prepare, service, request, pooler)
        outputs = await service.finish(room, states)
    data = await off_loop(_items, outputs, pooler, request.encoding_format)
    tokens = sum(len(state.prompt.token_ids) for state in states)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield {"object": "list", "model": service.name_for(request), "data": data, "usage": usage}
