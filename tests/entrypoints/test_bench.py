"""What `atom-jax bench` asks of each engine, and what it makes of their answers."""

import json
import os
import sys
import types
from pathlib import Path

import pytest

from atom_jax.entrypoints.bench import command
from atom_jax.entrypoints.bench.engines import Vllm
from atom_jax.entrypoints.bench.summary import printed_table
from atom_jax.entrypoints.cli import main

CONFIGS = Path(__file__).parents[2] / "benchmarks/configs"
FORCED = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 3.0,
}


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command on an H100 that gives 1,000 tokens/s. Returns the JSON and the table."""

    def measure(name, task):
        workloads = {title: {"tokens_per_s": 1000.0} for title in task["workloads"]}
        return {"device": "NVIDIA H100 80GB HBM3", "dtype": "bfloat16", "workloads": workloads}

    def run(model, *flags):
        assert main(["bench", "--model", str(CONFIGS / model / "config.json"), *flags]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), err

    monkeypatch.setattr(command, "_measure", measure)
    return run


def limits(report):
    workloads = report["engines"]["atom_jax"]["workloads"]
    return {title: result.get("limit_tokens_per_s") for title, result in workloads.items()}


def test_the_limit_agrees_with_figures_that_were_worked_out_apart(bench):
    qwen = {"latency": 2390, "prefill": 708_000}
    qwen |= {"batch-4": 7800, "batch-24": 22_800, "batch-48": 28_200}
    report, table = bench("qwen3-0.6b", "--workload", *qwen)
    assert limits(report) == pytest.approx(qwen, rel=0.015)
    assert "42% of the limit" in table

    # Scoring adds the head: 2 x (6.98 + 0.525) billion weights, and 0.26 billion for attention.
    llama = {"latency": 197, "prefill": 54_500, "scoring": 790e12 / 15.27e9}
    report, _ = bench("llama-3.1-8b", "--workload", *llama)
    assert limits(report) == pytest.approx(llama, rel=0.005)


@pytest.mark.parametrize(
    ("model", "gigabytes"),
    [
        # The makers' counts of active weights, which leave out the table of embeddings.
        ("qwen3-30b-a3b", 2 * (3.35 - 0.31)),
        ("gpt-oss-20b", 2 * (0.64 + 0.58) + 4.5 / 8 * 19.12 * 4 / 32),
    ],
)
def test_the_limit_of_one_request_is_that_of_reading_its_experts(bench, model, gigabytes):
    report, _ = bench(model, "--workload", "latency")
    assert limits(report)["latency"] == pytest.approx(2960 / gigabytes, rel=0.03)


def test_no_limit_is_given_where_its_formula_does_not_hold(bench):
    report, _ = bench("qwen3-0.6b", "-q", "fp8", "--workload", "batch-2")
    assert limits(report) == {"batch-2": None}


def test_a_sweep_takes_any_batch_size(bench, capsys):
    report, _ = bench("qwen3-0.6b", "--workload", "sweep", "batch-300", "--scale", "0.1")
    assert {"batch-2", "batch-24", "batch-160", "batch-256", "batch-300"} < set(report["workloads"])
    assert report["options"]["max_num_seqs"] == 300
    assert main(["bench", "--model", "any", "--workload", "batch-0"]) == 1
    assert "no workload 'batch-0'" in capsys.readouterr().err


@pytest.mark.parametrize("load_format", ["dummy", "auto"])
def test_vllm_gets_the_task_and_only_random_weights_are_changed(load_format, monkeypatch):
    given, calls = {}, []

    def start(**options):
        given.update(options)
        cache = types.SimpleNamespace(num_gpu_blocks=1, block_size=1)
        engine = types.SimpleNamespace(vllm_config=types.SimpleNamespace(cache_config=cache))
        return types.SimpleNamespace(llm_engine=engine, collective_rpc=calls.append)

    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(LLM=start, SamplingParams=dict))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    options = {"speculative_config": FORCED, "load_format": load_format}
    own = {"moe_backend": "triton"}
    Vllm({"model": "any", "options": options, "vllm_options": own, "has_experts": True})
    assert given.items() >= (options | own).items()
    assert calls == ["spread_routing"] * (load_format == "dummy")


@pytest.mark.parametrize("forced", [True, False])
def test_each_printed_figure_says_if_acceptance_was_forced(forced):
    config = FORCED if forced else {"method": "ngram"}
    workloads = {"latency": {"tokens_per_s": 1.0}, "offline": {"tokens_per_s": 2.0}}
    engines = {"atom_jax": {"workloads": workloads}}
    table = printed_table({"options": {"speculative_config": config}, "engines": engines})
    assert ["acceptance forced" in line for line in table.splitlines()[1:]] == [forced] * 2
