"""`/tokenize` and `/detokenize`."""

from collections.abc import AsyncGenerator
from typing import Any

from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.service import Service, off_loop
from atom_jax.entrypoints.server.transport import ApiError, Json


def _tokenizer(service: Service) -> Any:
    if service.tokenizer is None:
        raise ApiError("This server has no tokenizer. Start it without --skip-tokenizer-init.")
    return service.tokenizer


def _tokenize(service: Service, body: Json) -> Json:
    tokenizer, ids = _tokenizer(service), tuple[int, ...]()
    request: protocol.TokenizeChat | protocol.TokenizeText
    if "messages" in body:
        request = service.parse(protocol.TokenizeChat, body)
        ids = service.render(request).token_ids
    elif (request := service.parse(protocol.TokenizeText, body)).prompt:
        ids = service.tokenise(request.prompt, "The prompt", request.add_special_tokens).token_ids
    pieces = tokenizer.convert_ids_to_tokens(list(ids)) if request.return_token_strs else None
    limit = service.inputs.max_model_len
    return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces}


def _detokenize(service: Service, body: Json) -> Json:
    tokenizer, ids = _tokenizer(service), service.parse(protocol.Detokenize, body).tokens
    if ids:
        service.tokenise(ids, "tokens")  # checks their range
    # Unlike `decode`, this lets other threads run meanwhile.
    return {"prompt": tokenizer.backend_tokenizer.decode_batch([ids], False)[0]}


async def tokenize(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    yield await off_loop(_tokenize, service, body)


async def detokenize(service: Service, body: Json) -> AsyncGenerator[Json, None]:
    yield await off_loop(_detokenize, service, body)
