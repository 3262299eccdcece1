"""`atom-jax bench serve`: streamed requests to any OpenAI endpoint, at a rate or a concurrency."""

import argparse
import asyncio
import dataclasses
import json
import math
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atom_jax.checks import import_extra
from atom_jax.entrypoints import flags

# Each is one token in most vocabularies, so that no tokenizer is needed.
_WORDS = """the of and to in is that for it as with was on be by at this have from or one had not
but what all were when we there can an your which their said if do will each about how up out them
then she many some so these would other into has more her two like him see time could no make than
first been its who now people my made over did down only way find use may water long little very"""
WORDS = _WORDS.split()
_PATHS = {"completions": "/completions", "chat": "/chat/completions"}
_BUSY_SHARE = 0.8  # of a core; a client that uses more may be what limits the rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Load:
    """The requests to send, and how. The command's flags have these names."""

    base_url: str
    model: str | None = None
    api_key: str | None = None
    endpoint: str = "completions"
    num_prompts: int = 100
    input_len: int = 256
    output_len: int = 128
    request_rate: float = math.inf
    max_concurrency: int | None = None
    ignore_eos: bool = False
    seed: int | None = None
    timeout: float = 600

    def prompts(self, rng: random.Random) -> list[str]:
        return [" ".join(rng.choices(WORDS, k=self.input_len)) for _ in range(self.num_prompts)]


class Timing(NamedTuple):
    first_token: float
    latency: float
    prompt_tokens: int
    output_tokens: int  # as the server counted them
    chunks: int


def configure_load(parser: argparse.ArgumentParser) -> None:
    def add(name: str, *aliases: str, **how: Any) -> None:
        spellings = dict.fromkeys([name, name.replace("-", "_"), *aliases])
        parser.add_argument(*(f"--{spelling}" for spelling in spellings), **how)

    add("base-url", default="http://127.0.0.1:8000", help="with or without /v1 (%(default)s)")
    add("model", help="the first that the server lists, by default")
    add("api-key", help="sent as a bearer token")
    add("endpoint", choices=_PATHS)
    add("num-prompts", type=int, help="requests in all (100)")
    add("input-len", "random-input-len", type=int, help="words in a prompt (256)")
    add("output-len", "random-output-len", type=int, help="max_tokens (128)")
    add("request-rate", type=float, help="Poisson arrivals a second (all at once)")
    add("max-concurrency", type=int, help="requests open at a time (no limit)")
    add("ignore-eos", action="store_true", help="ask for full lengths; OpenAI's own API refuses it")
    add("seed", type=int, help="repeats the prompts, which the server may then have cached")
    add("timeout", type=float, help="seconds of silence that fail a request (600)")
    add("out", type=Path, help="write the JSON here instead of to standard output")
    parser.set_defaults(run=_run)


async def _time_request(session: Any, url: str, body: dict[str, Any]) -> Timing:
    started, first, usage, ended = time.perf_counter(), None, None, False
    chunks = 0
    async with session.post(url, json=body, allow_redirects=False) as response:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {await response.text():.300}")
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise ValueError(f"{chunk['error']!s:.300}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                chunks += 1
                ended = ended or bool(choice.get("finish_reason"))
                # A chat may open with a chunk that has only the role, before any token.
                said = any(v for k, v in (choice.get("delta") or {}).items() if k != "role")
                if first is None and (said or "text" in choice or ended):
                    first = time.perf_counter() - started
    if first is None or not ended or not usage:
        raise ValueError("The stream ended without a finish_reason, or without usage.")
    latency = time.perf_counter() - started
    return Timing(first, latency, usage["prompt_tokens"], usage["completion_tokens"], chunks)


def _body(given: Load, model: str, text: str) -> dict[str, Any]:
    body = {"model": model, "max_tokens": given.output_len, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    body |= {"ignore_eos": True} if given.ignore_eos else {}
    chat = {"messages": [{"role": "user", "content": text}]}
    return body | (chat if given.endpoint == "chat" else {"prompt": text})


async def _first_model(session: Any, base: str) -> str:
    try:
        async with session.get(f"{base}/models", allow_redirects=False) as response:
            response.raise_for_status()
            return (await response.json())["data"][0]["id"]
    except Exception as error:  # whatever is there, it is no OpenAI endpoint that we may use
        raise ValueError(
            f"{base}/models lists no model ({error}). "
            "Check --base-url and --api-key, or pass --model."
        ) from None


async def send_load(given: Load) -> dict[str, Any]:
    """Send the requests, and return the command's JSON. Failures are reported on standard error."""
    import aiohttp

    base, rng = given.base_url.rstrip("/"), random.Random(given.seed)
    base += "" if base.endswith("/v1") else "/v1"
    room = asyncio.Semaphore(given.max_concurrency or given.num_prompts)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {given.api_key}"} if given.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=given.timeout, sock_read=given.timeout),
    ) as session:
        model = given.model or await _first_model(session, base)

        async def send(body: dict[str, Any], delay: float) -> Timing:
            await asyncio.sleep(delay)
            async with room:
                return await _time_request(session, base + _PATHS[given.endpoint], body)

        bodies = [_body(given, model, text) for text in given.prompts(rng)]
        delays = np.cumsum([0, *(rng.expovariate(given.request_rate) for _ in bodies[1:])])
        started, cpu_before = time.perf_counter(), time.thread_time()
        results = await asyncio.gather(*map(send, bodies, delays), return_exceptions=True)
        seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_before

    done = [result for result in results if isinstance(result, Timing)]
    errors = [f"{type(r).__name__}: {r}" for r in results if isinstance(r, BaseException)]
    if errors:
        print(f"atom-jax: {len(errors)} requests failed. The first: {errors[0]}", file=sys.stderr)
    shown = "endpoint", "input_len", "output_len", "max_concurrency", "ignore_eos"
    return {
        "model": model,
        **{name: getattr(given, name) for name in shown},
        "request_rate": given.request_rate if math.isfinite(given.request_rate) else None,
        "completed": len(done),
        "failed": len(errors),
        **_report(done, seconds),
        "client_cpu_share": round(cpu_seconds / seconds, 2),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    found = {"mean": np.mean(seconds)} | {f"p{p}": np.percentile(seconds, p) for p in (50, 90, 99)}
    return {name: round(float(value) * 1e3, 2) for name, value in found.items()}


def _report(done: list[Timing], seconds: float) -> dict[str, Any]:
    made = sum(timing.output_tokens for timing in done)
    gaps = [
        (t.latency - t.first_token) / (t.output_tokens - 1) for t in done if t.output_tokens > 1
    ]
    return {
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(timing.prompt_tokens for timing in done),
        "output_tokens": made,
        "chunks": sum(timing.chunks for timing in done),
        "requests_per_s": round(len(done) / seconds, 2),
        "output_tokens_per_s": round(made / seconds, 2),
        "time_to_first_token_ms": _percentiles([timing.first_token for timing in done]),
        "time_per_token_ms": _percentiles(gaps),
        "latency_ms": _percentiles([timing.latency for timing in done]),
    }


def _run(given: argparse.Namespace) -> int:
    import_extra("aiohttp", "serve")
    sizes = "num_prompts", "input_len", "output_len", "request_rate", "max_concurrency", "timeout"
    for name in sizes:
        if (value := getattr(given, name)) is not None and not value > 0:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0; got {value}")
    flags.check_out(given.out)
    fields = {field.name: getattr(given, field.name) for field in dataclasses.fields(Load)}
    load = Load(**{name: value for name, value in fields.items() if value is not None})
    report = asyncio.run(send_load(load))
    if (share := report["client_cpu_share"]) > _BUSY_SHARE:
        print(
            f"atom-jax: this client was busy {share:.0%} of the time, so the server may be faster "
            "than it measured. Divide the load among several clients.",
            file=sys.stderr,
        )
    text = json.dumps(report, indent=2) + "\n"
    (given.out.write_text if given.out else sys.stdout.write)(text)
    return int(bool(report["failed"]))
