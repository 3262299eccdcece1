"""The connections between the hosts of one model, and the end of the process when one is lost.

JAX's own collectives would queue behind the model's, and would hang on a lost peer. So the first
host has a connection to each other one. Its key travels through JAX, and so reaches only them.
"""

import atexit
import collections
import contextlib
import itertools
import logging
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

logger = logging.getLogger("atom_jax")

SILENCE_SECONDS = 60.0  # after which a host counts as lost. One whose process dies is at once
GRACE_SECONDS = 5.0  # for the first host to fail its requests, before the process is ended
_ALIVE, _LEAVING = -1, -2  # in place of a channel's number


class HostLostError(RuntimeError):
    """Another host of this model never came, or has died, left or stopped answering."""


def split_address(address: str) -> tuple[str, str]:
    """Host and port. An IPv6 host loses its brackets."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), port


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])


def _connect(address: str | None) -> dict[int, connection.Connection]:
    """Each peer's connection, by rank."""
    rank, listener, details = jax.process_index(), None, b""
    if rank == 0:
        address = address or os.environ.get("JAX_COORDINATOR_ADDRESS")
        host = split_address(address)[0] if address else socket.gethostname()
        listener = listen(host, 0)
        listener.settimeout(SILENCE_SECONDS)
        details = f"{host} {listener.getsockname()[1]} {secrets.token_hex(32)}".encode()
    told = multihost_utils.broadcast_one_to_all(np.frombuffer(details.ljust(512), np.uint8))
    host, port, key = np.asarray(told, np.uint8).tobytes().decode().split()

    def authenticated(raw: socket.socket) -> connection.Connection:
        raw.setblocking(True)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer, steps = connection.Connection(raw.detach()), ["deliver", "answer"]
        for step in reversed(steps) if rank else steps:
            getattr(connection, f"{step}_challenge")(peer, key.encode())
        return peer

    if listener is None:
        first = authenticated(socket.create_connection((host, int(port)), SILENCE_SECONDS))
        first.send(rank)
        return {0: first}
    peers: dict[int, connection.Connection] = {}
    with listener:
        while len(peers) < jax.process_count() - 1:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                peer = authenticated(listener.accept()[0])
                peers[peer.recv()] = peer
    return peers


class Link:
    """This process's connections. A thread for each reads it, and another keeps it alive."""

    def __init__(self, coordinator_address: str | None) -> None:
        try:
            self.peers = _connect(coordinator_address)
        except OSError as error:
            raise HostLostError(
                f"The hosts could not connect to each other ({error}). Pass as "
                "coordinator_address a name of the first host that all can reach, on any port."
            ) from error
        self.numbers = itertools.count()
        self.gone: str | None = None  # why no more can be done together
        self.lost = False
        self.steps_under_way = 0  # on the first host
        self.on_end: list[Callable[[], object]] = []
        self._locks = {rank: threading.Lock() for rank in self.peers}
        self._inboxes = collections.defaultdict[Any, collections.deque[Any]](collections.deque)
        self._news = threading.Condition()
        for rank, work in itertools.product(self.peers, (self._read, self._beat)):
            threading.Thread(target=work, args=(rank,), name="atom_jax-hosts", daemon=True).start()
        atexit.register(self._leave)  # it runs before JAX's, which waits for every host

    def _write(self, rank: int, data: bytes) -> None:
        with self._locks[rank], contextlib.suppress(OSError):  # the reader reports it
            self.peers[rank].send_bytes(data)

    def send(self, number: int, message: Any) -> None:
        self.check()
        data = pickle.dumps((number, message))
        for rank in self.peers:
            self._write(rank, data)

    def receive(self, number: int, rank: int) -> Any:
        with self._news:
            inbox = self._inboxes[number, rank]
            self._news.wait_for(lambda: inbox or self.gone)
            if not inbox:
                self.check()
            return inbox.popleft()

    def check(self) -> None:
        if self.gone:
            raise HostLostError(self.gone)

    def _beat(self, rank: int) -> None:
        while True:
            self._write(rank, pickle.dumps((_ALIVE, None)))
            time.sleep(SILENCE_SECONDS / 20)

    def _read(self, rank: int) -> None:
        peer = self.peers[rank]
        try:
            while peer.poll(SILENCE_SECONDS):
                number, message = peer.recv()
                if number == _LEAVING:
                    end = self.fail if self.steps_under_way else self._end
                    return end(f"Host {rank} has ended. Start every host again.")
                if number != _ALIVE:
                    with self._news:
                        self._inboxes[number, rank].append(message)
                        self._news.notify_all()
            cause = f"it was silent for {SILENCE_SECONDS:g} s"
        except (EOFError, OSError):
            cause = "its connection closed"
        except Exception as error:  # a pickle can raise anything
            cause = f"its message could not be read ({error!r})"
        self.fail(f"Host {rank} was lost: {cause}. See its log, and start every host again.")

    def _end(self, reason: str) -> None:
        with self._news:
            self.gone = self.gone or reason
            self._news.notify_all()
        while self.on_end:
            self.on_end.pop()()

    def fail(self, reason: str) -> None:
        """A collective that waits for the others cannot be cancelled, so the process must end."""
        with self._news:
            first_report, self.lost = not self.lost, True
        if first_report:
            logger.error("%s", reason)
            if jax.process_index() > 0:
                _exit()
            timer = threading.Timer(GRACE_SECONDS, _exit)
            timer.daemon = True
            timer.start()
            self._end(reason)

    def _leave(self) -> None:
        if self.lost:
            _exit()
        for rank in self.peers:
            self._write(rank, pickle.dumps((_LEAVING, None)))


def _exit() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
