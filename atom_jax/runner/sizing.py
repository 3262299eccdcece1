"""The size of an engine's KV pool, from its options and its devices' free memory."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import NamedTuple

import jax

from atom_jax.config import EngineOptions
from atom_jax.models import placing
from atom_jax.models.graph import Weights
from atom_jax.runner import memory
from atom_jax.runner.spec import RunnerSpec

logger = logging.getLogger("atom_jax")


class PoolSize(NamedTuple):
    num_pages: int
    max_model_len: int  # that those pages can serve


def local_stages(spec: RunnerSpec) -> Iterator[tuple[jax.Device, int]]:
    """Each of this host's devices, with the stage that it runs."""
    for stage in range(len(spec.layout.stages)):
        for device in spec.layout.part((stage,)).local_devices:
            yield device, stage


def with_pool_in_pages(spec: RunnerSpec, options: EngineOptions) -> EngineOptions:
    """The options, with `kv_cache_memory_bytes` also stated as `num_gpu_blocks_override`."""
    if (size := options.kv_cache_memory_bytes) is None:
        return options
    if options.num_gpu_blocks_override:
        raise ValueError("Pass either kv_cache_memory_bytes or num_gpu_blocks_override, not both.")
    if size < (page := memory.largest_page_bytes(spec)):
        raise ValueError(f"kv_cache_memory_bytes={size} is less than one page of {page}. Raise it.")
    return dataclasses.replace(
        options, num_gpu_blocks_override=memory.pool_pages(spec, size // page)
    )


def local_budget(
    spec: RunnerSpec, options: EngineOptions, weights: Weights
) -> memory.Budget | None:
    """The budget of this host's device with the least room; `None` on a CPU.

    A pool of a stated size may pass `gpu_memory_utilization`.
    """
    utilization = 1.0 if options.num_gpu_blocks_override else options.gpu_memory_utilization
    yet_to_load = isinstance(weights["embed"]["tokens"], jax.ShapeDtypeStruct)
    stages, budgets = placing.stage_weights(weights, spec.config, spec.layout, 0), []
    for device, stage in local_stages(spec):
        if (found := memory.read_device_memory(device)) is not None:
            if yet_to_load:
                found = found._replace(
                    available=found.available - memory.weight_bytes(spec, stages[stage])
                )
            budgets.append(memory.budget_of(spec, stage, stages[stage], found, utilization))
    return min(budgets, key=lambda budget: budget.pages, default=None)


def size_pool(
    spec: RunnerSpec, options: EngineOptions, room: memory.Budget | None, at_most: int | None = None
) -> PoolSize:
    """The pool that the options ask for, or else the largest that there is room for."""
    needed = spec.num_pages_for(options.max_model_len or 2)
    if options.num_gpu_blocks_override:
        name = (
            "kv_cache_memory_bytes" if options.kv_cache_memory_bytes else "num_gpu_blocks_override"
        )
        pages, remedy = options.num_gpu_blocks_override, f"Raise {name}."
        if room and pages > room.pages:
            raise ValueError(f"A pool of {pages} pages does not fit. {room.remedy(pages)}")
    elif room:
        pages, remedy = memory.pool_pages(spec, room.pages), room.remedy(needed)
        if shortfall := room.shortfall():
            logger.warning("%s", shortfall)
    else:
        pages, remedy = memory.cpu_pages(spec), f"Pass num_gpu_blocks_override={needed}."
    if at_most is not None:
        pages = min(pages, at_most)

    longest = spec.longest_sequence(pages)
    if pages < needed:
        raise ValueError(
            f"The KV pool holds {longest} tokens ({pages} pages of {spec.page_size}), but one "
            f"request may need {options.max_model_len or 'more'} (max_model_len). {remedy}"
        )
    context = int(options.max_model_len or spec.config.context_length)
    if context > longest:
        logger.warning(
            "max_model_len is lowered from %d to %d, which the KV pool holds.", context, longest
        )
    return PoolSize(pages, min(context, longest))
