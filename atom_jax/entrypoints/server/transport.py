"""HTTP itself: keys, errors in OpenAI's shape, and the framing of streams."""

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
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


def encode(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class ApiError(Exception):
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
        if isinstance(error, ApiError):
            return error
        if isinstance(error, AsyncEngineDeadError):
            return cls(str(error), status=503)
        logger.error("A request failed.", exc_info=error)
        return cls(f"The server failed with {type(error).__name__}; see its log.", status=500)

    def response(self) -> Response:
        return Response(
            encode(self.body), self.status, _HEADERS.get(self.status), "application/json"
        )


class RequireKey:
    """Middleware that guards every path but `/health`, known or not."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app, self.keys = app, [key.strip().encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and any(
            secrets.compare_digest(key, k) for k in self.keys
        )
        if known or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
        await ApiError(message, None, 401, "invalid_api_key").response()(scope, receive, send)


class Framing(NamedTuple):
    """How the objects of a streamed reply are set apart."""

    media_type: str
    before: bytes
    after: bytes
    end: bytes = b""

    def frame(self, one: Json) -> bytes:
        return self.before + encode(one) + self.after


EVENTS = Framing("text/event-stream", b"data: ", b"\n\n", b"data: [DONE]\n\n")
LINES = Framing("application/x-ndjson", b"", b"\n")
