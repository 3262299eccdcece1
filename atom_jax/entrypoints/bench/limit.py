"""The throughput that a GPU's memory bandwidth and matmul rate allow a workload."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from atom_jax.cache import Paged, PagedLatent, RecurrentState
from atom_jax.models import ModelConfig, paths
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.models.paths import Forms
from atom_jax.research.workloads import Workload
from atom_jax.sharding import Split

_DTYPE = jnp.dtype("bfloat16")  # of plain weights, keys and values


class Ceilings(NamedTuple):
    """What a GPU was measured to reach, which is less than its data sheet says."""

    bytes_per_s: float
    flops_per_s: float  # in 16 bits


CEILINGS = {"NVIDIA H100 80GB HBM3": Ceilings(2.96e12, 790e12)}  # by JAX's name for the device


class _Matrices(NamedTuple):
    """The size of some of a model's matrices."""

    numbers: int
    bytes: int


def has_limit(config: ModelConfig) -> bool:
    """Whether the formula holds. It knows nothing of layers with several caches, as Qwen4's."""
    return all(len(layer.cache_parts) == 1 for layer in graph_of(config).layers)


def limit_tokens_per_s(
    config: ModelConfig, forms: Forms, workload: Workload, gpu: Ceilings
) -> float:
    """The limit for requests that run together and share no prefix.

    Prefill costs its arithmetic. Each output token costs reading its context's keys and values, and
    reading its recurrent states. Each decode step reads the weights once, and of the
    experts those that an even choice would reach.
    """
    seconds = _prefill_flops(config, forms, workload) / gpu.flops_per_s
    if workload.counts == "output":
        moved = _weight_bytes(config, forms, workload) + _cache_bytes(graph_of(config), workload)
        seconds += moved / gpu.bytes_per_s
    return workload.tokens[workload.counts] / seconds


def _prefill_flops(config: ModelConfig, forms: Forms, workload: Workload) -> float:
    dense, experts = (_layer_matrices(config, forms, routed) for routed in (False, True))
    weights = dense.numbers + _share_of_experts(config, tokens=1) * experts.numbers
    if "prompt_logprobs" in workload.sampling:
        weights += _head_weights(config)
    multiplications = weights * workload.tokens["prompt"]
    for pages, layers in _attended(graph_of(config)).items():
        pairs = sum(_keys_read(pages, range(len(prompt))) for prompt in workload.prompts)
        # A prompt's latents are cheaper to expand into heads than to attend to as they are.
        head_dim = config.head_dim if isinstance(pages, PagedLatent) else pages.head_dim
        # A query meets a key in two matmuls: for the scores, and for the values.
        multiplications += layers * pairs * 2 * config.num_heads * head_dim
    return 2 * multiplications


def _weight_bytes(config: ModelConfig, forms: Forms, workload: Workload) -> float:
    dense, experts = (_layer_matrices(config, forms, routed) for routed in (False, True))
    total = 0.0
    for step in range(max(workload.output_lens)):
        rows = sum(length > step for length in workload.output_lens)
        total += dense.bytes + _share_of_experts(config, rows) * experts.bytes
        total += _DTYPE.itemsize * _head_weights(config)
    return total


def _cache_bytes(graph: ModelGraph, workload: Workload) -> int:
    states = (part for part in graph.cache_parts if isinstance(part, RecurrentState))
    total = sum(state.bytes_a_sequence(0) for state in states) * workload.tokens["output"]
    for pages, layers in _attended(graph).items():
        keys = sum(
            _keys_read(pages, range(len(prompt), len(prompt) + output_len))
            for prompt, output_len in zip(workload.prompts, workload.output_lens, strict=True)
        )
        total += layers * keys * pages.bytes_a_token(_DTYPE, Split())
    return total


def _attended(graph: ModelGraph) -> dict[Paged, int]:
    """How many layers attend to each kind of page."""
    return collections.Counter(filter(None, map(graph.pages_read, graph.cache_parts)))


def _keys_read(pages: Paged, positions: range) -> int:
    """How many keys the tokens at these positions attend to, in one layer."""
    return sum(min(position + 1, pages.window or positions.stop) for position in positions)


def _share_of_experts(config: ModelConfig, tokens: int) -> float:
    """The share of a layer's experts that this many tokens reach, if they choose evenly."""
    if config.experts is None:
        return 0
    return 1 - (1 - config.experts.chosen / config.experts.total) ** tokens


def _layer_matrices(config: ModelConfig, forms: Forms, routed: bool) -> _Matrices:
    """The routed experts of all layers, or all their other matrices."""
    numbers = size = 0
    for path, (shape, axes) in paths.layout_of(config).items():
        if path[0] == "layers" and len(shape) > 1 and ("experts" in axes) == routed:
            arrays = jax.tree.leaves(paths.described(shape, axes, _DTYPE, forms.get(path)))
            numbers += math.prod(shape)
            size += sum(array.size * array.dtype.itemsize for array in arrays)
    return _Matrices(numbers, size)


def _head_weights(config: ModelConfig) -> int:
    return config.vocab_size * (config.embedding_size or config.hidden_size)
