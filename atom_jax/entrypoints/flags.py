"""Engine options and sampling fields as flags, each with dashes or underscores."""

import argparse
import json
from pathlib import Path
from typing import Any

# Name: how to parse its value, its help, and any other spellings.
Table = dict[str, tuple[Any, ...]]


def name_or_json(text: str) -> Any:
    return json.loads(text) if text.lstrip().startswith("{") else text


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


PARALLEL: Table = {
    "tensor_parallel_size": (int, "devices that share each layer (1)", "-tp"),
    "pipeline_parallel_size": (int, "stages, each with a range of the layers (1)", "-pp"),
    "data_parallel_size": (int, "replicas of the model (1)", "-dp"),
    "enable_expert_parallel": (bool, "give each tensor-parallel device whole experts"),
    "pipeline_layers": (integers, "each stage's layers, such as 15,13 (even)"),
    "mesh": (json.loads, "JSON object of mesh axes and their sizes, in place of the three sizes"),
    "rules": (name_or_json, "megatron, sequence-parallel, weight-gathered, all-to-all, or JSON"),
}

ENGINE: Table = {
    "dtype": (str, "auto, bfloat16, float16 or float32"),
    "load_format": (str, "auto, safetensors, pt, or dummy for random weights"),
    "quantization": (str, "fp8, int8, int4, nf4, fp4 or bitsandbytes (as the checkpoint)", "-q"),
    "revision": (str, "branch, tag or commit on the Hub"),
    "tokenizer": (str, "Hub id or folder of another tokenizer"),
    "skip_tokenizer_init": (bool, "work on token ids only"),
    "hf_overrides": (json.loads, "JSON object of config.json fields to replace"),
    "trust_remote_code": (bool, "let the config and tokenizer run the model's own code"),
    "gpu_memory_utilization": (float, "share of the card to use (0.9)"),
    "max_model_len": (int, "longest prompt plus output"),
    "max_num_seqs": (int, "sequences in a step"),
    "max_num_batched_tokens": (int, "tokens in a step"),
    "max_logprobs": (int, "most alternatives that a request may ask for (20)"),
    "block_size": (int, "tokens in a page (16)", "kv_cache_block_size"),
    "kv_cache_dtype": (str, "auto for the model's, or fp8"),
    "num_gpu_blocks_override": (int, "pages in the pool"),
    "enable_prefix_caching": (bool, "share the pages of equal prefixes (on)"),
    "enable_chunked_prefill": (bool, "split prompts over steps (on)"),
    "async_scheduling": (bool, "run the host one step ahead (on)"),
    "attention_backend": (str, "auto, mosaic, triton or xla"),
    "kernel_backends": (json.loads, "JSON object from op, such as linear, to backend"),
    "disable_cascade_attn": (bool, "read shared pages once for each sequence, not for the group"),
    "enable_command_buffers": (bool, "launch the forward pass as a CUDA graph (on)"),
    "prefetch_weights": (bool, "in small steps, start each matmul's reads early (large models)"),
    "num_scheduler_steps": (int, "decode steps in one launch, when no prompt waits"),
    "speculative_config": (json.loads, "JSON object of the method, model and number of drafts"),
    "method": (str, "of speculative decoding: ngram, draft_model, eagle3, dflash or mtp"),
    "draft_model": (str, "the drafter's Hub id or folder"),
    "num_speculative_tokens": (int, "the most drafts in a step"),
    "enable_lora": (bool, "let requests name a LoRA adapter"),
    "max_loras": (int, "different adapters in a step (1)"),
    "max_lora_rank": (int, "highest rank of an adapter (16)"),
    "max_cpu_loras": (int, "adapters kept in the host's memory (32)"),
    "batch_invariant": (bool, "give a request the same bits in any batch (on a Hopper GPU)"),
    "runner": (str, "auto, generate or pooling, as in vLLM; it changes nothing here"),
    "logprobs_mode": (
        str,
        "raw_logprobs, or processed_logprobs for those that tokens are drawn by",
    ),
    "enable_sleep_mode": (bool, "no effect: any engine can sleep"),
    "reorder_offline": (bool, "start the longest requests first, and pace the others (on)"),
    "scheduling_policy": (str, "fcfs, priority or longest-cached-prefix (fcfs)"),
    "enforce_eager": (bool, "compile each bucket at first use instead of at start-up"),
    "level": (int, "0 is the same as --enforce-eager"),
    **PARALLEL,
    "nnodes": (int, "hosts that run this model together (1)"),
    "node_rank": (int, "this host's place among them; 0 takes the requests"),
    "coordinator_address": (str, "HOST:PORT of the host with rank 0"),
    "disable_custom_all_reduce": (bool, "no effect under XLA"),
    "compilation_config": (json.loads, "no effect under XLA"),
    "max_seq_len_to_capture": (int, "no effect under XLA"),
}

SAMPLING: Table = {
    "max_tokens": (int, "most tokens to generate"),
    "min_tokens": (int, "fewest tokens to generate"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "keep the likeliest tokens up to this probability"),
    "top_k": (int, "keep this many tokens"),
    "min_p": (float, "keep tokens at least this likely, relative to the best"),
    "seed": (int, "makes the draws repeatable"),
    "presence_penalty": (float, "from -2 to 2"),
    "frequency_penalty": (float, "from -2 to 2"),
    "repetition_penalty": (float, "1 is off"),
    "stop": (list, "end at this text; may be repeated"),
    "ignore_eos": (bool, "go on past the end-of-sequence token"),
}


def add_flags(parser: argparse.ArgumentParser, title: str, table: Table) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, text, *aliases) in table.items():
        how: dict[str, Any] = {"type": kind, "metavar": "JSON" if kind is json.loads else "X"}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif kind is list:
            how = {"action": "append", "metavar": "TEXT"}
        elif kind is tuple:
            how = {"nargs": "+", "metavar": "X"}
        shown, short = "--" + name.replace("_", "-"), [a for a in aliases if a.startswith("-")]
        group.add_argument(shown, *short, dest=name, help=text, **how)
        long = {name, *aliases}.difference(short)
        spellings = {f"--{n}" for other in long for n in (other, other.replace("_", "-"))}
        if others := sorted(spellings - {shown}):
            group.add_argument(*others, dest=name, help=argparse.SUPPRESS, **how)


def given(arguments: argparse.Namespace, table: Table) -> dict[str, Any]:
    """The flags that were passed."""
    return {name: value for name in table if (value := getattr(arguments, name)) is not None}


def check_out(path: Path | None) -> None:
    """Refuse an output path that cannot be written, before a long run loses its result to it."""
    if path and not path.parent.is_dir():
        raise ValueError(f"--out is in {path.parent}, which is not a folder. Create it.")
