"""Waiting for every host, at the coordinator's port, before JAX's runtime takes it over.

That runtime crashes the process, past any `except`, if a host never comes or the port is taken.
"""

import contextlib
import re
import socket
import time
from multiprocessing.connection import wait

from atom_jax.distributed.greetings import greetings
from atom_jax.distributed.transport import HostLostError, listen, split_address

JOIN_SECONDS = 300
_REPLY_SECONDS = 5  # for a line that is due at once
_ALL_HERE = "All are here."
_REMEDY = (
    "Start every host with the same nnodes and coordinator_address and its own node_rank, "
    "and see their logs."
)


def meet(address: str, count: int, rank: int) -> None:
    """Return once all `count` hosts have called this, or raise the same error on each."""
    host, port = split_address(address)
    place = host, int(port)
    verdict = _answer(place, count, rank) if rank else _call(place, count)
    if verdict != _ALL_HERE:
        raise HostLostError(f"The hosts did not meet at {address}. {verdict} {_REMEDY}")


def _read_line(peer: socket.socket, seconds: float) -> str:
    """Empty if none came."""
    peer.settimeout(seconds)
    with contextlib.suppress(OSError), peer.makefile(encoding="utf-8", errors="replace") as lines:
        return lines.readline(4096).strip()
    return ""


def _call(place: tuple[str, int], count: int) -> str:
    try:
        listener = listen(*place)
    except OSError as error:
        raise ValueError(
            f"The host with node_rank 0 cannot listen at coordinator_address ({error}). "
            "Pass a name of this host and a free port."
        ) from error
    ranks: dict[socket.socket, int] = {}
    try:
        with listener:  # closed before the verdict, on which the others look for JAX here
            verdict = _gather(listener, count, ranks)
        for peer in ranks:
            with contextlib.suppress(OSError):
                peer.sendall(f"{verdict}\n".encode())
    finally:
        for peer in ranks:
            peer.close()
    return verdict


def _gather(listener: socket.socket, count: int, ranks: dict[socket.socket, int]) -> str:
    """Fill `ranks` with the hosts that wait, until there is a verdict."""
    expected = set(range(1, count))
    with contextlib.closing(greetings(listener, JOIN_SECONDS)) as callers:
        for peer, line in callers:
            if (greeting := re.fullmatch(rb"host (\d+) of (\d+)", line)) is None:
                peer.close()  # such as a health check
                continue
            _forget_those_that_left(ranks)
            rank, theirs = map(int, greeting.groups())
            taken = rank in ranks.values()
            ranks[peer] = rank
            if theirs != count:
                return f"Host {rank} has nnodes={theirs}, and the first has {count}."
            if taken:
                return f"Two hosts have node_rank {rank}."
            if expected <= set(ranks.values()):
                return _ALL_HERE
    _forget_those_that_left(ranks)
    absent = " or ".join(map(str, sorted(expected - set(ranks.values()))))
    return f"After {JOIN_SECONDS} s, none has come with node_rank {absent}."


def _forget_those_that_left(ranks: dict[socket.socket, int]) -> None:
    """A host that waits sends nothing, so one that can be read has left. It may start again."""
    for peer in wait(list(ranks), timeout=0):
        assert isinstance(peer, socket.socket)
        del ranks[peer]
        peer.close()


def _answer(place: tuple[str, int], count: int, rank: int) -> str:
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            first = socket.create_connection(place, _REPLY_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                return f"After {JOIN_SECONDS} s, none has come with node_rank 0 ({error})."
            time.sleep(0.2)
    with first:
        with contextlib.suppress(OSError):  # the missing reply reports it
            first.sendall(f"host {rank} of {count}\n".encode())
        verdict = _read_line(first, JOIN_SECONDS + _REPLY_SECONDS)
    is_ours = verdict.isprintable() and verdict.endswith(".")
    return verdict if is_ours else "The first host has left, or another program has that port."
