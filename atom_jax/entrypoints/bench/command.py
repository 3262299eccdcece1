"""The `bench` command: checks the task, runs each engine, and reports."""

import argparse
import datetime
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from atom_jax.checkpoints.files import named_config
from atom_jax.checkpoints.model import StoredModel
from atom_jax.compiling import power_of_two
from atom_jax.config import parse_options
from atom_jax.entrypoints import flags
from atom_jax.entrypoints.bench.engines import CONTENDERS
from atom_jax.entrypoints.bench.limit import CEILINGS, has_limit, limit_tokens_per_s
from atom_jax.entrypoints.bench.summary import is_acceptance_forced, printed_table
from atom_jax.research.workloads import (
    NAMED,
    STANDARD,
    batch_size_of,
    expand_names,
    make_workload,
)

_PEERS = [name for name in CONTENDERS if name != "atom_jax"]
_FLAGS = {name: flag for name, flag in flags.ENGINE.items() if "tokenizer" not in name}
_LEAST_CONTEXT, _LEAST_NUM_SEQS = 4096, 256
_WITH_A_LIMIT = "latency", "prefill", "scoring"  # and the sweep
_CHANGE_THE_LIMIT = {"quantization", "kv_cache_dtype", "speculative_config", *flags.PARALLEL}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hub id, a folder, or a config.json for random weights")
    add("--workload", nargs="+", default=STANDARD, metavar="NAME",
        help=f"any of {', '.join(NAMED)}, sweep, batch-N; the first five by default")  # fmt: skip
    add("--peer", nargs="+", choices=_PEERS, default=[], help="engines to measure beside ours")
    add("--vllm-options", type=json.loads, default={}, metavar="JSON",
        help="more keywords for vLLM's LLM, such as its choice of kernels")  # fmt: skip
    add("--repeats", type=int, default=3, help="timed runs, of which the median counts (3)")
    add("--scale", type=float, default=1.0, help="shrink counts and lengths, for a quick look")
    add("--restart", action="store_true", help="start each engine again, to time a warm start-up")
    add("--out", type=Path, help="write the JSON here instead of to standard output")
    flags.add_flags(parser, "engine", _FLAGS)
    parser.set_defaults(run=_run)


def _task(arguments: argparse.Namespace) -> tuple[dict[str, Any], StoredModel]:
    """What every engine is asked to do, and the model. Whatever can be refused is refused here."""
    if arguments.repeats < 1 or not 0 < arguments.scale <= 1:
        raise ValueError("--repeats must be at least 1, and --scale above 0 and at most 1.")
    if not isinstance(arguments.vllm_options, dict):
        raise ValueError('--vllm-options takes a JSON object, such as {"moe_backend": "triton"}.')
    flags.check_out(arguments.out)
    names = expand_names(arguments.workload)
    for peer in arguments.peer:
        if missing := [p for p in CONTENDERS[peer][1] if importlib.util.find_spec(p) is None]:
            raise ValueError(f"--peer {peer} needs the package {missing[0]}. Install it.")
    model, options = arguments.model, flags.given(arguments, _FLAGS)
    if "transformers" in arguments.peer and {"quantization", "kv_cache_dtype"} & set(options):
        raise ValueError("transformers would run unquantised. Leave out that peer, or the option.")
    if "transformers" in arguments.peer and "speculative_config" in options:
        raise ValueError("transformers would not speculate. Leave out that peer, or the option.")
    if (named := named_config(model)) or Path(model).name == "config.json":
        model = str(named or Path(model).parent)
        options.setdefault("load_format", "dummy")
    stored = StoredModel.open(model, parse_options(options).loading)
    config = stored.config
    workloads = {name: make_workload(name, config.vocab_size, arguments.scale) for name in names}
    lengths = {name: workload.longest for name, workload in workloads.items()}
    context = max(power_of_two(max(lengths.values())), _LEAST_CONTEXT)
    limit = options.setdefault("max_model_len", min(config.context_length, context))
    largest_batch = max(batch_size_of(name) or 0 for name in names)
    options.setdefault("max_num_seqs", max(largest_batch, _LEAST_NUM_SEQS))
    for name, longest in lengths.items():
        if longest > limit:
            raise ValueError(
                f"The {name} workload reaches {longest} tokens, above max_model_len ({limit}). "
                "Choose others with --workload, or shrink it with --scale."
            )
    task = {
        "model": model,
        "options": options,
        "vllm_options": arguments.vllm_options,
        "has_experts": config.experts is not None,
        "acceptance_forced": is_acceptance_forced(options),
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "workloads": names,
        "repeats": arguments.repeats,
        "scale": arguments.scale,
    }
    return task, stored


def _measure(name: str, task: dict[str, Any]) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        module = "atom_jax.entrypoints.bench.measure"
        command = [sys.executable, "-m", module, name, json.dumps(task), str(report)]
        subprocess.run(command, stdout=2, check=False)  # standard output is for the JSON
        return json.loads(report.read_text()) if report.exists() else None


def _add_limits(ours: dict[str, Any], task: dict[str, Any], stored: StoredModel) -> None:
    """Put the GPU's limit beside each of our results for which it is known."""
    gpu = CEILINGS.get(ours["device"])
    is_changed = ours["dtype"] == "float32" or _CHANGE_THE_LIMIT & task["options"].keys()
    if gpu is None or is_changed or not has_limit(stored.config):
        return
    forms = stored.likely_forms(jnp.dtype(ours["dtype"]))
    if any(form.scaled_by_row for form in forms.values()):  # FP8 matmuls are twice as fast
        return
    for title, result in ours["workloads"].items():
        if title in _WITH_A_LIMIT or batch_size_of(title):
            workload = make_workload(title, task["vocab_size"], task["scale"])
            limit = limit_tokens_per_s(stored.config, forms, workload, gpu)
            result["limit_tokens_per_s"] = round(limit, 1)


def _run(arguments: argparse.Namespace) -> int:
    task, stored = _task(arguments)
    names = ["atom_jax", *dict.fromkeys(arguments.peer)]
    engines: dict[str, Any] = {}
    report = {
        "date": str(datetime.date.today()),
        "cpus": os.cpu_count(),
        **task,
        "engines": engines,
    }
    for name in names:
        if (result := _measure(name, task)) is None:
            print(f"atom-jax: {name} failed; its error is above.", file=sys.stderr)
            if not engines:
                return 1
            continue
        engines[name] = result
        if name == "atom_jax":
            _add_limits(result, task, stored)
        if arguments.restart and (again := _measure(name, task | {"workloads": []})):
            result["warm_startup_s"] = again["startup_s"]
        task["options"]["dtype"] = engines["atom_jax"]["dtype"]  # "auto" differs between engines
        if arguments.out:  # after each engine, so that a peer that hangs loses nothing
            arguments.out.write_text(json.dumps(report, indent=2) + "\n")
    print(printed_table(report), file=sys.stderr)
    if not arguments.out:
        print(json.dumps(report, indent=2))
    return int(len(engines) < len(names))
