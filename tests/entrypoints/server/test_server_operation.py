"""Keys, metrics, clients that leave or lag, a full queue, death, signals, and load."""

import asyncio
import contextlib
import json
import os
import random
import signal
import socket
import threading
import time

import openai
import pytest
import serving
import tiny
from serving import LONG, user

import atom_jax
from atom_jax.entrypoints.cli import main
from atom_jax.entrypoints.server import preparer
from atom_jax.runner import Runner

TEXT = "/v1/completions"
SHORT = {"prompt": "go", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def server(params):
    with serving.on_a_thread(params, max_queue=6) as started:
        yield started


@pytest.fixture
def slow_steps(monkeypatch):
    """So that a long request outlasts the test."""
    launch = Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda *a: (time.sleep(0.1), launch(*a))[1])


def test_a_priority_is_heeded_or_refused(params, server, slow_steps):
    status, refusal = server.call(TEXT, SHORT | {"priority": 1})
    assert status == 400
    assert "scheduling_policy" in refusal["error"]["message"]
    options = {"scheduling_policy": "priority", "max_num_seqs": 1}
    with serving.on_a_thread(params, options) as ranked, contextlib.ExitStack() as open_requests:
        first = ranked.send(TEXT, LONG | {"priority": -1})
        tiny.wait_until(lambda: ranked.metrics()["num_requests_running"])
        for count, body in enumerate([LONG | {"priority": 2}, SHORT | {"priority": 1}], 1):
            last = open_requests.enter_context(contextlib.closing(ranked.send(TEXT, body)))
            tiny.wait_until(lambda n=count: ranked.metrics()["num_requests_waiting"] == n)
        first.close()
        assert last.getresponse().status == 200
        assert ranked.metrics()["length"] == 1


def test_a_key_guards_every_route_but_health(params):
    with serving.on_a_thread(params, api_key=["one", "two"]) as server:
        paths = "/metrics", "/v1/models", "/v1/models/m", "/docs", "/health/"
        paths += "/version", "/v1/responses/a"
        posts = TEXT, "/v1/chat/completions", "/generate", "/tokenize", "/detokenize"
        posts += "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
        wrong = {"Authorization": "Bearer onë"}, {"Authorization": "Basic one"}, {"x-api-key": ""}
        for headers in ({}, *wrong):
            assert {server.call(path, None, headers)[0] for path in paths} == {401}
            assert {server.call(path, SHORT, headers)[0] for path in posts} == {401}
        assert server.call("/health")[0] == server.call("/ping")[0] == 200
        version = {"version": atom_jax.__version__}
        assert server.call("/version", None, {"x-api-key": "one"}) == (200, version)
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.client.with_options(api_key="two").models.list().data[0].id == "m"


def test_metrics(params):
    with serving.on_a_thread(params, {"num_gpu_blocks_override": 9}) as server:
        for _ in range(2):
            server.call(TEXT, SHORT | {"prompt": [5] * 40})
        now = server.metrics()
        assert (now["prefix_cache_queries_total"], now["prefix_cache_hits_total"]) == (80, 32)
        assert (now["generation_tokens_total"], now["length"]) == (6, 2)
        assert (now["request_prompt_tokens_sum"], now["request_generation_tokens_bucket"]) == (
            80,
            2,
        )
        assert now["request_max_num_generation_tokens_sum"] == 6
        times = "time_to_first_token", "request_time_per_output_token", "e2e_request_latency"
        for name in (*times, "request_queue_time", "request_prefill_time", "request_decode_time"):
            assert now[f"{name}_seconds_count"] == 2
            assert now[f"{name}_seconds_sum"] > 0
        assert now["num_preemptions_total"] == 0
        server.call(TEXT, SHORT | {"stream": True})
        later = server.metrics()
        decoding = later["request_decode_time_seconds_sum"] - now["request_decode_time_seconds_sum"]
        assert later["inter_token_latency_seconds_sum"] == pytest.approx(decoding)
        server.call(TEXT, LONG | {"n": 3, "max_tokens": 100})
        assert server.metrics()["num_preemptions_total"] > 0


def test_disable_log_stats_leaves_out_the_engines_metrics(params):
    with serving.on_a_thread(params, {"disable_log_stats": True}) as server:
        text = server.call("/metrics")[1]
    assert ("vllm:" in text, "process_cpu" in text) == (False, True)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses", {"input": "go"}), ("/v1/messages", {"messages": user("go")})],
)
def test_the_other_apis_share_the_queue_and_end_with_their_clients(params, slow_steps, path, body):
    body = body | {"ignore_eos": True}
    with serving.on_a_thread(params, max_queue=2) as server:
        running = [server.send(path, body | {"stream": stream}) for stream in (True, False)]
        tiny.wait_until(lambda: server.metrics()["num_requests_running"] == 2)
        status, reply = server.call(path, body)
        assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
        for connection in running:
            connection.close()
        tiny.wait_until(lambda: server.metrics()["abort"] == 2)
        assert server.call(TEXT, SHORT | {"n": 2})[0] == 200


def test_a_stream_with_drafts_is_the_same_and_its_acceptance_is_counted(params, llm):
    options = {"max_tokens": 20, "temperature": 0, "allowed_token_ids": tiny.byte_ids("a")}
    (expected,) = tiny.run(llm, "go", **options)
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    config["enable_adaptive_verification"] = False
    with serving.on_a_thread(params, {"speculative_config": config}) as server:
        stream = server.client.completions.create(
            model="m", prompt="go", stream=True, extra_body=options
        )
        assert "".join(chunk.choices[0].text for chunk in stream) == expected.text == "a" * 20
        now = server.metrics()
    drafts, verified, accepted = (
        now[f"spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 10 < accepted < verified <= 3 * drafts
    assert 0 < now["spec_decode_num_accepted_tokens_per_pos_total"] < accepted


def test_clients_that_leave_and_a_full_queue(server, slow_steps):
    running = [server.send(TEXT, LONG | {"stream": stream, "n": 2}) for stream in (True, False)]
    tiny.wait_until(lambda: server.metrics()["num_requests_running"] == 4)
    queued = [server.send(TEXT, LONG | {"stream": stream}) for stream in (True, False)]
    tiny.wait_until(lambda: server.metrics()["num_requests_waiting"] == 2)
    assert server.metrics()["kv_cache_usage_perc"] > 0
    with pytest.raises(openai.RateLimitError, match="full"):
        server.client.chat.completions.create(model="m", messages=user("go"))

    for connection in queued:
        connection.close()
    tiny.wait_until(lambda: server.metrics().get("abort") == 2)
    assert server.metrics()["num_requests_running"] == 4
    before = server.metrics()["generation_tokens_total"]
    for connection in running:
        connection.close()
    tiny.wait_until(server.is_idle)
    assert server.metrics()["generation_tokens_total"] - before <= 4 * 20
    assert server.call(TEXT, SHORT | {"n": 6})[0] == 200


@pytest.mark.slow
def test_a_reader_that_reads_nothing_holds_up_no_one_and_loses_nothing(server):
    """Its reply is far larger than the sockets' buffers."""
    stalled = server.send(TEXT, LONG | {"stream": True, "n": 4, "logprobs": 20, "echo": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    tiny.wait_until(lambda: server.metrics().get("length") == 4)
    assert server.call(TEXT, SHORT)[0] == 200
    *events, done, _ = stalled.getresponse().read().split(b"\n\n")
    pieces = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    sizes = [len(piece["logprobs"]["tokens"]) for piece in pieces]
    assert sum(sizes) == 4 * 502
    assert max(sizes) > 200  # the server did have to wait
    assert done == b"data: [DONE]"


def test_beyond_the_chunk_rate_a_chunk_holds_more_tokens(params):
    body = LONG | {"n": 4, "max_tokens": 60, "seed": 0}
    with serving.on_a_thread(params, max_chunks_per_second=1) as server:
        whole = server.call(TEXT, body)[1]["choices"]
        *events, _, _ = server.call(TEXT, body | {"stream": True})[1].split("\n\n")
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert len(pieces) < 60
    for choice in whole:
        assert "".join(p["text"] for p in pieces if p["index"] == choice["index"]) == choice["text"]


def test_a_prompt_that_is_being_tokenised_holds_up_no_one(server, monkeypatch):
    begun, may_end, encode = threading.Event(), threading.Event(), preparer.encode

    def slowly(tokenizer, text, **options):
        if text == "huge":
            begun.set()
            may_end.wait(60)
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(preparer, "encode", slowly)
    huge = server.send(TEXT, SHORT | {"prompt": "huge"})
    assert begun.wait(60)
    assert server.call(TEXT, SHORT)[0] == 200
    assert server.metrics()["length"] == 1
    may_end.set()
    assert huge.getresponse().status == 200


def test_a_dead_engine_fails_its_requests_and_health(server, slow_steps, monkeypatch):
    whole = server.send(TEXT, LONG)
    stream = server.client.chat.completions.create(
        model="m", messages=user("go"), stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    assert server.call("/health")[0] == 200
    monkeypatch.setattr(Runner, "forward", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(stream)
    assert whole.getresponse().status == 503
    assert server.call("/health")[0] == server.call(TEXT, SHORT)[0] == 503


def test_logits_that_are_not_finite_fail_that_request_alone(params):
    broken = tiny.scripted(params, ["▁go", "ok", "</s>"])
    broken.weights["embed"]["tokens"][7] = float("nan")
    with serving.on_a_thread(broken) as server:
        status, reply = server.call(TEXT, {"prompt": [7]})
        assert (status, "not finite" in reply["error"]["message"]) == (500, True)
        assert server.call(TEXT, {"prompt": "go"})[1]["choices"][0]["text"] == "ok"


@pytest.mark.slow
def test_the_older_entry_point_drains_on_sigterm(folder, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    flags = ["--model", folder, *serving.TINY_FLAGS, "--level=0", "-tp", "1"]
    flags += ["--chat_template", template, "--compilation-config", "{}"]
    env, key = os.environ | {"VLLM_API_KEY": "k"}, {"Authorization": "Bearer k"}
    with serving.process("atom_jax.entrypoints.api_server", *flags, env=env) as server:
        assert server.call("/generate", SHORT)[0] == 401
        reply = server.call("/tokenize", {"messages": user("go")}, key)[1]
        assert reply["tokens"] == [tiny.ID["▁go"]]
        stream = server.send(TEXT, LONG | {"stream": True, "n": 12}, key).getresponse()
        stream.readline()
        server.process.send_signal(signal.SIGTERM)
        rest = stream.read()
        assert rest.count(b'"finish_reason":"length"') == 12
        assert rest.endswith(b"[DONE]\n\n")
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "other"], "Name one model"),
        (["--tool-call-parser", "xml"], "hermes, llama3_json, mistral"),
        (["--chat-template", "missing.jinja"], "could not be read"),
        (["--chat-template", "{% for m in messages %}"], "not Jinja at line 1"),
        (["--api-key", ""], "API key is empty"),
        (["--max-n", "0"], "at least 1"),
        ([], "Change --host or --port"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", "no-such-model", "--server-port", port, *flags]) == 1
    assert message in capsys.readouterr().err


async def _crowd(server, count, seed, expected):
    """256 streams at a time. A third are dropped, and an eighth are bad."""
    import aiohttp

    rng, room, whole = random.Random(seed), asyncio.Semaphore(256), []

    async def one(session, body, answer, drop_after):
        async with session.post(server.url + TEXT, json=body | {"stream": True}) as response:
            assert response.status == (400 if answer is None else 200)
            pieces = []
            async for line in response.content:
                if len(pieces) == drop_after:
                    return response.close()
                if line.startswith(b"data: {"):
                    pieces += json.loads(line[6:])["choices"]
            if answer is not None:
                assert "".join(piece["text"] for piece in pieces) == answer["text"]
                assert pieces[-1]["finish_reason"] == answer["finish_reason"]
                whole.append(body)

    async def in_turn(request, patience):
        async with room:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request, patience)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        tasks, staying = [], 0
        for _ in range(count):
            (body, answer), fate, patience = rng.choice(expected), rng.random(), None
            if fate < 1 / 8:
                bad = rng.choice([{"top_p": 9}, {"guided_regex": "("}, {"prompt": [5] * 600}])
                request = one(session, body | bad, None, None)
            elif fate < 1 / 8 + 1 / 9:
                request, patience = one(session, body, answer, 0), rng.random()  # while queued
            elif fate < 1 / 8 + 1 / 3:
                request = one(session, body, answer, rng.randrange(8))
            else:
                request = one(session, body | {"user": "stays"}, answer, None)
                staying += 1
            tasks.append(in_turn(request, patience))
        await asyncio.gather(*tasks)
    assert sum("user" in body for body in whole) == staying


@pytest.mark.slow
def test_a_crowd_of_streams(folder):
    sizes = ["--max-num-seqs=32", "--max-num-batched-tokens=64", "--num-gpu-blocks-override=80"]
    env = os.environ | {"JAX_LOG_COMPILES": "1"}
    with serving.process("atom_jax", "serve", folder, *sizes, env=env) as server:
        at_start = server.log.read_text().count("Compiling ")
        extras = [{}, {"logprobs": 2}, {"presence_penalty": 1}, {"guided_regex": "[a-f]{30}"}]
        bodies = [
            {"prompt": prompt, "seed": seed, "max_tokens": 40, **extras[seed % 4]}
            for seed, prompt in enumerate(tiny.random_prompts(*range(1, 60, 4), shared=20))
        ]
        expected = [(body, server.call(TEXT, body)[1]["choices"][0]) for body in bodies]

        def memory_after(count, seed):
            asyncio.run(_crowd(server, count, seed, expected))
            tiny.wait_until(server.is_idle)
            return server.metrics()["process_resident_memory_bytes"]

        first, later = memory_after(500, 0), memory_after(2000, 1)
        print(f"{first / 1e6:.1f} MB, then {later / 1e6:.1f} MB")
        assert later - first < 10e6
        assert server.metrics()["abort"] > 400
        assert server.metrics()["num_preemptions_total"] > 0
        assert server.log.read_text().count("Compiling ") == at_start > 0
