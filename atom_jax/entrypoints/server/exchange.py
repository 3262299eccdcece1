"""One request and its reply, which ends when the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from atom_jax.entrypoints.server.bodies import BodyReader
from atom_jax.entrypoints.server.transport import ApiError, Framing, Json, encode

# Takes a body. Yields one whole reply; or a framing, and then lists of objects to stream.
Handler = Callable[[Json], AsyncGenerator[Any, None]]

# Encoding holds the GIL and the event loop, so a large reply is encoded and sent in pieces.
_ITEMS_A_PIECE = 256
_BYTES_A_WRITE = 1 << 16


def encode_in_pieces(value: Any, name: str = "") -> Iterator[bytes]:
    """`encode(value)`, cut between a reply's choices or items, and within its long lists."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from encode_in_pieces(item, key)
        yield b"}"
    elif isinstance(value, list) and value and name in ("choices", "output", "content"):
        for index, choice in enumerate(value):
            yield b"," if index else b"["
            yield from encode_in_pieces(choice)
        yield b"]"
    elif isinstance(value, list) and len(value) > _ITEMS_A_PIECE:
        for start in range(0, len(value), _ITEMS_A_PIECE):
            items = encode(value[start : start + _ITEMS_A_PIECE])[1:-1]
            yield (b"," if start else b"[") + items
        yield b"]"
    else:
        yield encode(value)


async def _in_writes(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Join small pieces, and let other requests run between the large ones."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= _BYTES_A_WRITE:
            yield bytes(data)
            data.clear()
            await asyncio.sleep(0)
    if data:
        yield bytes(data)


async def _begin(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _write(send: Send, data: bytes, *, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not is_last})


class Exchange(Response):
    """Reads a body and sends a handler's reply. If the client leaves, the handler is closed."""

    def __init__(self, handler: Handler, reader: BodyReader) -> None:
        super().__init__()
        self.handler, self.reader = handler, reader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self.reader.read(scope, receive) as body:
                replying = asyncio.ensure_future(self._reply(body, scope, receive, send))
                leaving = asyncio.ensure_future(receive())  # now only a disconnection can come
                try:
                    await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    replying.cancel()
                    leaving.cancel()
        except ApiError as refusal:
            await refusal.send(scope, receive, send)

    async def _reply(self, body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.handler(body)) as parts:
            try:
                first = await anext(parts)
                if isinstance(first, Framing):
                    return await self._stream(first, parts, send)
                writes = [data async for data in _in_writes(encode_in_pieces(first))]
            except Exception as error:
                return await ApiError.of(error).send(scope, receive, send)
        del first  # only its bytes are kept for a slow reader
        length = sum(map(len, writes))
        await _begin(send, {"content-type": "application/json", "content-length": str(length)})
        for count, data in enumerate(writes, 1):
            await _write(send, data, is_last=count == len(writes))

    async def _stream(self, framing: Framing, parts: AsyncGenerator[Any, None], send: Send) -> None:
        await _begin(send, {"content-type": framing.media_type, "cache-control": "no-cache"})
        ending = framing.end
        try:
            async for objects in parts:
                async for data in _in_writes(map(framing.frame, objects)):
                    await _write(send, data)
        except Exception as error:
            ending = framing.frame(ApiError.of(error).body) + ending
        await _write(send, ending, is_last=True)
