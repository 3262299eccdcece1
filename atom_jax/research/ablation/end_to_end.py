"""Whole workloads, with one thing switched off or changed at a time."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from atom_jax.checkpoints import load
from atom_jax.config import LoadOptions
from atom_jax.engine import LLM
from atom_jax.models import Params
from atom_jax.requests import SamplingParams
from atom_jax.research.ablation.timing import on_gpu, summary
from atom_jax.research.throughput import OfflineLLM, time_workload
from atom_jax.research.workloads import make_workload

WORKLOADS = ("offline", "latency", "few-shot")
_LOADING: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}


class Switch(NamedTuple):
    """Engine options to time beside the defaults, such as `Switch({"block_size": 32})`."""

    options: Mapping[str, Any]
    workloads: tuple[str, ...] = WORKLOADS  # those that it bears on


def _xla(op: str) -> dict[str, Any]:
    return {"kernel_backends": {op: "xla"}}


_STEPS, _SHARING, _FEW = ("offline", "latency"), ("few-shot",), ("batch-4", "batch-24")
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
_ALWAYS = _NGRAM | {"enable_adaptive_verification": False}
PORTABLE = {
    "no running ahead": Switch({"async_scheduling": False}, _STEPS),
    "no prefix caching": Switch({"enable_prefix_caching": False}, _SHARING),
    "no shared-prefix attention": Switch({"disable_cascade_attn": True}, _SHARING),
    "no chunking": Switch({"enable_chunked_prefill": False}, ("offline",)),
    "first-come order": Switch({"reorder_offline": False}, ("offline",)),
    "pages of 64": Switch({"block_size": 64}, ("offline", "few-shot")),
}
GPU_ONLY = {
    "pages of 8": Switch({"block_size": 8}, ("offline",)),
    "attention in Mosaic": Switch({"attention_backend": "mosaic"}, ("offline",)),
    "attention in Triton": Switch({"attention_backend": "triton"}),
    "attention in XLA": Switch(_xla("attention"), ("latency",)),  # the others would take minutes
    "linear in XLA": Switch(_xla("linear"), _STEPS),
    "rope_cache in XLA": Switch(_xla("rope_cache"), _STEPS),
    "draw in XLA": Switch(_xla("draw"), ("latency", "few-shot")),
    "no command buffers": Switch({"enable_command_buffers": False}, _STEPS),
    "one step a launch": Switch({"num_scheduler_steps": 1}, ("latency", "batch-24")),
    "linear in Triton and cuBLAS": Switch({"kernel_backends": {"linear": "triton"}}, _FEW),
    "RoPE apart from attention": Switch({"kernel_backends": {"rope_cache": "triton"}}, _FEW),
    "prefetching": Switch({"prefetch_weights": True}, _FEW),
    "no prefetching": Switch({"prefetch_weights": False}, _FEW),
    "n-gram drafts": Switch({"speculative_config": _NGRAM}, ("latency", "batch-24")),
    "n-gram drafts at every step": Switch({"speculative_config": _ALWAYS}, ("latency", "batch-24")),
    "a mesh of one": Switch({"rules": "megatron"}),
}


def engine_options(switch: Switch) -> dict[str, Any]:
    """A switch's options for `LLM`. Every engine's pool holds as many tokens as `offline` needs."""
    pages = (300_000 if on_gpu() else 1024) // switch.options.get("block_size", 16)
    common = {"max_model_len": 4096, "num_gpu_blocks_override": pages}
    if not on_gpu():
        common |= {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64, "level": 0}
    return {**common, **switch.options}


def _engine(model: str, params: Params, switch: Switch) -> OfflineLLM:
    """A switch's engine. It runs on `params`, unless the switch changes how weights are loaded."""
    options = engine_options(switch)
    if switch.options.keys() & {field.name for field in dataclasses.fields(LoadOptions)}:
        return OfflineLLM(LLM(model, **_LOADING | options), SamplingParams)
    return OfflineLLM(LLM(params, **options), SamplingParams)


def scale() -> float:
    return 1.0 if on_gpu() else 0.02


def default_model() -> str:
    return "qwen3-0.6b" if on_gpu() else "one-layer"


def run_end_to_end(
    model: str, switches: Mapping[str, Switch] | None, repeats: int
) -> Iterator[dict[str, Any]]:
    """A row after each reading, which replaces any earlier one of its switch and workload.

    The engines take turns, so that a machine's drift falls on all alike.
    """
    if switches is None:
        switches = PORTABLE | GPU_ONLY if on_gpu() else PORTABLE
    # A process's later engines can be slower than its first, whatever their options.
    named = (title for switch in switches.values() for title in switch.workloads)
    defaults = Switch({}, tuple(dict.fromkeys(named)) or WORKLOADS)
    switches = {"defaults": defaults, **switches, "defaults again": defaults}
    params, engines = load(model, use_tqdm=False, **_LOADING), dict[str, OfflineLLM]()
    rates = collections.defaultdict[tuple[str, str], list[float]](list)

    with contextlib.ExitStack() as at_the_end:
        for turn, (name, switch) in itertools.product(range(repeats), switches.items()):
            if turn == 0:
                try:
                    engines[name] = _engine(model, params, switch)
                    at_the_end.enter_context(engines[name].llm)
                except ValueError as refusal:  # such as a backend that this GPU cannot run
                    yield {"switch": name, "failure": str(refusal)}
            if engine := engines.get(name):
                for title in switch.workloads:
                    workload = make_workload(title, params.config.vocab_size, scale())
                    rates[name, title].append(time_workload(engine, workload, 1)["tokens_per_s"])
                    yield {"switch": name, "workload": title} | summary(
                        "tokens_per_s", rates[name, title]
                    )
                engine.llm.sleep()  # the next engine needs the pool's memory
