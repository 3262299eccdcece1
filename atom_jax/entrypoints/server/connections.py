"""Dropping the connections of clients that have stalled, which uvicorn would keep for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS = 4  # in one timeout


def protocol_with_timeout(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's HTTP, for clients that may take this long to send a request's head or to read on.

    A body that stalls is `BodyReader`'s to refuse, since it can still be answered.
    """

    class Protocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._unsent = 0  # bytes, at the last check
            self._stalled_checks = 0
            self._watch = self.loop.call_later(seconds / _CHECKS, self._check)

        def connection_lost(self, exc: Exception | None) -> None:
            self._watch.cancel()
            super().connection_lost(exc)

        def resume_writing(self) -> None:
            self._stalled_checks = 0
            super().resume_writing()

        def on_response_complete(self) -> None:
            self._stalled_checks = 0
            super().on_response_complete()

        def _check(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            awaits_request = self.cycle is None or self.cycle.response_complete
            is_stalled = unsent == self._unsent and (unsent > 0 or awaits_request)
            self._unsent = unsent
            self._stalled_checks = self._stalled_checks + 1 if is_stalled else 0
            if self._stalled_checks > _CHECKS:
                self.transport.abort()  # `close` would wait for the reader
            else:
                self._watch = self.loop.call_later(seconds / _CHECKS, self._check)

    return Protocol
