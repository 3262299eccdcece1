"""The fewest of this machine's devices that hold a model, from its config alone."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from atom_jax.config import parse_options
from atom_jax.research import candidates
from atom_jax.runner import memory

_USEFUL_CONTEXT = 8192  # tokens that the pool must hold, unless max_model_len says otherwise


def fewest_devices(model: candidates.Model, options: Mapping[str, Any]) -> int:
    """The tensor-parallel size. CPU devices share their memory, so there it is 1."""
    loading, parallel, hosts, running = parse_options(options)
    if hosts.nnodes or parallel.mesh is not None:
        raise ValueError("tensor_parallel_size='auto' is for one host, without a mesh.")
    if (device := memory.read_device_memory(jax.local_devices()[0])) is None:
        return 1
    planned = candidates.read(model, loading)
    context = running.max_model_len or min(planned.config.context_length, _USEFUL_CONTEXT)
    most = jax.local_device_count() // math.prod(parallel.sizes[:-1])
    for size in range(1, most + 1):
        try:
            split = dataclasses.replace(parallel, tensor_parallel_size=size)
            candidate = candidates.candidate_for(planned, split, running)
        except ValueError:
            if size == 1 and not parallel.enable_expert_parallel:
                raise  # the options are at fault, not the size
            continue
        pages, _ = candidates.pool_of(candidate, device.total, running.gpu_memory_utilization)
        if pages >= candidate.spec.num_pages_for(context):
            return size
    raise ValueError(
        f"{most} devices of {device.total / memory.GIB:.0f} GiB do not hold {planned.name} and "
        f"{context} tokens of KV pages. Pass a quantization, or lower max_model_len."
    )
