"""`generate(params, prompts)`: the engine as a function of its weights, for notebooks."""

import contextlib
import dataclasses
import inspect
import itertools
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from atom_jax.checks import one_for_each, refuse_unknown
from atom_jax.compiling import power_of_two
from atom_jax.config import EngineOptions, ParallelOptions
from atom_jax.distributed import hosts
from atom_jax.engine import recovery, setup
from atom_jax.engine.adapters import AdapterCache
from atom_jax.engine.core import Engine
from atom_jax.engine.drafters import drafter_for
from atom_jax.engine.input_processor import InputProcessor, Sampling, sampling_for_each
from atom_jax.engine.offline import run_to_completion
from atom_jax.engine.request_state import RequestState
from atom_jax.models import Params
from atom_jax.models.adapter import padded_rank
from atom_jax.models.sharded import placed
from atom_jax.outputs import RequestOutput
from atom_jax.requests import Request, RequestAdapter, SamplingParams
from atom_jax.runner import Executor, RunnerSpec, memory, runner_spec, sizing
from atom_jax.runner.background import BackgroundCompiler, jax_settings, shapes_of
from atom_jax.speculative_config import parse_speculative_config
from atom_jax.startup import before_using_jax, is_forked, quick_garbage_collection
from atom_jax.text.prompts import split_prompts

logger = logging.getLogger("atom_jax")

_MOST_COMPILERS = 8  # whose programs are kept
_MOST_LORAS = 8  # in one step

_engines: dict[tuple[Any, ...], Engine] = {}
_compilers: dict[tuple[Any, ...], BackgroundCompiler] = {}  # the latest last
_request_numbers = itertools.count()  # across calls, so that unseeded calls differ
_lock = threading.Lock()


@quick_garbage_collection()
def generate(
    params: Params,
    prompts: Any,
    sampling_params: Sampling = None,
    *,
    use_tqdm: bool = True,
    attention_backend: str = "auto",
    kernel_backends: Mapping[str, str] | None = None,
    speculative_config: Mapping[str, Any] | None = None,
    adapter: Any = None,
    logprobs_mode: str = "raw_logprobs",
    batch_invariant: bool | None = None,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    context_parallel_size: int | None = None,
    **sampling_fields: Any,
) -> list[RequestOutput]:
    """Complete one prompt or many, on the devices where the weights lie.

    On a GPU the KV pool takes up to half of the free memory, for the length of the call. A larger
    job, or new weights of the same shapes, need nothing compiled again.

    Args:
        params: From `atom_jax.load`.
        prompts: A string, a list of token ids, or a sequence of either.
        sampling_params: One `SamplingParams` for all prompts, or one for each.
        attention_backend, kernel_backends: See docs/kernels.md.
        speculative_config: See docs/speculation.md. A drafter that it names is loaded at each
            call, so pass a loaded one.
        adapter: A LoRA `Adapter` for all prompts, or one for each, with `None` for the base model.
        logprobs_mode: "processed_logprobs" gives those that the tokens were drawn by.
        batch_invariant: Give a prompt the same bits in any batch, and those that `score` gives.
        tensor_parallel_size, pipeline_parallel_size, data_parallel_size, context_parallel_size:
            Copy the weights to a mesh of that shape, for this call.
        **sampling_fields: Fields of `SamplingParams`, which override `sampling_params`.

    Example:
        outs = atom_jax.generate(params, ["Rivers flow", "Once"], max_tokens=20, temperature=0)
    """
    before_using_jax()
    refuse_unknown(sampling_fields, inspect.signature(SamplingParams).parameters, "sampling field")
    parallel = ParallelOptions(
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        context_parallel_size=context_parallel_size,
    )
    params, prompts = placed(params, parallel), split_prompts(prompts)
    if sampling_fields and sampling_params is None:
        sampling_params, sampling_fields = SamplingParams(**sampling_fields), {}
    each = sampling_for_each(params, sampling_params, len(prompts))
    if sampling_fields:
        each = [dataclasses.replace(options, **sampling_fields) for options in each]
    widths = {width or 0 for o in each for width in (o.logprobs, o.prompt_logprobs)}
    adapters = AdapterCache(params.config, params.dtype, len(prompts))
    given = one_for_each(adapter, len(prompts), "adapter")
    options = EngineOptions(
        **_room_for(adapters.get_each(given)),
        logprobs_mode=logprobs_mode,
        batch_invariant=batch_invariant,
        attention_backend=attention_backend,
        kernel_backends=kernel_backends or {},
        speculative_config=parse_speculative_config(speculative_config),
        max_logprobs=-1 if -1 in widths else max({EngineOptions.max_logprobs, *widths}),
    )
    drafter = drafter_for(options.speculative_config, params)
    spec = runner_spec(params, options, None, drafter)
    inputs = InputProcessor(
        params=params,
        spec=spec,
        options=options,
        max_model_len=params.config.context_length,
        adapters=adapters,
        request_numbers=_request_numbers,
    )
    if not (requests := inputs.process_batch(prompts, each, lora=given)):
        return []
    with _lock:
        engine = _engine_for(spec, options, params, requests)
        executor = engine.executor
        try:
            executor.drafter_weights = drafter and drafter.weights
            executor.weights = params.weights
            engine.reset_prefix_cache()  # nothing can tell whether these weights filled it
            _shorten_to_fit(requests, executor.max_model_len)
            with _compiling_in_background(executor, requests):
                return executor.together(
                    lambda: run_to_completion(engine, requests, engine.step, use_tqdm)
                )
        finally:
            executor.drafter_weights = None
            executor.weights = {}
            if spec.device.platform != "cpu":  # where it is quickly made, and training needs room
                _free(engine)


def _room_for(adapters: list[RequestAdapter | None]) -> dict[str, Any]:
    """The engine options for these adapters. There are few such, since each is compiled."""
    if not (distinct := set(filter(None, adapters))):
        return {}
    slots = min(power_of_two(len(distinct)), _MOST_LORAS)
    rank = padded_rank(max(each.value.rank for each in distinct))
    return {"enable_lora": True, "max_loras": slots, "max_lora_rank": rank}


@contextlib.contextmanager
def _compiling_in_background(executor: Executor, requests: list[RequestState]) -> Iterator[None]:
    """Let a job's executor take its programs from a compiler that outlives the call.

    A user's own code is never traced behind their back, so it is left to `jit`.
    """
    spec = executor.spec
    if not (spec.fused and spec.layout.mesh is None and spec.is_built_in and spec.kernels.built_in):
        yield
        return
    shapes = shapes_of(executor.replica_weights[0])
    leaves, structure = jax.tree.flatten(shapes)
    key = spec, executor.num_pages, jax_settings(), structure, *leaves
    compiler = _compilers.pop(key, None)
    for other in _compilers.values():
        other.stop()
    if len(_compilers) == _MOST_COMPILERS:
        del _compilers[next(iter(_compilers))]
    _compilers[key] = compiler = compiler or BackgroundCompiler(spec, executor.num_pages, shapes)
    executor.compile_missing = compiler.program
    prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
    sequences = sum(len(request.sequences) for request in requests)
    with compiler.job(spec.buckets.likely_for(prompt_tokens, sequences)):
        yield


def release() -> None:
    """Free the KV pools that `generate` keeps on a CPU, and end its compiling in the background.

    Compiled programs stay.
    """
    if is_forked():  # the pools are the parent's, and so may the lock be
        return
    with _lock:
        for compiler in _compilers.values():
            compiler.stop()
        while _engines:
            _, engine = _engines.popitem()
            _free(engine)


def _free(engine: Engine) -> None:
    with engine.lock:
        engine.executor.free()


def _shorten_to_fit(requests: list[RequestState], limit: int) -> None:
    """Lower the length of open-ended requests to what `limit` leaves them.

    `max_tokens=None` means the rest of the context, or of the pool if that is smaller.
    """
    sequences = (sequence for request in requests for sequence in request.sequences)
    if long := [s for s in sequences if len(s.request.prompt) + s.request.max_tokens > limit]:
        logger.warning("The context is lowered to %d tokens, which the KV pool holds.", limit)
        for sequence in long:
            room = limit - len(sequence.request.prompt)
            sequence.request = sequence.request._replace(max_tokens=room)


def _engine_for(
    spec: RunnerSpec, options: EngineOptions, params: Params, states: list[RequestState]
) -> Engine:
    """The kept engine for this model, replaced if its pool is too small or its shapes differ."""
    requests = [sequence.request for state in states for sequence in state.sequences]
    key = spec.config, spec.dtype, spec.layout
    kept = _engines.get(key)
    current = 0 if kept is None else kept.executor.num_pages
    pages = _pool_size(spec, options, params, requests, current)
    if kept is not None:
        # One that is busy between calls was interrupted again while it cleaned up.
        if kept.executor.spec == spec and pages == current and not kept.busy:
            return kept
        _free(kept)
    sized = dataclasses.replace(
        options, num_gpu_blocks_override=pages, max_model_len=spec.longest_sequence(pages)
    )
    _engines[key] = setup.make_engine(spec, sized, params.weights)
    return _engines[key]


def _budget(spec: RunnerSpec, options: EngineOptions, params: Params) -> memory.Budget | None:
    room = sizing.local_budget(spec, options, params.weights)
    return room if len(spec.layout.hosts) == 1 else hosts.least_budget(room)


def _pool_size(
    spec: RunnerSpec, options: EngineOptions, params: Params, requests: list[Request], current: int
) -> int:
    """The pool's pages: a power of two within half the free memory, whatever the job.

    The number is part of every program's shape. So it stays `current`, unless that no longer fits,
    or one request with a stated length needs more.
    """

    def pages_for(request: Request) -> int:
        output = 1 if request.sampling.max_tokens is None else request.max_tokens
        return spec.num_pages_for(len(request.prompt) + output)

    longest, room = max(map(pages_for, requests)), _budget(spec, options, params)
    if room is not None and room.pages < max(current or 2 * memory.full_batch_pages(spec), longest):
        recovery.reclaim_idle_pools()
        room = _budget(spec, options, params)
    if room is not None and room.pages < longest:
        raise ValueError(
            f"A request may reach {longest * spec.page_size} tokens, but the device has room for "
            f"{room.pages * spec.page_size}. Lower max_tokens, or free other arrays."
        )
    if longest <= current and (room is None or current <= room.pages):
        return current
    modest = memory.cpu_pages(spec) if room is None else room.pages // 2
    modest = min(modest, memory.full_batch_pages(spec))
    pages = max(1 << max(modest.bit_length() - 1, 0), power_of_two(longest))
    return pages if room is None else min(pages, room.pages)
