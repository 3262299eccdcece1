"""Bodies, replies and clients that would cost the other requests something."""

import contextlib
import functools
import json
import socket

import pytest
import serving
import tiny
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from serving import LONG, user

from atom_jax.entrypoints.server import bodies, command, connections, exchange

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "go", "max_tokens": 3, "ignore_eos": True}

TEXTS = st.text('a"\\,[{.eé')
JSON = st.recursive(
    st.integers() | TEXTS | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def server(params):
    config = functools.partial(uvicorn.Config, http=connections.protocol_with_timeout(1))
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uvicorn, "Config", config)
            settings = {"client_timeout": 1, "reasoning_parser": "none"}
            started = stack.enter_context(serving.on_a_thread(params, **settings))
        yield started


def unfinished_upload(server, size):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {size + 1}\r\n\r\n"
    client.sendall(head.encode() + b" " * size)
    return client


def count_costly(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_costly, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(count_costly, value))
    return isinstance(value, str)


@given(JSON, st.integers(1, 9))
def test_values_are_counted_wherever_the_body_is_cut(value, size):
    data, counter = json.dumps(value, ensure_ascii=False).encode(), bodies.ValueCounter()
    for start in range(0, len(data), size):
        counter.feed(data[start : start + size])
    assert counter.costly_values == count_costly(value)
    spaced = json.dumps(value, separators=("\0", ":"))
    assert counter.values == 1 + spaced.count("\0")


@given(JSON)
def test_a_reply_in_pieces_is_the_reply(value):
    reply = {"choices": [value, {"long": [value] * 300}], "other": value}
    assert json.loads(b"".join(exchange.encode_in_pieces(reply))) == reply


@pytest.mark.parametrize(("item", "count"), [("[]", 600_000), ('""', 600_000), ("1", 2_100_000)])
def test_a_body_of_too_many_values_is_refused_unparsed(server, monkeypatch, item, count):
    monkeypatch.setattr(bodies, "_parse", lambda _: pytest.fail("It was parsed."))
    status, reply = server.call(TEXT, f'{{"prompt": [{f"{item}," * count}1]}}'.encode())
    assert (status, "--max-body-bytes" in reply["error"]["message"]) == (413, True)


def test_punctuation_in_a_text_is_not_counted(server):
    assert server.call(TEXT, SHORT | {"user": '[],"' * 1_100_000})[0] == 200


def test_a_body_that_stalls_times_out(server):
    with unfinished_upload(server, 10) as client:
        reply = client.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"--client-timeout" in reply


def test_a_connection_that_never_finishes_its_head_is_dropped(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"POST /v1/comp")
        with contextlib.suppress(ConnectionResetError):
            assert client.recv(1) == b""


def test_stalled_uploads_make_way_for_a_request(params, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_UPLOADING_BYTES", 1000)
    with serving.on_a_thread(params) as server, unfinished_upload(server, 990) as stalled:
        server.call("/health")
        assert server.call(TEXT, SHORT)[0] == 200
        assert stalled.recv(12) == b"HTTP/1.1 429"


def test_large_bodies_share_an_allowance_of_memory(server, monkeypatch):
    monkeypatch.setattr(bodies, "LARGE_BYTES", 2000)
    monkeypatch.setattr(bodies, "MAX_PARSED_BYTES", 5000)
    assert server.call(TEXT, SHORT | {"user": "u" * 5000})[0] == 429
    assert [server.call(TEXT, SHORT | {"user": "u" * 3000})[0] for _ in range(2)] == [200, 200]


def stalled_reader(server, streamed):
    """Its reply is far larger than the sockets' buffers."""
    body = {"prompt": [5] * 400, "max_tokens": 2, "stream": streamed, "n": 4}
    stalled = server.send(TEXT, body | {"logprobs": 20, "echo": True, "ignore_eos": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    return contextlib.closing(stalled)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_finished_request_holds_no_room_in_the_queue(params, streamed):
    with serving.on_a_thread(params, max_queue=4) as server, stalled_reader(server, streamed):
        tiny.wait_until(lambda: server.metrics().get("length") == 4)
        tiny.wait_until(lambda: server.call(TEXT, SHORT | {"n": 4})[0] == 200, seconds=30)


def test_a_reader_that_stops_is_dropped(server, monkeypatch):
    lost, lose = [], connections.H11Protocol.connection_lost
    monkeypatch.setattr(
        connections.H11Protocol, "connection_lost", lambda c, e: (lost.append(c.client), lose(c, e))
    )
    with stalled_reader(server, True) as stalled:
        tiny.wait_until(lambda: stalled.sock.getsockname() in lost)
    tiny.wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": [[5] * 500] * 8, "prompt_logprobs": 20, "max_tokens": 1}),
        (TEXT, {"prompt": [[5] * 500] * 8, "echo": True, "logprobs": 20, "max_tokens": 0}),
        (TEXT, LONG | {"prompt": ["go"] * 8, "logprobs": 20, "stream": True}),
        (CHAT, {"messages": user("go"), "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_a_reply_that_could_be_huge_is_refused_before_any_work(server, plans, path, body):
    status, reply = server.call(path, body | {"n": 128})
    assert (status, reply["error"]["code"]) == (400, "reply_too_large")
    assert not plans


def test_a_streamed_response_counts_each_copy_of_its_logprobs(params):
    body = {"input": "go", "top_logprobs": 1, "max_output_tokens": 2}
    with serving.on_a_thread(params, max_reply_bytes=800) as server:
        found = [server.call("/v1/responses", body | {"stream": s})[0] for s in (False, True)]
    assert found == [200, 400]


def test_without_a_cap_a_chat_runs_as_far_as_its_reply_fits(params, monkeypatch):
    monkeypatch.setattr("atom_jax.entrypoints.server.limits._LEAST_DEFAULT_CAP", 4)
    body = {"messages": user("go"), "logprobs": True, "ignore_eos": True}
    with serving.on_a_thread(params, max_reply_bytes=800) as server:
        _, reply = server.call(CHAT, body)
        assert server.call(CHAT, body | {"max_tokens": 11})[0] == 400
        assert server.call("/generate", SHORT | {"prompt": "go " * 50, "n": 8})[0] == 400
    assert reply["usage"]["completion_tokens"] == 10
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("variables", "keys"),
    [({"VLLM_API_KEY": "v"}, ["v"]), ({"VLLM_API_KEY": "v", "ATOM_JAX_API_KEY": "a"}, ["a"])],
)
def test_vllms_variable_is_the_key_unless_ours_is_set(monkeypatch, variables, keys):
    monkeypatch.setattr(command.os, "environ", variables)
    assert command._keys_from_environment() == keys
