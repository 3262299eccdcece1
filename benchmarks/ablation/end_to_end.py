"""Whole workloads, with one thing switched off or changed at a time."""

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from atom_jax.entrypoints.bench.engines import AtomJax
from atom_jax.entrypoints.bench.measure import time_workload
from atom_jax.entrypoints.bench.workloads import make_workload
from benchmarks.ablation.timing import on_gpu

WORKLOADS = ("offline", "latency", "few-shot")
DEFAULT_MODEL = Path(__file__).parents[1] / "configs" / "qwen3-0.6b"


class Switch(NamedTuple):
    options: Mapping[str, Any]
    workloads: tuple[str, ...] = WORKLOADS  # those that it bears on


def _xla(op: str) -> dict[str, Any]:
    return {"kernel_backends": {op: "xla"}}


_STEPS, _SHARING = ("offline", "latency"), ("few-shot",)
PORTABLE = {
    "no running ahead": Switch({"async_scheduling": False}, _STEPS),
    "no prefix caching": Switch({"enable_prefix_caching": False}, _SHARING),
    "no chunking": Switch({"enable_chunked_prefill": False}, ("offline",)),
    "first-come order": Switch({"reorder_offline": False}, ("offline",)),
    "pages of 64": Switch({"block_size": 64}, ("offline", "few-shot")),
}
GPU_ONLY = {
    "pages of 8": Switch({"block_size": 8}, ("offline",)),
    "attention in Triton": Switch({"attention_backend": "triton"}),
    "attention in XLA": Switch(_xla("attention"), ("latency",)),  # the others would take minutes
    "linear in XLA": Switch(_xla("linear"), _STEPS),
    "rope_cache in XLA": Switch(_xla("rope_cache"), _STEPS),
    "draw in XLA": Switch(_xla("draw"), ("latency", "few-shot")),
    "no shared-prefix attention": Switch({"disable_cascade_attn": True}, _SHARING),
    "no command buffers": Switch({"enable_command_buffers": False}, _STEPS),
    "no bursts": Switch({"num_scheduler_steps": 1}, ("latency",)),
}


def engine_options(switch: Switch) -> dict[str, Any]:
    """The pool is the same for all, and large enough for `offline`."""
    pages = (300_000 if on_gpu() else 1024) // switch.options.get("block_size", 16)
    common = {"load_format": "dummy", "max_model_len": 4096, "num_gpu_blocks_override": pages}
    if not on_gpu():
        common |= {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64, "level": 0}
    return {**common, **switch.options}


def _measure(model: str, name: str, switch: Switch, scale: float) -> list[dict[str, Any]]:
    print(f"end to end: {name}", file=sys.stderr)
    try:
        engine = AtomJax(model, engine_options(switch))
    except ValueError as refusal:  # such as a backend that this card cannot run
        return [{"switch": name, "failure": str(refusal)}]
    with engine.llm:
        vocab_size, rows = engine.llm.params.config.vocab_size, []
        for title in switch.workloads:
            result = time_workload(engine, make_workload(title, vocab_size, scale), repeats=1)
            rows.append({"switch": name, "workload": title, "tokens_per_s": result["tokens_per_s"]})
    return rows


def run_end_to_end(
    model: str | None = None, switches: Mapping[str, Switch] | None = None
) -> dict[str, Any]:
    """`model` is a Hub id or a folder, of which only the config is read. A CPU runs it small."""
    if switches is None:
        switches = PORTABLE | GPU_ONLY if on_gpu() else PORTABLE
    scale, rows = 1.0 if on_gpu() else 0.02, []
    with tempfile.TemporaryDirectory() as tiny:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        config = {"model_type": "llama", "vocab_size": 256, "num_hidden_layers": 1, **sizes}
        (Path(tiny) / "config.json").write_text(json.dumps(config))
        source = model or (str(DEFAULT_MODEL) if on_gpu() else tiny)
        for name, switch in {"defaults": Switch({}), **switches}.items():
            rows += _measure(source, name, switch, scale)
    title = model or (DEFAULT_MODEL.name if on_gpu() else "one small layer")
    return {"model": title, "scale": scale, "end_to_end": rows}
