"""`/v1/embeddings`."""

import base64
import contextlib
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.engine.pooling import Pooler
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.service import Service, aside
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import RequestOutput
from atom_jax.requests import PoolingParams
from atom_jax.text.prompts import RenderedChat

_MOST_HELD = 1 << 27  # numbers of hidden states, which wait on the host to be pooled
_BYTES_A_NUMBER = {"float": 22, "base64": 6}


def _prepare(service: Service, request: protocol.Embeddings, pooler: Pooler) -> list[RequestState]:
    inputs, states, held = service.inputs, [], 0
    size = pooler.params.config.residual_size
    each = (request.dimensions or size) * _BYTES_A_NUMBER[request.encoding_format]
    if len(request.inputs) * each > service.settings.max_reply_bytes:
        raise ApiError("The reply would be above --max-reply-bytes. Send fewer inputs.", "input")
    for index, given in enumerate(map(pooler.formatted, request.inputs)):
        label, is_chat = f"Input {index}", isinstance(given, RenderedChat)
        adds = request.add_special_tokens and not is_chat
        prompt = service.tokenise(given.text if is_chat else given, label, adds)
        adapter = service.adapters.get(request.model or "")
        states.append(pooler.request(inputs, prompt, label, adapter))
        if (held := held + len(pooler.rows_of(prompt)) * size) > _MOST_HELD:
            message = f"A request can pool {_MOST_HELD // size} tokens. Send fewer inputs."
            raise ApiError(message, "input")
    return states


def _item(index: int, output: RequestOutput, pooler: Pooler, encoding: str) -> Json:
    vector = pooler.output(output).outputs.data
    encoded: Any = vector.tolist()
    if encoding == "base64":
        encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return {"object": "embedding", "index": index, "embedding": encoded}


async def embed(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    request = await aside(service.parse, protocol.Embeddings, body)
    options = await aside(lambda: PoolingParams(request.dimensions, request.normalize))
    params = dataclasses.replace(
        service.inputs.params, weights=service.thread.engine.executor.weights
    )
    pooler = await aside(Pooler, params, "embed", options)
    if not request.inputs:
        raise ApiError("input is empty. Send a text, token ids, or a list of either.", "input")
    outputs: dict[int, RequestOutput] = {}
    with service.place(len(request.inputs), 1):
        states = await aside(_prepare, service, request, pooler)
        async with contextlib.aclosing(service.run(states, streamed=False)) as results:
            async for news in results:
                outputs |= news
    form = pooler, request.encoding_format
    data = await aside(lambda: [_item(index, outputs[index], *form) for index in sorted(outputs)])
    tokens = sum(len(state.prompt.token_ids) for state in states)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield {"object": "list", "model": service.name_for(request), "data": data, "usage": usage}
