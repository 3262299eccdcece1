"""HTTP itself: keys, errors in OpenAI's and Anthropic's shapes, and the framing of streams."""

import json
import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from atom_jax.engine import AsyncEngineDeadError

logger = logging.getLogger("atom_jax")

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 408: "timeout_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "api_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


def encode(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class ApiError(Exception):
    """An error for the client. `param` names the request's field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.body = {
            "error": {"message": message[:2000], "type": kind, "param": param, "code": code}
        }

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Any exception as the client is told of it. An unexpected one is only logged."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, AsyncEngineDeadError):
            return cls(str(error), status=503)
        logger.error("A request failed.", exc_info=error)
        return cls(f"The server failed with {type(error).__name__}; see its log.", status=500)

    @property
    def anthropic_body(self) -> Json:
        error = self.body["error"]
        kind = _ANTHROPIC_TYPES.get(self.status, error["type"])
        return {"type": "error", "error": {"type": kind, "message": error["message"]}}

    def response(self, path: str = "") -> Response:
        """The error, in the shape of the API that `path` belongs to."""
        body = self.anthropic_body if path.startswith("/v1/messages") else self.body
        return Response(encode(body), self.status, _HEADERS.get(self.status), "application/json")

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.response(scope["path"])(scope, receive, send)


class RequireKey:
    """Middleware that guards every path but the health checks, known or not."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app, self.keys = app, [key.strip().encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        known = any(secrets.compare_digest(one, key) for one in offered for key in self.keys)
        if known or scope["path"] in ("/health", "/ping"):
            return await self.app(scope, receive, send)
        message = (
            "The API key is missing or wrong. "
            "Send the header `Authorization: Bearer KEY`, or `x-api-key: KEY`."
        )
        await ApiError(message, None, 401, "invalid_api_key").send(scope, receive, send)


class Framing(NamedTuple):
    """How the objects of a streamed reply are set apart."""

    media_type: str
    before: bytes
    after: bytes
    end: bytes = b""
    is_named: bool = False  # each object's type is also the name of its event

    def frame(self, one: Json) -> bytes:
        name = f"event: {one['type']}\n".encode() if self.is_named else b""
        return name + self.before + encode(one) + self.after


EVENTS = Framing("text/event-stream", b"data: ", b"\n\n", b"data: [DONE]\n\n")
NAMED_EVENTS = EVENTS._replace(end=b"", is_named=True)
LINES = Framing("application/x-ndjson", b"", b"\n")
