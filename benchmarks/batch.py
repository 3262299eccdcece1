"""What a batch job costs: its time beside one `LLM.generate` call, and its memory as a file grows.

python -m benchmarks.batch speed --model benchmarks/configs/llama-3.1-8b
python -m benchmarks.batch growth --model benchmarks/configs/one-layer
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import transformers

import atom_jax
from benchmarks.streaming import write_tokenizer

_WORDS = "the of and to in is that for it as with was on be by at this from or not value file name"
# A process's peak starts at its parent's, so a small one must launch the job.
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def output_and_peak(command: Sequence[str | Path]) -> tuple[list[str], int]:
    """The lines that a command prints, and its peak memory in bytes."""
    printed = subprocess.check_output([sys.executable, "-c", _PEAK_OF, *command], text=True)
    *lines, peak_kib = printed.splitlines()
    return lines, int(peak_kib) * 1024


def _texts(count: int, words: tuple[int, int]) -> Iterator[str]:
    rng, choices = random.Random(0), _WORDS.split()
    return (" ".join(rng.choices(choices, k=rng.randint(*words))) for _ in range(count))


def _write(path: Path, texts: Iterator[str]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text")])
        csv.writer(file).writerows(enumerate(texts))


def speed(model: str, rows: int, folder: Path, **options: Any) -> dict[str, Any]:
    """Prompts of 50 to 500 words, and 128 tokens each. The job's time includes its files."""
    texts, source = list(_texts(rows, (50, 500))), folder / "in.csv"
    _write(source, iter(texts))
    sampling = atom_jax.SamplingParams(temperature=0.6, max_tokens=128, ignore_eos=True)
    seconds = {}
    with atom_jax.LLM(model, load_format="dummy", tokenizer=folder, **options) as llm:
        llm.generate(texts[:300], sampling, use_tqdm=False)

        def whole() -> int:
            return sum(len(out["token_ids"]) for out in llm.generate(texts, sampling))

        def job() -> int:
            fields = {"column": "text", "sampling_params": sampling, "output": folder / "out.csv"}
            return atom_jax.run_batch(source, llm, **fields).completion_tokens

        for name, work in (("generate", whole), ("run_batch", job)):
            llm.reset_prefix_cache()
            started = time.perf_counter()
            if work() != 128 * rows:
                raise RuntimeError("Some answers were cut short. Use a model of a longer context.")
            seconds[name] = round(time.perf_counter() - started, 2)
    share = round(seconds["generate"] / seconds["run_batch"], 3)
    return {"device": jax.devices()[0].device_kind, "seconds": seconds, "share_of_generate": share}


def growth(model: str, counts: Sequence[int], folder: Path) -> dict[str, Any]:
    """The whole command, on prompts of 3 to 8 words with 2 tokens each, after a run to compile."""
    runs = {}
    for count in (min(counts[0], 2000), *counts):
        _write(source := folder / "in.csv", _texts(count, (3, 8)))
        files = source, "--column=text", f"--output={folder / 'out.csv'}", "--overwrite"
        engine = f"--model={model}", "--load-format=dummy", f"--tokenizer={folder}"
        sizes = "--max-tokens=2", "--ignore-eos", "--num-gpu-blocks-override=1024"
        job = sys.executable, "-m", "atom_jax", "batch", *files, *engine, *sizes
        started = time.perf_counter()
        _, peak = output_and_peak(job)
        seconds = round(time.perf_counter() - started, 1)
        runs[count] = {"seconds": seconds, "peak_mb": round(peak / 1e6)}
    return {str(count): runs[count] for count in counts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "growth"])
    parser.add_argument("--model", required=True, help="a folder with a config.json")
    parser.add_argument("--rows", type=int, nargs="+", help="5000; or 100000 1000000")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(scratch, transformers.AutoConfig.from_pretrained(given.model).vocab_size)
        if given.part == "speed":
            report = {n: speed(given.model, n, Path(scratch)) for n in given.rows or [5000]}
        else:
            report = growth(given.model, given.rows or [100_000, 1_000_000], Path(scratch))
    print(json.dumps(report, indent=2))
