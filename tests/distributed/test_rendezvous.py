"""Hosts that start in any order, wrongly or not at all. Each is a thread on loopback."""

import contextlib
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError, connection

import jax
import pytest
import tiny

import atom_jax
from atom_jax.distributed import greetings, rendezvous, transport


@pytest.fixture
def start(address):
    with ThreadPoolExecutor(4) as threads:
        yield lambda count, rank: threads.submit(rendezvous.meet, address, count, rank)


def place_of(address):
    return "127.0.0.1", int(address.rpartition(":")[2])


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(place_of(address)) == 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)], ids=str)
def test_hosts_meet_and_leave_the_port_free(start, address, order):
    hosts = [start(3, rank) for rank in order]
    assert [host.exception() for host in hosts] == [None] * 3
    socket.create_server(place_of(address)).close()


@pytest.mark.parametrize(
    ("hosts", "cause"),
    [
        ([(4, 0), (4, 2)], "After 2 s, none has come with node_rank 1 or 3"),
        ([(3, 0), (3, 1), (3, 1)], "Two hosts have node_rank 1"),
        ([(2, 0), (3, 1)], "Host 1 has nnodes=3, and the first has 2"),
    ],
)
def test_every_host_that_came_is_told_the_cause(start, monkeypatch, hosts, cause):
    if "After" in cause:
        monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 2)
    for host in [start(*host) for host in hosts]:
        with pytest.raises(atom_jax.HostLostError, match=f"{cause}.*Start every host"):
            host.result()


def test_a_health_check_and_a_host_that_left_do_not_count(start, address):
    first = start(3, 0)
    tiny.wait_until(lambda: listens(address))
    for said in (b"host 1 of 3\n", b"GET /health HTTP/1.1\r\n\r\n", b"\xff\n"):
        with socket.create_connection(place_of(address)) as caller:
            caller.sendall(said)
    hosts = [first, start(3, 2), start(3, 1)]
    assert [host.exception() for host in hosts] == [None] * 3


@contextlib.contextmanager
def strangers(place):
    """Connections that stay open, having said nothing, half a line, or a great deal."""
    with contextlib.ExitStack() as stack:
        for said in (b"", b"", b"host 1", b"\xff" * 5000, b"\0\0\0\5"):
            stack.enter_context(socket.create_connection(place)).sendall(said)
        yield


def test_hosts_meet_while_strangers_hold_connections(start, address, monkeypatch):
    monkeypatch.setattr(greetings, "GREETING_SECONDS", 3600)
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 30)
    first = start(2, 0)
    tiny.wait_until(lambda: listens(address))
    with strangers(place_of(address)):
        assert [start(2, 1).exception(), first.exception()] == [None, None]


def test_a_silent_connection_is_closed(start, address, monkeypatch):
    monkeypatch.setattr(greetings, "GREETING_SECONDS", 0.1)
    first = start(2, 0)
    tiny.wait_until(lambda: listens(address))
    with socket.create_connection(place_of(address), timeout=30) as silent:
        assert silent.recv(1) == b""
    monkeypatch.undo()
    assert [start(2, 1).exception(), first.exception()] == [None, None]


def test_only_hosts_with_the_key_are_linked_and_unpickled(monkeypatch, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    monkeypatch.setattr(greetings, "GREETING_SECONDS", 3600)
    with transport.listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as threads:
        place = listener.getsockname()
        admitted = threads.submit(transport.admit_hosts, listener, 2, b"ticket", b"key")
        with strangers(place):
            with connection.Client(place) as without_ticket:
                without_ticket.send_bytes(pickle.dumps(Marker()) + b"\n")
            with pytest.raises(AuthenticationError):
                transport.call_first_host(place, Marker(), b"ticket", b"another key")
            with transport.call_first_host(place, 1, b"ticket", b"key") as first:
                first.send("hello")
                assert admitted.result()[1].recv() == "hello"
        admitted.result()[1].close()
    assert not (tmp_path / "unpickled").exists()


def test_the_transport_gives_up_on_hosts_that_never_come_or_answer(monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.1)
    with transport.listen("127.0.0.1", 0) as listener:
        with strangers(listener.getsockname()), pytest.raises(TimeoutError, match="1 of 2"):
            transport.admit_hosts(listener, 2, b"ticket", b"key")
        with pytest.raises(BlockingIOError):
            transport.call_first_host(listener.getsockname(), 1, b"ticket", b"key")


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 400 Bad Request\r\n", b"\0\0\x18\4."])
def test_another_program_at_the_port(start, address, reply):
    with socket.create_server(place_of(address)) as other:
        with pytest.raises(ValueError, match=r"cannot listen at coordinator_address.*free port"):
            start(2, 0).result()
        second = start(2, 1)
        with other.accept()[0] as caller:
            caller.sendall(reply)
        with pytest.raises(atom_jax.HostLostError, match="another program has that port"):
            second.result()


@pytest.mark.parametrize("rank", [0, 1])
def test_an_engine_whose_peer_never_comes_raises(folder, address, monkeypatch, rank):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 0.3)
    with pytest.raises(atom_jax.HostLostError, match=f"{address}.*with node_rank {1 - rank}"):
        tiny.engine(folder, nnodes=2, node_rank=rank, coordinator_address=address)
    assert not jax.distributed.is_initialized()
