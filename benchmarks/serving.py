"""Whether the server keeps up with the engine: the same requests by `LLM.generate` and over HTTP.

python -m benchmarks.serving --model benchmarks/configs/qwen3-0.6b

Both sides take text and give text, with default settings. `generate` gets the requests in batches
of as many as there are streams. Over HTTP, a client in another process keeps that many open.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import datetime
import io
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import jax
import tokenizers
import transformers

import atom_jax
from atom_jax.engine.async_llm import start_thread
from atom_jax.engine.background import EngineThread
from atom_jax.entrypoints.bench.load import WORDS, Load, send_load
from atom_jax.entrypoints.server import running
from atom_jax.entrypoints.server.settings import Settings

Result = dict[str, Any]

_SPACE = "Ġ"  # in byte-level BPE's alphabet
_LONGEST_WORD = 10
_ANY_BYTE_SHARE = 0.02  # of the made-up tokens; half of them then end inside a character
_WARM_UP_TOKENS = 16


def write_tokenizer(folder: str, vocab_size: int) -> None:
    """A byte-level BPE whose every id but the last is text. Each of the load's words is a token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {symbol: index for index, symbol in enumerate(alphabet)}
    merges, stems = [], [_SPACE]

    def extend(stem: str, symbol: str) -> None:
        if stem + symbol not in vocab and len(vocab) < vocab_size - 1:
            vocab[stem + symbol] = len(vocab)
            merges.append((stem, symbol))
            if symbol in ascii_lowercase and len(stem) < _LONGEST_WORD:
                stems.append(stem + symbol)

    for word in WORDS:
        for length, letter in enumerate(word):
            extend(_SPACE + word[:length], letter)
    rng = random.Random(0)
    while len(vocab) < vocab_size - 1:
        symbols = alphabet if rng.random() < _ANY_BYTE_SHARE else ascii_lowercase
        extend(rng.choice(stems), rng.choice(symbols))

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    wrapped.save_pretrained(folder)


def load_model(model: str, tokenizer: str | None) -> atom_jax.Params:
    """Random weights, with that tokenizer or a made-up one."""
    with tempfile.TemporaryDirectory() as folder:
        if tokenizer is None:
            write_tokenizer(folder, transformers.AutoConfig.from_pretrained(model).vocab_size)
        return atom_jax.load(
            model, load_format="dummy", tokenizer=tokenizer or folder, use_tqdm=False
        )


def _shortened(load: Load) -> Load:
    """One batch of short answers, to warm up with."""
    output_len = min(load.output_len, _WARM_UP_TOKENS)
    return dataclasses.replace(load, num_prompts=load.max_concurrency, output_len=output_len)


def time_generate(llm: atom_jax.LLM, load: Load) -> Result:
    prompts, streams = load.prompts(random.Random(load.seed)), load.max_concurrency
    sampling = atom_jax.SamplingParams(max_tokens=load.output_len, ignore_eos=True)
    llm.reset_prefix_cache()
    outputs, started = [], time.perf_counter()
    for first in range(0, len(prompts), streams):
        outputs += llm.generate(prompts[first : first + streams], sampling, use_tqdm=False)
    seconds = time.perf_counter() - started
    output_tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
    return {
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(len(output.prompt_token_ids) for output in outputs),
        "output_tokens": output_tokens,
        "output_tokens_per_s": round(output_tokens / seconds, 2),
    }


def _send(load: Load) -> Result:
    return asyncio.run(send_load(load))


def time_http(thread: EngineThread, client: Executor, load: Load) -> Result:
    thread.call(thread.engine.reset_prefix_cache).result()
    return client.submit(_send, load).result()


@contextlib.contextmanager
def serving(thread: EngineThread) -> Iterator[str]:
    """Serve an engine on loopback, as `atom-jax serve` does. Gives the address."""
    with contextlib.redirect_stdout(io.StringIO()):  # where the line for each request is logged
        server = running.make_server(thread, Settings(served_model_name=["model"]))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(server.config.backlog)
        loop = threading.Thread(target=running.run, args=(server, listener), name="event-loop")
        loop.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.stop()
            loop.join()


def _median(results: list[Result], load: Load) -> Result:
    for result in results:
        if result["output_tokens"] != load.num_prompts * load.output_len:
            raise RuntimeError(f"Not every request got its {load.output_len} tokens: {result}")
    return sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


def compare(
    params: atom_jax.Params, client: Executor, loads: Sequence[Load], repeats: int, **options: Any
) -> dict[int, Result]:
    """Both sides' results, by the number of streams."""
    runs: dict[int, Result] = {}
    with atom_jax.LLM(params, **options) as llm:
        for load in loads:
            time_generate(llm, _shortened(load))
            results = [time_generate(llm, load) for _ in range(repeats)]
            runs[load.max_concurrency] = {"generate": _median(results, load)}
    thread = start_thread(params, options)
    with serving(thread) as address:
        for load in (dataclasses.replace(each, base_url=address) for each in loads):
            time_http(thread, client, _shortened(load))
            run = runs[load.max_concurrency]
            run["http"] = _median([time_http(thread, client, load) for _ in range(repeats)], load)
            if run["http"]["prompt_tokens"] != run["generate"]["prompt_tokens"]:
                raise RuntimeError(f"The two sides did not get the same prompts: {run}")
            offline, http = (run[side]["output_tokens_per_s"] for side in ("generate", "http"))
            print(
                f"{load.max_concurrency} streams: generate {offline:,.0f} tokens/s, "
                f"HTTP {http:,.0f} ({http / offline:.0%})",
                file=sys.stderr,
            )
    return runs


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder with a config.json")
    add("--tokenizer", help="a folder or a Hub id; by default one is made up")
    add("--streams", type=int, nargs="+", default=[32, 256])
    add("--rounds", type=int, default=3, help="requests for each stream (3)")
    add("--input-len", type=int, default=128)
    add("--output-len", type=int, default=256)
    add("--repeats", type=int, default=1, help="the median counts")
    add("--options", type=json.loads, default={}, help="JSON object of engine options")
    add("--out", type=Path, help="write the JSON here instead of to standard output")
    given = parser.parse_args(arguments)
    common = {"input_len": given.input_len, "output_len": given.output_len, "ignore_eos": True}
    loads = [
        Load(base_url="", num_prompts=count * given.rounds, max_concurrency=count, seed=0, **common)
        for count in given.streams
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        client.submit(os.getpid)  # it starts while the model loads
        params = load_model(given.model, given.tokenizer)
        options = {"max_model_len": min(4096, params.config.context_length)} | given.options
        runs = compare(params, client, loads, given.repeats, **options)
    report = {
        "date": str(datetime.date.today()),
        "device": jax.devices()[0].device_kind,
        "cpus": os.cpu_count(),
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "model": given.model,
        "options": options,
        "tokenizer_words": params.tokenizer.vocab_size,
        "repeats": given.repeats,
        "runs": runs,
    }
    (given.out.write_text if given.out else sys.stdout.write)(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
