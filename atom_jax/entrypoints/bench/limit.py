"""The throughput that a card's memory bandwidth and matmul rate allow a workload."""

from typing import NamedTuple

from atom_jax.entrypoints.bench.workloads import Workload
from atom_jax.models import ModelConfig

_VALUE_BYTES = 2  # of a 16-bit weight, key or value


class Ceilings(NamedTuple):
    """What a card was measured to reach, which is less than its data sheet says."""

    bytes_per_s: float
    flops_per_s: float  # in 16 bits


CEILINGS = {"NVIDIA H100 80GB HBM3": Ceilings(2.96e12, 790e12)}  # by JAX's name for the device


def limit_tokens_per_s(config: ModelConfig, workload: Workload, card: Ceilings) -> float:
    """The limit for a dense 16-bit model, on requests that run together and share no prefix.

    Prefill costs its arithmetic. Each output token costs reading its context's keys and values,
    and each decode step reading the weights once.
    """
    seconds = _prefill_flops(config, workload) / card.flops_per_s
    if workload.counts == "output":
        seconds += _decode_bytes(config, workload) / card.bytes_per_s
    return workload.tokens[workload.counts] / seconds


def _prefill_flops(config: ModelConfig, workload: Workload) -> int:
    weights = _layer_weights(config)
    if "prompt_logprobs" in workload.sampling:
        weights += _head_weights(config)
    pairs = sum(_keys_read(config, range(len(prompt))) for prompt in workload.prompts)
    # A query meets a key in two matmuls: for the scores, and for the values.
    multiplications_a_pair = 2 * config.num_heads * config.head_dim
    return 2 * (weights * workload.tokens["prompt"] + multiplications_a_pair * pairs)


def _decode_bytes(config: ModelConfig, workload: Workload) -> int:
    weights = max(workload.output_lens) * (_layer_weights(config) + _head_weights(config))
    keys = sum(
        _keys_read(config, range(len(prompt), len(prompt) + output_len))
        for prompt, output_len in zip(workload.prompts, workload.output_lens, strict=True)
    )
    return _VALUE_BYTES * (weights + keys * 2 * config.num_kv_heads * config.head_dim)


def _keys_read(config: ModelConfig, positions: range) -> int:
    """How many keys the tokens at these positions attend to, summed over the layers."""
    windows = [layer.window or positions.stop for layer in config.layers]
    return sum(
        windows.count(window) * sum(min(position + 1, window) for position in positions)
        for window in set(windows)
    )


def _layer_weights(config: ModelConfig) -> int:
    """The size of all layers' matrices."""
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    mlp = (3 if config.gated_mlp else 2) * config.intermediate_size
    return len(config.layers) * config.hidden_size * (attention + mlp)


def _head_weights(config: ModelConfig) -> int:
    return config.vocab_size * (config.embedding_size or config.hidden_size)
