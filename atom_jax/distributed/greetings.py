"""Accepting connections at a port that anything may call: a host, a health check, a scanner."""

import contextlib
import selectors
import socket
import time
from collections.abc import Generator
from typing import NamedTuple

GREETING_SECONDS = 5.0  # for a caller's first line, which a host sends at once
_LONGEST_LINE = 256
_MOST_CALLERS = 128  # that have yet to finish their line; the oldest makes room


class _Caller(NamedTuple):
    deadline: float
    said: bytearray


def greetings(
    listener: socket.socket, seconds: float
) -> Generator[tuple[socket.socket, bytes], None, None]:
    """Yield, for `seconds`, each connection that has sent a line, with that line.

    The caller must close the connections that it is given.

    All are heard at once, so one that is silent or slow holds up no other. It is closed in time.
    """
    end = time.monotonic() + seconds
    callers: dict[socket.socket, _Caller] = {}  # oldest first
    selector = selectors.DefaultSelector()

    def release(peer: socket.socket) -> socket.socket:
        selector.unregister(peer)
        del callers[peer]
        return peer

    def accept() -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # it has left already
            peer, _ = listener.accept()
            peer.setblocking(False)
            selector.register(peer, selectors.EVENT_READ)
            callers[peer] = _Caller(time.monotonic() + GREETING_SECONDS, bytearray())

    listener.setblocking(False)
    selector.register(listener, selectors.EVENT_READ)
    try:
        while (now := time.monotonic()) < end:
            wake = min([end, *(caller.deadline for caller in callers.values())])
            ready = {key.fileobj for key, _ in selector.select(wake - now)}
            for peer, caller in list(callers.items()):
                is_open = peer not in ready or _hear(peer, caller.said)
                if caller.said.endswith(b"\n"):
                    peer.setblocking(True)
                    yield release(peer), bytes(caller.said).strip()
                elif not is_open or caller.deadline <= now or len(callers) > _MOST_CALLERS:
                    release(peer).close()
            if listener in ready:
                accept()
    finally:
        selector.close()
        for peer in callers:
            peer.close()


def _hear(peer: socket.socket, said: bytearray) -> bool:
    """Add what has arrived. Returns whether a line may still come."""
    try:
        more = peer.recv(_LONGEST_LINE)
    except OSError:
        return False
    said += more
    return bool(more) and len(said) < _LONGEST_LINE
