"""Timing one engine. It runs as a process of its own, so that each engine has the whole device."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from atom_jax.entrypoints.bench.engines import CONTENDERS, Contender
from atom_jax.entrypoints.bench.workloads import Workload, make_workload


def _seconds(engine: Contender, workload: Workload) -> float:
    engine.empty_cache()
    started = time.perf_counter()
    produced = engine.run(workload)
    seconds = time.perf_counter() - started
    if produced != [n for n in workload.output_lens for _ in range(workload.sampling.get("n", 1))]:
        raise RuntimeError("The engine did not return the number of tokens asked for.")
    return seconds


def measure(name: str, task: dict[str, Any]) -> dict[str, Any]:
    contender, packages = CONTENDERS[name]
    versions = {package: importlib.import_module(package).__version__ for package in packages}
    started = time.perf_counter()
    engine = contender(task["model"], task["options"])
    startup = round(time.perf_counter() - started, 1)
    results = {}
    for title in task["workloads"]:
        workload = make_workload(title, task["vocab_size"], task["scale"])
        _seconds(engine, workload.for_warm_up())
        seconds = [_seconds(engine, workload) for _ in range(task["repeats"])]
        rate = workload.tokens[workload.counts] / statistics.median(seconds)
        print(f"{name} {title}: {rate:,.1f} {workload.counts} tokens/s", file=sys.stderr)
        results[title] = {
            "tokens": workload.tokens,
            "counts": workload.counts,
            "seconds": [round(value, 4) for value in seconds],
            "tokens_per_s": round(rate, 2),
        }
    return {"versions": versions, **engine.facts, "startup_s": startup, "workloads": results}


if __name__ == "__main__":
    engine_name, task_json, report_path = sys.argv[1:]
    Path(report_path).write_text(json.dumps(measure(engine_name, json.loads(task_json))))
