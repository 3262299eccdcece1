"""What these cost: probes, a weight update, adapters, and the sampler's gap to `score`.

python -m benchmarks.workbench --model benchmarks/configs/llama-3.1-8b --load-format dummy
"""

import argparse
import datetime
import functools
import json
import statistics
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import atom_jax
from atom_jax.research.throughput import seconds_of, time_workload
from atom_jax.research.workloads import make_workload
from benchmarks.streaming import Offline

Result = dict[str, Any]


def add(x: jax.Array, token: Any, vector: jax.Array) -> jax.Array:
    return x + vector


def time_probes(params: atom_jax.Params, scale: float, options: dict[str, Any]) -> Result:
    """`offline`, plain and with each probe at the middle layer, on one engine."""
    config, results = params.config, {}
    layer, plain = len(config.layers) // 2, make_workload("offline", config.vocab_size, scale)
    vector = np.random.default_rng(0).standard_normal(config.hidden_size, np.float32)
    steering = atom_jax.Intervention("residual", layer, add, vector.astype(params.dtype))
    probes = {
        "plain": {},
        "steered": {"interventions": [steering]},
        "captured": {"capture": {"residual": layer}},
    }
    offline = Offline(params, options)
    with offline.llm:
        for name, fields in probes.items():
            workload = plain._replace(sampling=plain.sampling | fields)
            # These compile at first use, and a short run meets only some of their programs.
            first = {}
            if fields or options.get("enforce_eager"):
                first["first_run_s"] = round(seconds_of(offline, workload), 1)
            results[name] = time_workload(offline, workload, 1) | first
            share = results[name]["tokens_per_s"] / results["plain"]["tokens_per_s"]
            results[name]["share_of_plain"] = round(share, 4)
    return results


def time_update(params: atom_jax.Params, scale: float, options: dict[str, Any]) -> Result:
    """From calling `update_params` to the first token after the `latency` workload's prompt."""
    other = jax.block_until_ready(jax.tree.map(lambda weight: jnp.roll(weight, 1, 0), params))
    prompts = make_workload("latency", params.config.vocab_size, scale).prompts
    greedy = atom_jax.SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    milliseconds, tokens = [], []
    with atom_jax.LLM(params, **options) as llm:
        for weights in [other, params] * 5:
            started = time.perf_counter()
            llm.update_params(weights)
            (output,) = llm.generate(prompts, greedy, use_tqdm=False)
            milliseconds.append(round(1e3 * (time.perf_counter() - started), 2))
            tokens += output["token_ids"]
    if tokens[0] == tokens[1] or tokens != tokens[:2] * 5:
        raise RuntimeError(f"The first tokens do not follow the two sets of weights: {tokens}")
    return {"ms": milliseconds, "median_ms": statistics.median(milliseconds)}


def time_adapters(params: atom_jax.Params, scale: float, options: dict[str, Any]) -> Result:
    """`offline` on the base model, and then with 8 adapters of rank 16 taken in turn."""
    workload, results = make_workload("offline", params.config.vocab_size, scale), {}
    fresh = (atom_jax.init_lora(params, 16, seed=seed) for seed in range(8))
    adapters = [jax.tree.map(lambda factor: factor + 1e-3, adapter) for adapter in fresh]
    in_turn = [adapters[index % 8] for index in range(len(workload.prompts))]
    for name, lora in ("base", {}), ("adapters", {"enable_lora": True, "max_loras": 8}):
        offline = Offline(params, options | lora)
        with offline.llm as llm:
            llm.generate = functools.partial(llm.generate, lora_request=in_turn if lora else None)
            results[name] = time_workload(offline, workload, 1)
    share = results["adapters"]["tokens_per_s"] / results["base"]["tokens_per_s"]
    return results | {"share_of_base": round(share, 4)}


def measure_gap(params: atom_jax.Params, scale: float, options: dict[str, Any]) -> Result:
    """Between the logprobs of sampled tokens and those that `score` gives them."""
    prompts, lengths, *_ = make_workload("rollouts", params.config.vocab_size, scale)
    fields = {"max_tokens": 2 * lengths[0], "n": 8, "ignore_eos": True, "detokenize": False}
    with atom_jax.LLM(params, **options) as llm:
        outputs = llm.generate(prompts, atom_jax.SamplingParams(logprobs=0, **fields), False)
    # One shape for all the groups, so that scoring compiles once.
    width = fields["max_tokens"]
    shape = {"length": max(map(len, prompts)) + width, "width": width}
    groups = [atom_jax.pack_rollouts(params, [output], **shape) for output in outputs]
    score = functools.partial(atom_jax.score_packed, batch_invariant=options.get("batch_invariant"))
    score = jax.jit(score, compiler_options=atom_jax.COMPILER_OPTIONS)
    sampled = np.stack([group.logprobs for group in groups])
    gap = np.abs(np.stack([score(params, group.packed).logprobs for group in groups]) - sampled)
    gap = np.float64(gap)
    figures = {"mean": gap.mean(), "p99": np.percentile(gap, 99), "largest": gap.max()}
    return {"tokens": gap.size, "mean_logprob": float(sampled.mean())} | figures


PARTS = {
    "probes": time_probes,
    "update": time_update,
    "adapters": time_adapters,
    "gap": measure_gap,
}


def measure(
    params: atom_jax.Params, parts: Collection[str], scale: float, **options: Any
) -> Iterator[Result]:
    """The report so far, after each part."""
    options = {"max_model_len": min(4096, params.config.context_length)} | options
    report = {
        "date": str(datetime.date.today()),
        "device": jax.devices()[0].device_kind,
        "versions": {package.__name__: package.__version__ for package in (atom_jax, jax)},
        "dtype": str(params.dtype),
        "scale": scale,
    }
    for part in parts:
        report[part] = PARTS[part](params, scale, options)
        print(part, json.dumps(report[part]), flush=True)
        yield report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    parser.add_argument("--load-format", default="auto", help="dummy for random weights")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1.0, help="shrink counts and lengths")
    parser.add_argument("--enforce-eager", action="store_true", help="compile only what is used")
    parser.add_argument("--batch-invariant", action="store_true", help="for the engine and score")
    parser.add_argument("--out", type=Path, help="write the JSON here")
    given = parser.parse_args()
    loading = {"load_format": given.load_format, "dtype": given.dtype}
    loaded = atom_jax.load(given.model, skip_tokenizer_init=True, use_tqdm=False, **loading)
    engine = {"enforce_eager": given.enforce_eager, "batch_invariant": given.batch_invariant}
    for report in measure(loaded, given.parts, given.scale, **engine):
        if given.out:
            given.out.write_text(json.dumps({"model": given.model} | report, indent=2) + "\n")
