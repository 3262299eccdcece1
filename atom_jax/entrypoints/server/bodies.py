"""Reading requests' bodies, within limits on their size, their time and their memory together."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope

from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json

# Parsing holds the GIL and takes memory for each value, so values are counted as they arrive.
# The first four are at the default `--max-body-bytes`, and grow in step with a larger one.
MAX_VALUES = 1 << 21  # most of them token ids
MAX_COSTLY_VALUES = 1 << 19  # those that are not integers
MAX_UPLOADING_BYTES = 128 << 20  # of all the bodies that are still arriving
MAX_PARSED_BYTES = 512 << 20  # of all the large bodies that are being answered
LARGE_BYTES = 4 << 20  # of memory, once parsed

_BYTES_A_VALUE, _BYTES_A_COSTLY_VALUE = 40, 100  # as Python objects


class ValueCounter:
    """Counts the values of JSON that comes in pieces, without parsing it. It never counts fewer."""

    def __init__(self) -> None:
        self.values = 1
        self.costly_values = 0
        self._in_string = False
        self._open_escape = b""

    def feed(self, piece: bytes) -> None:
        text = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        between_strings = parts[self._in_string :: 2]
        self.costly_values += len(between_strings) - (not self._in_string)
        self._in_string ^= len(parts) % 2 == 0

        structure = b"".join(between_strings)
        self.values += structure.count(b",")
        # Each of these begins a list or an object, or marks a number that is not an integer.
        self.costly_values += len(structure) - len(structure.translate(None, b"[{.eE"))


class _Upload:
    """One body, from its first byte until it is parsed."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.data, self.counter = bytearray(), ValueCounter()
        self.deadline = deadline
        self.was_dropped = False  # to make room for another

    @property
    def parsed_bytes(self) -> int:
        """An estimate of the memory that it takes as Python objects."""
        values, costly = self.counter.values, self.counter.costly_values
        return len(self.data) + _BYTES_A_VALUE * values + _BYTES_A_COSTLY_VALUE * costly


def _parse(data: bytearray) -> Json:
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON in UTF-8 that can be read: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def _no_room() -> ApiError:
    return ApiError("The server holds too many large bodies. Try again.", None, 429, "queue_full")


class BodyReader:
    """Reads the bodies of all of a server's requests."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scale = max(settings.max_body_bytes / Settings.max_body_bytes, 1)
        self._uploads: dict[_Upload, None] = {}  # the one that has been silent longest is first
        self._uploading_bytes = 0
        self._parsed_bytes = 0
        self._parsing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def read(self, scope: Scope, receive: Receive) -> AsyncIterator[Json]:
        """The body, whose memory counts as held until the block ends."""
        self._check_size(int(dict(scope["headers"]).get(b"content-length", 0)))
        async with self._uploading() as upload:
            await self._receive(upload, receive)
            held = upload.parsed_bytes if upload.parsed_bytes > LARGE_BYTES else 0
            body = await self._parse_large(upload) if held else _parse(upload.data)
        self._parsed_bytes += held
        try:
            yield body
        finally:
            self._parsed_bytes -= held

    @contextlib.asynccontextmanager
    async def _uploading(self) -> AsyncIterator[_Upload]:
        seconds = self._settings.client_timeout
        upload = _Upload(asyncio.timeout(seconds))
        try:
            async with upload.deadline:
                yield upload
        except TimeoutError:
            if upload.was_dropped:
                raise _no_room() from None
            message = f"No more of the body came for {seconds} s (--client-timeout). Send it again."
            raise ApiError(message, status=408) from None
        finally:
            self._release(upload)

    async def _receive(self, upload: _Upload, receive: Receive) -> None:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ApiError("The client left before its body had arrived.")
            if upload.was_dropped or upload.deadline.expired():
                raise TimeoutError
            self._keep(upload, message.get("body", b""))
            if not message.get("more_body"):
                return upload.deadline.reschedule(None)
            now = asyncio.get_running_loop().time()
            upload.deadline.reschedule(now + self._settings.client_timeout)

    def _keep(self, upload: _Upload, piece: bytes) -> None:
        self._check_size(len(upload.data) + len(piece))
        upload.counter.feed(piece)
        self._check_values(upload.counter)
        upload.data += piece
        self._uploading_bytes += len(piece)
        self._uploads.pop(upload, None)
        self._uploads[upload] = None
        # Refusing the newcomer instead would let stalled uploads shut everyone out.
        while self._uploading_bytes > MAX_UPLOADING_BYTES * self._scale:
            stalest = next(iter(self._uploads))
            stalest.was_dropped = True
            self._release(stalest)
            if not stalest.deadline.expired():
                stalest.deadline.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        self._uploads.pop(upload, None)
        self._uploading_bytes -= len(upload.data)
        upload.data.clear()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            message = f"The body is over {limit} bytes. Split it, or raise --max-body-bytes."
            raise ApiError(message, status=413)

    def _check_values(self, counter: ValueCounter) -> None:
        for count, limit, what in [
            (counter.values, MAX_VALUES, "values"),
            (counter.costly_values, MAX_COSTLY_VALUES, "strings, lists, objects and fractions"),
        ]:
            if count > limit * self._scale:
                raise ApiError(
                    f"The body has over {int(limit * self._scale)} {what}. "
                    "Split it, or raise --max-body-bytes.",
                    status=413,
                )

    async def _parse_large(self, upload: _Upload) -> Json:
        """Parse large bodies one at a time.

        Each is followed by as long a pause, in which the streams catch up.
        """
        await self._parsing.acquire()
        began = time.perf_counter()
        try:
            is_full = self._parsed_bytes + upload.parsed_bytes > MAX_PARSED_BYTES * self._scale
            if is_full or upload.was_dropped:
                raise _no_room()
            return _parse(upload.data)
        finally:
            pause = time.perf_counter() - began
            asyncio.get_running_loop().call_later(pause, self._parsing.release)
