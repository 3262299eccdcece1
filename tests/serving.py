"""Servers on loopback: real processes, and ones on a thread whose model says what a test needs."""

import contextlib
import copy
import dataclasses
import functools
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import openai
import tiny
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from atom_jax.engine.async_llm import start_thread
from atom_jax.entrypoints.server.app import make_app
from atom_jax.entrypoints.server.settings import Settings

TINY_FLAGS = [f"--{name}={value}" for name, value in tiny.SIZES.items() if name != "enforce_eager"]
LONG = {"prompt": "go", "max_tokens": 500, "ignore_eos": True}


def user(content):
    return [{"role": "user", "content": content}]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON.")


class Server:
    def __init__(self, port, process=None, thread=None):
        self.port, self.process, self.thread = port, process, thread
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        import anthropic  # it takes a second, and few tests need it

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.getheader("content-type") == "application/json":
            return response.status, json.loads(text, parse_constant=_refuse)
        return response.status, text

    def events(self, path, body):
        """The objects of a stream whose events are named by their types."""
        status, text = self.call(path, body | {"stream": True})
        assert status == 200, text
        found = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
        events = [json.loads(data, parse_constant=_refuse) for _, data in found]
        assert [name for name, _ in found] == [event["type"] for event in events]
        assert text.count("\n") == 3 * len(events)
        return events

    def metrics(self):
        found = {}
        for family in text_string_to_metric_families(self.call("/metrics")[1]):
            for sample in family.samples:
                name = sample.labels.get("finished_reason") or sample.name.removeprefix("vllm:")
                if not sample.name.endswith("_created"):
                    found[name] = sample.value
        return found

    def is_idle(self):
        now = self.metrics()
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return not any(now[name] for name in gauges)


@contextlib.contextmanager
def process(module, *flags, env=None, may_fail=False):
    command = [sys.executable, "-m", module, *map(str, flags), "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        log, child = Path(file.name), subprocess.Popen(command, stdout=file, stderr=file, env=env)

        def address():
            assert child.poll() is None, log.read_text()
            return re.search(r"Serving on http://127\.0\.0\.1:(\d+)", log.read_text())

        try:
            tiny.wait_until(address, seconds=400)
            server = Server(int(address()[1]), process=child)
            server.log = log
            yield server
            assert may_fail or "Traceback" not in log.read_text(), log.read_text()[-4000:]
        finally:
            child.kill()
            child.wait()


@contextlib.contextmanager
def on_a_thread(params, engine=None, **settings):
    thread = start_thread(params, tiny.SIZES | (engine or {}))
    app = make_app(thread, Settings(served_model_name=["m"], **settings))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)  # so that readers can lag
        port = listener.getsockname()[1]
        runner = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        runner.start()
        try:
            yield Server(port, thread=thread)
        finally:
            server.should_exit = True
            thread.stop()
            runner.join()


def saying(params, pieces, special=()):
    """A model that answers a prompt ending in a colon with these pieces, a token each."""
    tokenizer = copy.deepcopy(params.tokenizer)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens([piece for piece in pieces if piece not in special])
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), tiny.VOCAB)])
    chain = [*tiny.byte_ids(":"), *tokenizer.convert_tokens_to_ids(pieces), "</s>"]
    return dataclasses.replace(tiny.scripted(params, chain), tokenizer=tokenizer)
