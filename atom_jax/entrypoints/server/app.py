"""The FastAPI app: every route, and the handler that answers it."""

import functools
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from atom_jax import __version__
from atom_jax.engine.background import EngineThread
from atom_jax.entrypoints.server import chat, completions, embeddings, tokens
from atom_jax.entrypoints.server.bodies import BodyReader
from atom_jax.entrypoints.server.exchange import Exchange
from atom_jax.entrypoints.server.service import Service
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.translated import responses_request, routes
from atom_jax.entrypoints.server.transport import ApiError, Json, RequireKey

_POSTS: dict[str, Callable[..., Any]] = {
    "/v1/completions": completions.complete,
    "/v1/chat/completions": chat.chat,
    "/v1/responses": routes.responses,
    "/v1/responses/input_tokens": routes.count_responses_tokens,
    "/v1/messages": routes.messages,
    "/v1/messages/count_tokens": routes.count_messages_tokens,
    "/v1/embeddings": embeddings.embed,
    "/generate": completions.generate,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def make_app(thread: EngineThread, settings: Settings) -> FastAPI:
    service, app = Service(thread, settings), FastAPI(openapi_url=None, redirect_slashes=False)
    reader = BodyReader(settings)
    model_card = {"object": "model", "created": int(time.time()), "owned_by": "atom_jax"}
    model_card["max_model_len"] = thread.inputs.max_model_len
    if settings.api_key:
        app.add_middleware(RequireKey, keys=settings.api_key)

    def post(path: str, handler: Callable[..., Any]) -> None:
        @app.post(path)
        async def _() -> Response:
            return Exchange(functools.partial(handler, service), reader)

    for path, handler in _POSTS.items():
        post(path, handler)

    def card_of(name: str) -> Json:
        parent = service.name if name in service.adapters else None
        return {"id": name, **model_card, "parent": parent}

    @app.get("/v1/models")
    async def models() -> Json:
        names = *settings.served_model_name, *service.adapters
        return {"object": "list", "data": list(map(card_of, names))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return card_of(name)

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> Response:
        raise ApiError(responses_request.STATELESS, status=404)

    @app.get("/version")
    async def version() -> Json:
        return {"version": __version__}

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])  # SageMaker's name for it
    async def health() -> Response:
        if not thread.alive:  # this route has no key, so the cause stays in the log
            raise ApiError("The engine has stopped. See the log, and restart.", status=503)
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = (
            f"{error.detail}: {request.method} {path!r}. "
            "OpenAI's base URL ends with /v1, and Anthropic's does not."
        )
        response = ApiError(message, status=error.status_code).response(path)
        response.headers.update(error.headers or {})
        return response

    return app
