"""`generate(params, prompts)`: the engine as a function of its weights, for notebooks."""

import dataclasses
import heapq
import inspect
import itertools
import logging
import threading
from collections.abc import Mapping
from typing import Any

from atom_jax.checks import refuse_unknown
from atom_jax.config import EngineOptions, ParallelOptions
from atom_jax.engine import setup
from atom_jax.engine.intake import Intake, sampling_for_each
from atom_jax.engine.job import Job
from atom_jax.engine.llm import Sampling
from atom_jax.engine.loop import Engine, reclaim_idle_pools
from atom_jax.engine.offline import run_jobs
from atom_jax.engine.planning import requests_of
from atom_jax.engine.probe_intake import one_call
from atom_jax.models import Params
from atom_jax.models.sharded import placed
from atom_jax.outputs import RequestOutput
from atom_jax.requests import Request, SamplingParams
from atom_jax.runner import RunnerSpec, memory
from atom_jax.startup import before_using_jax, is_forked, quick_garbage_collection
from atom_jax.text.prompts import split_prompts

logger = logging.getLogger("atom_jax")

_SMALLEST_POOL = 256  # pages; small jobs share one size, and so their compilations

_engines: dict[tuple[Any, ...], Engine] = {}
_job_numbers = itertools.count()  # across calls, so that unseeded calls differ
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
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    **sampling_fields: Any,
) -> list[RequestOutput]:
    """Complete one prompt or many. Pass a `SamplingParams`, its fields as keywords, or both.

    The KV pool is sized to the job and kept for later calls until `release()`. New weights of the
    same shapes compile nothing. It runs on the devices where the weights lie; the parallel sizes
    copy them to others for this call.
    """
    before_using_jax()
    refuse_unknown(sampling_fields, inspect.signature(SamplingParams).parameters, "sampling field")
    parallel = ParallelOptions(
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
    )
    params, prompts = placed(params, parallel), split_prompts(prompts)
    if sampling_fields and sampling_params is None:
        sampling_params, sampling_fields = SamplingParams(**sampling_fields), {}
    each = sampling_for_each(params, sampling_params, len(prompts))
    if sampling_fields:
        each = [dataclasses.replace(options, **sampling_fields) for options in each]
    widest = max((max(o.logprobs or 0, o.prompt_logprobs or 0) for o in each), default=0)
    options = EngineOptions(
        attention_backend=attention_backend,
        kernel_backends=kernel_backends or {},
        max_logprobs=max(widest, EngineOptions.max_logprobs),
    )
    spec = setup.runner_spec(params, options)
    intake = Intake(
        params=params,
        max_model_len=params.config.context_length,
        max_logprobs=spec.max_logprobs,
        num_tokens=spec.num_tokens,
        seed=options.seed,
        dtype=spec.dtype,
        one_host=len(spec.layout.hosts) == 1,
        job_numbers=_job_numbers,
    )
    with one_call():
        jobs = intake.jobs(prompts, each)
    if not jobs:
        return []
    with _lock:
        engine = _engine_for(spec, options, params, jobs)
        try:
            # Nothing can tell whether these are the weights that filled the cache.
            engine.weights = params.weights
            engine.reset_prefix_cache()
            _shorten_to_fit(jobs, engine.max_model_len)
            return engine.together(lambda: run_jobs(engine, jobs, use_tqdm))
        finally:
            engine.weights = {}


def release() -> None:
    """Free the KV pools that `generate` keeps between calls. Compiled programs stay."""
    if is_forked():  # the pools are the parent's, and so may the lock be
        return
    with _lock:
        while _engines:
            _engines.popitem()[1].drop_pool()


def _shorten_to_fit(jobs: list[Job], limit: int) -> None:
    """`max_tokens=None` means the rest of the context, or of the pool if that is smaller."""
    samples = (sample for job in jobs for sample in job.samples)
    if long := [s for s in samples if len(s.request.prompt) + s.request.max_tokens > limit]:
        logger.warning("The context is lowered to %d tokens, which the KV pool holds.", limit)
        for sample in long:
            sample.request = sample.request._replace(max_tokens=limit - len(sample.request.prompt))


def _engine_for(
    spec: RunnerSpec, options: EngineOptions, params: Params, jobs: list[Job]
) -> Engine:
    """The kept engine for this model, replaced if its pool is too small or its shapes differ."""
    requests = requests_of(jobs)
    key = spec.config, spec.dtype, spec.layout
    kept = _engines.get(key)
    has_pool = kept is not None and bool(kept.replicas.runners)
    pages = _pool_size(spec, options, params, requests, kept.num_pages if kept else 0, has_pool)
    # One that is busy between calls was interrupted again while it cleaned up.
    if kept is not None and (kept.spec, kept.num_pages, kept.busy) == (spec, pages, False):
        return kept
    if kept is not None:
        kept.drop_pool()
    sized = dataclasses.replace(
        options,
        num_gpu_blocks_override=pages,
        max_model_len=min(spec.config.context_length, pages * spec.page_size),
    )
    _engines[key] = Engine(spec, sized, params.weights)
    return _engines[key]


def _pool_size(
    spec: RunnerSpec,
    options: EngineOptions,
    params: Params,
    requests: list[Request],
    current: int,
    allocated: bool,
) -> int:
    """A power of two that holds a full batch of the longest requests, within half the free memory.

    Only a request with a stated length that needs it makes the pool larger than that.
    """

    def pages_for(request: Request, open_ended: int) -> int:
        output = open_ended if request.sampling.max_tokens is None else request.max_tokens
        return -(-(len(request.prompt) + output) // spec.page_size)

    needs = [pages_for(request, request.max_tokens) for request in requests]
    longest = max(pages_for(request, open_ended=1) for request in requests)
    batch = max(sum(heapq.nlargest(spec.max_num_seqs, needs)), _SMALLEST_POOL, current)
    wanted = 1 << (batch - 1).bit_length()
    if allocated and batch == current:
        return current
    room = setup.budget(spec, options, params.weights)
    if room is not None and room.pages // 2 < wanted:
        reclaim_idle_pools()
        room = setup.budget(spec, options, params.weights)
    if room is not None and room.pages < longest:
        raise ValueError(
            f"A request may reach {longest * spec.page_size} tokens, but the device has room for "
            f"{room.pages * spec.page_size}. Lower max_tokens, or free other arrays."
        )
    modest = memory.cpu_pages(spec) if room is None else room.pages // 2
    pages = min(wanted, 1 << max(modest.bit_length() - 1, 0))
    pages = max(pages, current, 1 << (longest - 1).bit_length())
    return pages if room is None else min(pages, room.pages)
