"""Calibrate the planner on some shapes, and test it on another. docs/planner.md has the method.

python -m benchmarks.planner --out FILE.json, from the root of the checkout.
"""

import argparse
import datetime
import gc
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import atom_jax
from atom_jax.config import EngineOptions, LoadOptions, ParallelOptions
from atom_jax.research import CARDS, planner, timing
from atom_jax.research.plans import Job

CONFIGS = Path(__file__).parent / "configs"
HELD_OUT = "llama-3.1-8b"


def _llama(hidden: int, inner: int, layers: int) -> tuple[str, dict[str, int]]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return HELD_OUT, sizes | {"num_attention_heads": hidden // 128}


# A config, and what to change in it.
SHAPES = {
    "qwen3-0.6b": ("qwen3-0.6b", {}),
    "3,072 wide": _llama(3072, 8192, 20),
    "5,120 wide": _llama(5120, 17408, 12),
    HELD_OUT: (HELD_OUT, {}),
}
BATCHES, CONTEXT, PROMPT, LAUNCHES = (1, 64, 256), 1024, 2048, 32


def _prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(count).integers(0, 10_000, (count, length)).tolist()


def _decode(llm: atom_jax.LLM, batch: int) -> dict[str, float]:
    """The median time between a sequence's tokens, once all of them are decoding."""
    engine, sampling = llm._engine, atom_jax.SamplingParams(max_tokens=999, ignore_eos=True)
    for index, prompt in enumerate(_prompts(batch, CONTEXT)):
        llm.add_request(str(index), prompt, sampling)

    def lengths() -> Any:
        found = engine.scheduler.replicas[0].state.lengths
        return found.generated[found.ticket > 0]

    while len(lengths()) < batch or lengths().min() < 12:
        engine.step()
    marks = []
    for _ in range(LAUNCHES):
        engine.step()
        marks.append((time.perf_counter(), lengths().mean()))
    llm.abort_request(map(str, range(batch)))
    times, generated = np.array(marks).T
    seconds, context = np.median(np.diff(times) / np.diff(generated)), CONTEXT + generated.mean()
    return {"batch": batch, "context": round(context), "prompt_tokens": 0, "ms": seconds * 1e3}


def _prefill(llm: atom_jax.LLM) -> dict[str, float]:
    """Likewise, with one whole prompt in each step."""
    for index, prompt in enumerate(_prompts(LAUNCHES // 2, PROMPT)):
        llm.add_request(str(index), prompt, atom_jax.SamplingParams(max_tokens=1))
    times = []
    while llm.has_unfinished_requests():
        llm.step()
        times.append(time.perf_counter())
    return {
        "batch": 0,
        "context": 0,
        "prompt_tokens": PROMPT,
        "ms": np.median(np.diff(times)) * 1e3,
    }


def measure() -> Iterator[dict[str, Any]]:
    options = {"load_format": "dummy", "max_model_len": 4096}
    options |= {"max_num_batched_tokens": PROMPT, "num_gpu_blocks_override": 20_000}
    for name, (config, changes) in SHAPES.items():
        with atom_jax.LLM(CONFIGS / config, hf_overrides=changes, **options) as llm:
            gc.freeze()  # a collection would take as long as many steps
            for row in (*(_decode(llm, batch) for batch in BATCHES), _prefill(llm)):
                yield {"shape": name, **row}


def predictor(rows: list[dict[str, Any]]) -> Any:
    """From a calibration to each row's predicted milliseconds."""
    card, cases = CARDS["h100"], []
    for row in rows:
        config, changes = SHAPES[row["shape"]]
        model = planner.read(CONFIGS / config, LoadOptions(hf_overrides=changes))
        job = Job("", "", card, None, row["batch"], row["context"], row["prompt_tokens"])
        cases.append(planner.candidate(model, ParallelOptions(), EngineOptions(), job))
    return lambda fit: np.array(
        [timing.compute_seconds(case.spec, 0, case.batch, card, fit) * 1e3 for case in cases]
    )


def calibrate(rows: list[dict[str, Any]]) -> timing.Calibration:
    """The least squares of the relative errors, without the held-out shape."""
    from scipy.optimize import least_squares

    rows = [row for row in rows if row["shape"] != HELD_OUT]
    predict, measured = predictor(rows), np.array([row["ms"] for row in rows])
    start = np.array([0.9, 0.7, 3, 30e-6, 30e-6])
    best = least_squares(
        lambda x: predict(timing.Calibration(*x * start)) / measured - 1, np.ones(len(start))
    )
    return timing.Calibration(*(float(f"{value:.3g}") for value in best.x * start))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reuse", action="store_true", help="fit to the measurements in --out")
    given = parser.parse_args()
    if given.reuse:
        report = json.loads(given.out.read_text())
    else:
        report = {"date": str(datetime.date.today()), "card": jax.devices()[0].device_kind}
        report |= {"jax": jax.__version__, "steps": []}
        for row in measure():
            report["steps"].append(row | {"ms": round(row["ms"], 3)})
            given.out.write_text(json.dumps(report, indent=1) + "\n")
    fit = calibrate(rows := report["steps"])
    for row, predicted in zip(rows, predictor(rows)(fit), strict=True):
        row["predicted_ms"] = round(predicted, 3)
        print(*row.values(), f"{predicted / row['ms'] - 1:+.1%}", sep=" | ")
    print(fit)
    given.out.write_text(json.dumps(report | {"calibration": fit._asdict()}, indent=1) + "\n")


if __name__ == "__main__":
    main()
