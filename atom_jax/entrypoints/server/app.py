"""The routes."""

import functools
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from atom_jax.engine.background import EngineThread
from atom_jax.entrypoints.server import chat, completions, embeddings, tokens
from atom_jax.entrypoints.server.bodies import BodyReader
from atom_jax.entrypoints.server.exchange import Exchange
from atom_jax.entrypoints.server.metrics import Metrics
from atom_jax.entrypoints.server.service import Service
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json, RequireKey

_POSTS: dict[str, Callable[..., Any]] = {
    "/v1/completions": completions.complete,
    "/v1/chat/completions": chat.chat,
    "/v1/embeddings": embeddings.embed,
    "/generate": completions.generate,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def make_app(thread: EngineThread, settings: Settings) -> FastAPI:
    service, app = Service(thread, settings), FastAPI(openapi_url=None, redirect_slashes=False)
    metrics, reader = Metrics(thread, service.name), BodyReader(settings)
    card = {"object": "model", "created": int(time.time()), "owned_by": "atom_jax"}
    card["max_model_len"] = thread.inputs.max_model_len
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)

    def post(path: str, handler: Callable[..., Any]) -> None:
        @app.post(path)
        async def _() -> Response:
            return Exchange(functools.partial(handler, service), reader)

    for path, handler in _POSTS.items():
        post(path, handler)

    def card_of(name: str) -> Json:
        return {"id": name, **card, "parent": service.name if name in service.adapters else None}

    @app.get("/v1/models")
    async def models() -> Json:
        names = *settings.served_model_name, *service.adapters
        return {"object": "list", "data": list(map(card_of, names))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return card_of(name)

    @app.get("/health")
    async def health() -> Response:
        if not thread.alive:  # this route has no key, so the cause stays in the log
            raise ApiError("The engine has stopped. See the log, and restart.", status=503)
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{error.detail}: {request.method} {request.scope['path']!r}. OpenAI's base is /v1."
        )
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    return app
