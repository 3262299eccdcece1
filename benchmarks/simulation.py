"""`simulate` beside the times that `atom-jax bench` recorded on a card, and its own speed.

python -m benchmarks.simulation [--trace FILE] [--out FILE.json], from the root of the checkout.
It needs no GPU.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

import atom_jax
from atom_jax.research import CostModel, TraceRequest, read_trace
from atom_jax.research.workloads import make_workload

ROOT = Path(__file__).parent
MODELS = "llama-3.1-8b", "qwen3-0.6b", "qwen2-0.5b"


def compare(model: str, only: str | None = None) -> Iterator[tuple[str, float, float]]:
    """Each workload's predicted and measured seconds."""
    report = json.loads((ROOT / "results" / f"h100-{model}.json").read_text())
    measured, cost = report["engines"]["atom_jax"], CostModel(ROOT / "configs" / model, "h100")
    for name, result in measured["workloads"].items():
        if only in (None, name):
            work = make_workload(name, report["vocab_size"])
            pairs = zip(work.prompts, work.output_lens, strict=True)
            trace = [
                TraceRequest(0, *pair) for pair in pairs for _ in range(work.sampling.get("n", 1))
            ]
            pages = measured["kv_cache_tokens"] // 16
            run = atom_jax.simulate(
                trace, "fcfs", cost, reorder_offline=True, num_gpu_blocks_override=pages
            )
            yield name, run.seconds, result["seconds"][0]


def chat_trace(count: int) -> list[TraceRequest]:
    """About the rate and the mean lengths of Azure's conversation trace of 2023."""
    rng, now, trace = random.Random(0), 0.0, []
    for _ in range(count):
        now += rng.expovariate(5.5)
        lengths = (math.ceil(median * rng.lognormvariate(0, 0.7)) for median in (900, 165))
        trace.append(TraceRequest(now, *lengths))
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="time this file, not 20,000 random requests")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    models: dict[str, dict[str, dict[str, float]]] = {model: {} for model in MODELS}
    for model in MODELS:
        for name, predicted, real in compare(model):
            error = predicted / real - 1
            print(f"{model} | {name} | {predicted:.2f} s | {real:.2f} s | {error:+.1%}")
            models[model][name] = {
                "predicted_s": round(predicted, 4),
                "measured_s": real,
                "error": round(error, 4),
            }
    started = time.perf_counter()
    trace = read_trace(given.trace) if given.trace else chat_trace(20_000)
    print(atom_jax.simulate(trace, "fcfs", CostModel(ROOT / "configs" / MODELS[0])))
    seconds = round(time.perf_counter() - started, 1)
    print(f"Simulated in {seconds} s.")
    if given.out:
        report = {"models": models, "speed": {"requests": len(trace), "seconds": seconds}}
        given.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
