"""Time steps on a GPU, or set the planner's predictions beside the times that were stored.

python -m benchmarks.planner measure --out benchmarks/results/h100-planner-NAME.json
python -m benchmarks.planner predict --out benchmarks/results/cpu-planner.json

Run them from the root of the checkout. The second needs no GPU. docs/planner.md has the method.
"""

import argparse
import datetime
import functools
import json
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import atom_jax
from benchmarks.planner_cases import CASES, CONFIGS, SHAPES, Bench, Row

RESULTS = Path(__file__).parent / "results"
# benchmarks/calibration.py fits to these shapes' steps in these files.
FITTED = {
    "h100-planner.json": ("llama-3072", "llama-5120"),
    "h100-planner-small.json": ("qwen2-0.5b", "qwen3-0.6b"),
}
_MODELS = "smollm2-135m", "qwen2-0.5b", "llama-3.2-1b", "qwen3-0.6b"
_CASES = [name for name in CASES if name != "lora-gradient"]

_bench = functools.cache(Bench)


def _compile(*setup: Any) -> dict[str, str]:
    _bench(*setup)
    return {"card": jax.devices()[0].device_kind, "jax": jax.__version__}


def _measure(case: str, *setup: Any) -> Row:
    return _bench(*setup).measure(case)


def measure(given: argparse.Namespace) -> None:
    """Each model compiles in a process of its own, since lowering holds the interpreter's lock.

    Then each in turn has the GPU, and ends to free its pool.
    """
    report: dict[str, Any] = {"date": str(datetime.date.today()), "steps": []}
    gpu, started = threading.Lock(), time.perf_counter()

    def run(shape: str) -> None:
        setup = shape, tuple(given.cases), given.scale
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            facts = process.submit(_compile, *setup).result()
            print(f"{time.perf_counter() - started:.0f} s: {shape} is compiled", flush=True)
            with gpu:
                report.update(facts)
                for case in given.cases:
                    row = {"shape": shape} | process.submit(_measure, case, *setup).result()
                    report["steps"].append(row | {"ms": round(float(row["ms"]), 3)})
                    given.out.write_text(json.dumps(report, indent=1) + "\n")
                    print(
                        f"{time.perf_counter() - started:.0f} s: {report['steps'][-1]}", flush=True
                    )
                process.shutdown()

    with ThreadPoolExecutor(len(given.models)) as threads:
        list(threads.map(run, given.models))


def predicted(row: Row) -> dict[str, float]:
    """What `plan` says of a measured step on an H100. A gradient was timed without an update."""
    config, changes = SHAPES[row["shape"]]
    options = {name: row[name] for name in ("batch", "context", "prompt_tokens")}
    if row.get("sampling"):
        options["sampling_params"] = atom_jax.SamplingParams(**row["sampling"])
    if "training" in row:
        options |= row["training"] | {"optimizer": "sgd"}
    plan = atom_jax.plan(CONFIGS / config, hf_overrides=changes, **options)
    memory = {"predicted_bytes": sum(plan.memory)} if "training" in row else {}
    return {"predicted_ms": round(plan.step_seconds * 1e3, 3)} | memory


def predict(given: argparse.Namespace) -> None:
    steps = []
    for file in given.files or sorted(RESULTS.glob("h100-planner*.json")):
        for row in json.loads(file.read_text())["steps"]:
            fitted = row["shape"] in FITTED.get(file.name, ())
            steps.append(step := {"file": file.name, "fitted": fitted} | row | predicted(row))
            print(*step.values(), f"{step['predicted_ms'] / step['ms'] - 1:+.1%}", sep=" | ")
    if given.out:
        given.out.write_text(json.dumps({"steps": steps}, indent=1) + "\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("measure", help="time steps, and write each when it is done")
    timing.add_argument("--out", type=Path, required=True)
    timing.add_argument("--models", nargs="+", choices=SHAPES, default=_MODELS)
    timing.add_argument("--cases", nargs="+", choices=CASES, default=_CASES)
    timing.add_argument("--scale", type=float, default=1.0, help="shrink batches and lengths")
    timing.set_defaults(run=measure)
    checking = commands.add_parser("predict", help="predict the steps that were measured")
    checking.add_argument("files", nargs="*", type=Path, help="by default, all among the results")
    checking.add_argument("--out", type=Path)
    checking.set_defaults(run=predict)
    given = parser.parse_args(arguments)
    given.run(given)


if __name__ == "__main__":
    main()
