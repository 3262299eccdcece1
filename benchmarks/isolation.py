"""What one hostile request costs the others, on a real `atom-jax serve` on loopback.

One ordinary stream runs throughout. Each case reports how much that stream's longest wait for a
chunk grew over a quiet spell's, and how much the memory of the server and its children grew.
A request with many rows lengthens every step, so it is run beside a control with no hostile part.
It needs Linux, for /proc.

python -m benchmarks.isolation --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import contextlib
import datetime
import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROUTE = "/v1/completions"
GO = {"prompt": "Rivers flow", "max_tokens": 8, "seed": 0}
CLIENT_TIMEOUT = 4  # seconds; the server's default would only make the benchmark longer
QUIET_SECONDS = 5


def resident_bytes(pid: int) -> int:
    """Of a process and its children."""
    pages = 0
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has just ended
            fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
            parent, resident = int(fields[1]), int(fields[21])
            pages += resident if pid in (int(process), parent) else 0
    return pages * os.sysconf("SC_PAGE_SIZE")


class Server:
    """A server process, which is killed if it passes a cap on time or memory."""

    def __init__(self, model: str, flags: list[str], seconds: float, max_bytes: int) -> None:
        self.peak_bytes = 0
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with the server)
        command = [sys.executable, "-m", "atom_jax", "serve", model, "--host=127.0.0.1", "--port=0"]
        command += [f"--client-timeout={CLIENT_TIMEOUT}", *flags]
        env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)
        threading.Thread(target=self._guard, args=(seconds, max_bytes), daemon=True).start()
        while not (found := re.search(r"Serving on http://127\.0\.0\.1:(\d+)", self._read_log())):
            self.check_alive()
            time.sleep(0.2)
        self.port = int(found[1])

    def _read_log(self) -> str:
        return Path(self._log.name).read_text()

    def _guard(self, seconds: float, max_bytes: int) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            self.peak_bytes = max(self.peak_bytes, resident_bytes(self.process.pid))
            if self.peak_bytes > max_bytes or time.monotonic() > deadline:
                self.process.kill()
            time.sleep(0.1)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"The server ended, or passed a cap:\n{self._read_log()[-2000:]}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    def send(self, body: Json | bytes, route: str = ROUTE) -> http.client.HTTPConnection:
        """Returns the connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
        return connection

    def outcome(self, body: Json | bytes, route: str = ROUTE) -> str:
        """The status, and the start of any error."""
        with contextlib.closing(self.send(body, route)) as connection:
            response = connection.getresponse()
            reply = response.read()
        if response.status == 200:
            return "200"
        return f"{response.status}: {json.loads(reply)['error']['message']:.110}"


class OrdinaryStream:
    """Notes when each chunk arrives. When a request ends, the next starts."""

    def __init__(self, server: Server) -> None:
        self.arrivals = [time.monotonic()]
        threading.Thread(target=self._read, args=[server], daemon=True).start()

    def _read(self, server: Server) -> None:
        body = GO | {"max_tokens": 1000, "ignore_eos": True, "stream": True}
        with contextlib.suppress(OSError, http.client.HTTPException):  # until the server ends
            while True:
                with contextlib.closing(server.send(body)) as connection:
                    for line in connection.getresponse():
                        if line.startswith(b'data: {"id"'):
                            self.arrivals.append(time.monotonic())


def chain_of_references(length: int) -> Json:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}


def chain_of_rules(length: int) -> str:
    links = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length))
    return f'start: r0\n{links}r{length}: "b"'


def wide_schemas_from_clients_that_leave(server: Server) -> str:
    for number in range(6):
        fields = {f"field_{number}_{i}": {"type": "string"} for i in range(3000)}
        with contextlib.closing(server.send(GO | {"guided_json": {"properties": fields}})):
            time.sleep(0.2)
    began = time.monotonic()
    outcome = server.outcome(GO | {"guided_choice": ["north", "south"], "max_tokens": 1})
    return f"the next grammar: {outcome} in {time.monotonic() - began:.1f} s"


def unfinished_uploads(server: Server) -> str:
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: 32000000\r\n\r\n".encode()
    data = head + b" " * 31_000_000
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(30):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(data)
            clients.append(client)
        statuses = [client.recv(12)[-3:].decode() for client in clients]
    return ", ".join(f"{statuses.count(one)} of {one}" for one in sorted(set(statuses)))


def reader_that_stops(server: Server, body: Json) -> str:
    """The reply is larger than the sockets' buffers."""
    with contextlib.closing(server.send(body | {"stream": True})) as connection:
        response = connection.getresponse()
        response.readline()
        time.sleep(2 * CLIENT_TIMEOUT)
        try:
            response.read()
        except (OSError, http.client.IncompleteRead):
            return "dropped"
    return "kept"


def cases() -> dict[str, Callable[[Server], str]]:
    def asking(body: Json | bytes, route: str = ROUTE) -> Callable[[Server], str]:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()  # not while timed
        return lambda server: server.outcome(data, route)

    def prompt_of(item: str, count: int) -> bytes:
        return b'{"prompt": [' + f"{item},".encode() * count + b"1]}"

    long_prompts = [list(range(100 + i, 600 + i)) for i in range(8)]
    scored = {"prompt": long_prompts, "n": 128, "prompt_logprobs": 20, "max_tokens": 1}
    # Each prompt ends one token into a page, which is all that its later samples compute.
    largest = {"prompt": list(range(1000, 1289)), "n": 128, "max_tokens": 1}
    unread = {"prompt": list(range(2000, 2065)), "n": 128, "max_tokens": 1}
    ambiguous = "start: s\ns: s s | s s s | W\nW: /[a-z ]/"
    many = GO | {"n": 60, "ignore_eos": True}
    stops = [f"{index:03}" + "e" * 509 for index in range(64)]
    return {
        "A chain of 1,000 `$ref`s": asking(GO | {"guided_json": chain_of_references(1000)}),
        "A chain of 20,000 `$ref`s": asking(GO | {"guided_json": chain_of_references(20_000)}),
        "A chain of 5,000 Lark rules": asking(GO | {"guided_grammar": chain_of_rules(5000)}),
        "A very ambiguous grammar": asking(
            GO | {"guided_grammar": ambiguous, "max_tokens": 40, "ignore_eos": True}
        ),
        "Six schemas of 3,000 fields, clients gone": wide_schemas_from_clients_that_leave,
        "8 prompts, `n=128`, `prompt_logprobs=20`": asking(scored),
        "A 21 MB prompt": asking(GO | {"prompt": "go " * 7_000_000}),
        "A 31 MB body of `[]`": asking(prompt_of("[]", 10_300_000)),
        "A body of 2 million token ids": asking(prompt_of("12345", 2_000_000)),
        "A chat of 100,000 messages": asking(
            {"messages": [{"role": "user", "content": "a"}] * 100_000}, "/v1/chat/completions"
        ),
        "30 unfinished uploads of 31 MB": unfinished_uploads,
        "Control: `n=60`": asking(many),
        "64 stops of 512 characters, `n=60`": asking(many | {"stop": stops}),
        "Control: `n=128`, 65 tokens of prompt": asking(unread),
        "A reader that stops, with the same": lambda server: reader_that_stops(
            server, unread | {"prompt_logprobs": 20}
        ),
        "Control: `n=128`, 289 tokens of prompt": asking(largest),
        "The largest reply allowed, with the same": asking(largest | {"prompt_logprobs": 20}),
    }


def observe(server: Server, stream: OrdinaryStream, case: Callable[[Server], str]) -> Json:
    first, before = len(stream.arrivals) - 1, resident_bytes(server.process.pid)
    server.peak_bytes, began = before, time.monotonic()
    outcome = case(server)
    seconds, seen = time.monotonic() - began, len(stream.arrivals)
    while len(stream.arrivals) < seen + 5:  # so that a wait under way is counted whole
        server.check_alive()
        time.sleep(0.05)
    longest = max(b - a for a, b in itertools.pairwise(stream.arrivals[first:]))
    return {
        "outcome": outcome,
        "load_average": round(os.getloadavg()[0], 1),
        "seconds": round(seconds, 2),
        "longest_wait_s": round(longest, 3),
        "memory_growth_mb": round((server.peak_bytes - before) / 1e6),
    }


def warm_up(server: Server) -> None:
    """Meet every shape of step, so that no case waits for a compilation."""
    shapes: list[tuple[Json, int]] = [({"guided_regex": "[a-z ]+"}, n) for n in (2, 6, 12, 24)]
    shapes += [({"prompt_logprobs": 20}, length) for length in (65, 289)]
    for number, (fields, length) in enumerate(shapes):
        prompt = list(range(3000 + number, 3000 + number + length))
        server.outcome(GO | fields | {"prompt": prompt, "max_tokens": 2})
    for n in (60, 128):
        server.outcome(GO | {"n": n, "max_tokens": 2})


def measure(server: Server, only: str) -> Iterator[tuple[str, Json]]:
    chosen = {name: case for name, case in cases().items() if re.search(only, name)}
    stream = OrdinaryStream(server)
    warm_up(server)
    quiet = observe(server, stream, lambda _: time.sleep(QUIET_SECONDS) or "")
    yield "Quiet", quiet
    for name, case in chosen.items():
        result = observe(server, stream, case)
        growth = round(result["longest_wait_s"] - quiet["longest_wait_s"], 3)
        yield name, result | {"wait_growth_s": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--only", default="", help="run the cases whose names match this regex")
    parser.add_argument("--max-seconds", type=float, default=900, help="of the server's life")
    parser.add_argument("--max-gb", type=float, default=8, help="of the server's memory")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given, flags = parser.parse_known_args()
    report: Json = {"date": str(datetime.date.today()), "cpus": os.cpu_count()}
    report |= {"model": given.model, "flags": flags, "cases": {}}
    server = Server(given.model, flags, given.max_seconds, int(given.max_gb * 1e9))
    with contextlib.closing(server):
        for name, result in measure(server, given.only):
            print(f"{name}: {result}", flush=True)
            report["cases"][name] = result
            if given.out:
                given.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
