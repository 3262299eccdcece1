"""Timing one engine. It runs as a process of its own, so that each engine has the whole device."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from atom_jax.entrypoints.bench.engines import CONTENDERS
from atom_jax.entrypoints.bench.summary import describe_speculation
from atom_jax.research.throughput import time_workload
from atom_jax.research.workloads import make_workload


def _import(packages: tuple[str, ...], model_type: str) -> dict[str, str]:
    """Set off the imports that the packages put off, which are no part of a start-up."""
    modules = [importlib.import_module(package) for package in packages]
    getattr(modules[0], "LLM", None)
    importlib.import_module("transformers").AutoConfig.for_model(model_type)
    return {module.__name__: module.__version__ for module in modules}


def measure(name: str, task: dict[str, Any]) -> dict[str, Any]:
    (contender, packages), began = CONTENDERS[name], time.perf_counter()
    versions = _import(packages, task["model_type"])
    imported = time.perf_counter()
    engine = contender(task)
    seconds = {"late_imports_s": imported - began, "startup_s": time.perf_counter() - imported}
    speculation = describe_speculation(task["options"])
    label = f"{name} ({speculation})" if speculation else name
    results = {}
    for title in task["workloads"]:
        workload = make_workload(title, task["vocab_size"], task["scale"])
        results[title] = time_workload(engine, workload, task["repeats"])
        rate = results[title]["tokens_per_s"]
        print(f"{label} {title}: {rate:,.1f} {workload.counts} tokens/s", file=sys.stderr)
    rounded = {key: round(value, 1) for key, value in seconds.items()}
    return {"versions": versions, **engine.facts, **rounded, "workloads": results}


if __name__ == "__main__":
    engine_name, task_json, report_path = sys.argv[1:]
    Path(report_path).write_text(json.dumps(measure(engine_name, json.loads(task_json))))
