"""The connections between the hosts of one model, and the end of the process when one is lost.

JAX's own collectives would queue behind the model's, and would hang on a lost peer. So the first
host has a connection to each other one. Its key travels through JAX, and so reaches only them.
"""

import atexit
import collections
import contextlib
import itertools
import logging
import math
import os
import pickle
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError, connection
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from atom_jax.distributed.greetings import greetings
from atom_jax.startup import is_forked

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
        port = listener.getsockname()[1]
        details = f"{host} {port} {secrets.token_hex(16)} {secrets.token_hex(32)}".encode()
    told = multihost_utils.broadcast_one_to_all(np.frombuffer(details.ljust(512), np.uint8))
    name, number, ticket, key = np.asarray(told, np.uint8).tobytes().split()
    if listener is None:
        return {0: call_first_host((name.decode(), int(number)), rank, ticket, key)}
    with listener:
        return admit_hosts(listener, jax.process_count(), ticket, key)


def _as_connection(peer: socket.socket) -> connection.Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A Connection reads the descriptor itself, past a Python socket's timeout.
    timeout = struct.pack("ll", math.ceil(SILENCE_SECONDS), 0)  # a struct timeval
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
    return connection.Connection(peer.detach())


def call_first_host(
    place: tuple[str, int], rank: int, ticket: bytes, key: bytes
) -> connection.Connection:
    """Show the ticket; then each side proves that it has the key."""
    raw = socket.create_connection(place, SILENCE_SECONDS)
    raw.sendall(ticket + b"\n")
    first = _as_connection(raw)
    connection.answer_challenge(first, key)
    connection.deliver_challenge(first, key)
    first.send(rank)
    return first


def admit_hosts(
    listener: socket.socket, count: int, ticket: bytes, key: bytes
) -> dict[int, connection.Connection]:
    """The connections of the other hosts of `count`, by rank.

    Only a caller with the ticket is waited for, and only one that proves the key is unpickled.
    """
    peers: dict[int, connection.Connection] = {}
    with contextlib.closing(greetings(listener, SILENCE_SECONDS)) as callers:
        for raw, line in callers:
            if not secrets.compare_digest(line, ticket):
                raw.close()
                continue
            peer = _as_connection(raw)
            try:
                connection.deliver_challenge(peer, key)
                connection.answer_challenge(peer, key)
                peers[peer.recv()] = peer
            except (AuthenticationError, EOFError, OSError):
                peer.close()
            if len(peers) == count - 1:
                return peers
    raise TimeoutError(f"{len(peers) + 1} of {count} were there after {SILENCE_SECONDS:g} s")


class Transport:
    """This process's connections. A thread for each reads it, and another keeps it alive."""

    def __init__(self, coordinator_address: str | None) -> None:
        try:
            self.peers = _connect(coordinator_address)
        except (AuthenticationError, EOFError, OSError) as error:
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
        if is_forked():  # the connections are the parent's
            return
        if self.lost:
            _exit()
        for rank in self.peers:
            self._write(rank, pickle.dumps((_LEAVING, None)))


def _exit() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
