"""Fitting the options to a model and its devices: shapes, backends, the pool's size."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax

from atom_jax.config import EngineOptions
from atom_jax.engine import hosts
from atom_jax.kernels import Kernels
from atom_jax.kernels.quantized import FP8
from atom_jax.models import Params, paths, placing
from atom_jax.models.graph import Weights, graph_of
from atom_jax.plugins import load_plugins
from atom_jax.runner import RunnerSpec, memory

logger = logging.getLogger("atom_jax")

# A card runs a decode step of a smaller model in less time than the host takes to launch it.
_HOST_BOUND_BYTES = 4 * memory.GIB
_BURST_STEPS = 4


def _num_tokens(tokenizer: Any, vocab_size: int) -> int:
    if tokenizer is None:
        return vocab_size
    return min(max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1), vocab_size)


def runner_spec(params: Params, options: EngineOptions, device: Any = None) -> RunnerSpec:
    """The weights may be shapes still, and `device` one that is only planned for."""
    load_plugins()
    config, layout = params.config, params.layout
    assert layout is not None
    device = device or layout.local_devices[0]
    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise ValueError(
            f"max_model_len={context} is above the model's context of {config.context_length} "
            "tokens. Lower it, or extend the model's RoPE with hf_overrides."
        )
    seqs, tokens = (64, 512) if device.platform == "cpu" else (256, 8192)
    if not options.enable_chunked_prefill:
        tokens = max(tokens, context)
    tokens = options.max_num_batched_tokens or tokens
    if not options.enable_chunked_prefill and tokens < context:
        raise ValueError(
            f"Without chunked prefill a prompt must fit one step, but max_num_batched_tokens="
            f"{tokens} is below max_model_len={context}. Raise the first or lower the second."
        )
    backends = {"attention": options.attention_backend, **options.kernel_backends}
    on_gpu = device.platform != "cpu"
    pipelined = len(layout.stages) > 1
    if pipelined and (options.num_scheduler_steps or 1) > 1:
        raise ValueError("A pipeline runs one step a launch. Leave out num_scheduler_steps.")
    small = placing.device_bytes(params.weights) < _HOST_BOUND_BYTES
    host_bound = on_gpu and small and not pipelined
    return RunnerSpec(
        graph=graph_of(config),
        dtype=params.dtype,
        cache_dtype=params.dtype if options.kv_cache_dtype == "auto" else FP8,
        layout=layout,
        kernels=Kernels.named(device, backends),
        page_size=int(options.block_size),
        max_num_seqs=int(min(options.max_num_seqs or seqs, tokens)),
        max_num_batched_tokens=int(tokens),
        max_logprobs=int(min(options.max_logprobs, config.vocab_size)),
        num_tokens=_num_tokens(params.tokenizer, config.vocab_size),
        shares_prefixes=options.enable_prefix_caching and not options.disable_cascade_attn,
        command_buffers=options.enable_command_buffers,
        burst_steps=int(options.num_scheduler_steps or (_BURST_STEPS if host_bound else 1)),
        chunked=options.enable_chunked_prefill,
        fused=on_gpu,
    )


def check_hosts_agree(spec: RunnerSpec, options: EngineOptions, weights: Weights) -> None:
    """Hosts that differ would plan different steps, and wait for each other for ever."""
    layout = spec.layout
    facts = vars(options) | {"model": dataclasses.astuple(spec.config), "dtype": str(spec.dtype)}
    facts |= {"mesh": str(layout), "rules": layout.rules, "pipeline_layers": layout.stage_layers}
    del facts["seed"], facts["reorder_offline"]  # only the first host uses them
    facts |= {"tokenizer": spec.num_tokens, "JAX version": jax.__version__}
    facts |= {"quantization": paths.forms_of(weights)}
    if callable(policy := options.scheduling_policy):  # its repr holds an address
        facts["scheduling_policy"] = getattr(policy, "__qualname__", type(policy).__qualname__)
    first, *others = hosts.from_all({name: repr(value) for name, value in facts.items()})
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if first[name] != theirs.get(name)]:
            raise ValueError(
                f"Host {rank} differs from the first in {', '.join(differing)}. "
                "Start every host with the same model and options."
            )


def local_stages(spec: RunnerSpec) -> Iterator[tuple[Any, int]]:
    """Each of this host's devices, with the stage that it runs."""
    for stage in range(len(spec.layout.stages)):
        for device in spec.layout.part((stage,)).local_devices:
            yield device, stage


def budget(spec: RunnerSpec, options: EngineOptions, weights: Weights) -> memory.Budget | None:
    """That of the device with the least room, on any host; `None` on a CPU.

    A pool of a stated size may pass `gpu_memory_utilization`.
    """
    share = 1.0 if options.num_gpu_blocks_override else options.gpu_memory_utilization
    to_come = isinstance(weights["embed"]["tokens"], jax.ShapeDtypeStruct)
    stages, found = placing.stage_weights(weights, spec.config, spec.layout, 0), []
    for device, stage in local_stages(spec):
        if (card := memory.read_card(device)) is not None:
            held = stages[stage]
            size = placing.device_bytes(held)
            card = card._replace(available=card.available - size * to_come)
            needs = memory.page_bytes(spec, stage), memory.workspace_bytes(spec, held), size
            found.append(memory.Budget(card, *needs, share))
    if len(spec.layout.hosts) > 1:
        found = [room for theirs in hosts.from_all(found) for room in theirs]
    return min(found, key=lambda room: room.pages, default=None)


def size_pool(
    spec: RunnerSpec, options: EngineOptions, weights: Any, at_most: int | None = None
) -> tuple[int, int]:
    """The pages in the pool, and the `max_model_len` that they can serve."""
    room, size = budget(spec, options, weights), spec.page_size
    needed = -(-(options.max_model_len or 2) // size)
    if options.num_gpu_blocks_override:
        pages, remedy = int(options.num_gpu_blocks_override), "Raise num_gpu_blocks_override."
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
    if pages < needed:
        raise ValueError(
            f"The KV pool holds {pages * size} tokens ({pages} pages of {size}), but one request "
            f"may need {options.max_model_len or 'more'} (max_model_len). {remedy}"
        )
    context = int(options.max_model_len or spec.config.context_length)
    if context > pages * size:
        logger.warning(
            "max_model_len is lowered from %d to %d, which the KV pool holds.",
            context,
            pages * size,
        )
    return pages, min(context, pages * size)
