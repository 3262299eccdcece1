"""`plan`: what a sharding strategy would cost, from a config alone."""

import collections
import dataclasses
import itertools
import math
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from atom_jax.checkpoints.model import StoredModel
from atom_jax.checks import check_counts, is_count, refuse_unknown
from atom_jax.config import EngineOptions, LoadOptions, ParallelOptions, parse_options
from atom_jax.models import LayerConfig, ModelConfig, Params, paths, placing
from atom_jax.models.paths import Forms
from atom_jax.research import timing
from atom_jax.research.collectives import IN_EVERY_LAYER, Collective, Step, collectives_of, kind_of
from atom_jax.research.hardware import CARDS, INTERCONNECTS, Card, Interconnect, look_up
from atom_jax.research.plans import Job, Ranking, ShardingPlan, StagePlan
from atom_jax.runner import RunnerSpec, memory, runner_spec
from atom_jax.sharding import RULES, Rules, abstract_layout
from atom_jax.sharding.rules import ALL_TO_ALL, name_of

Model = str | os.PathLike[str] | Params
ByKind = dict[LayerConfig, list[Collective]]  # by `kind_of` a layer

OPTIONS = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "revision",
    "hf_overrides",
    "trust_remote_code",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
)
_LAYOUT_OPTIONS = [field.name for field in dataclasses.fields(ParallelOptions)]


class _Device(NamedTuple):
    """Enough of a GPU for the engine to choose its buckets and kernels."""

    platform: str = "gpu"
    device_kind: str = "planned"
    compute_capability: str = "8.0"


class Candidate(NamedTuple):
    spec: RunnerSpec
    batch: timing.Batch
    batches: int  # of each replica, in a step
    forms: Forms


class Planned(NamedTuple):
    name: str
    config: ModelConfig
    dtype: jnp.dtype  # on a GPU
    forms: Forms


def read(model: Model, loading: LoadOptions) -> Planned:
    if isinstance(model, Params):
        if loading != LoadOptions(dtype=loading.dtype):
            raise ValueError(
                "These Params are loaded already: of loading options, pass only dtype."
            )
        dtype = model.dtype if loading.dtype == "auto" else jnp.dtype(loading.dtype)
        return Planned(model.config.model_type, model.config, dtype, paths.forms_of(model.weights))
    source = Path(model).parent if Path(model).name == "config.json" else model
    stored = StoredModel.open(source, loading)
    dtype = stored.dtype("gpu")
    return Planned(Path(source).absolute().name, stored.config, dtype, stored.likely_forms(dtype))


def _job(model: Planned, card: Any, link: Any, *sizes: Any) -> Job:
    name, config, dtype, forms = model
    batch, context, prompt_tokens = sizes
    context = min(1024, config.context_length) if context is None else context
    sizes = batch, context, prompt_tokens
    for size, value in zip(Job._fields[-3:], sizes, strict=True):
        if value != 0 and not is_count(value):
            raise ValueError(f"{size} must be 0 or a positive integer; got {value!r}")
    if not batch + prompt_tokens:
        raise ValueError("The step is empty. Set batch or prompt_tokens above 0.")
    if context > config.context_length:
        raise ValueError(f"context={context} is above the model's {config.context_length} tokens.")
    card = look_up(card, CARDS)
    types = " and ".join([*paths.kinds_in(forms), str(dtype)])
    return Job(name, types, card, look_up(link or card.interconnect, INTERCONNECTS), *sizes)


def candidate(
    model: Planned, parallel: ParallelOptions, options: EngineOptions, job: Job | None = None
) -> Candidate:
    """Predict one layout's memory and speed. With no `job`, the step timed is one decode."""
    _, config, dtype, forms = model
    whole, context = ((job.batch, job.prompt_tokens), job.context) if job else ((1, 0), 0)
    layout = abstract_layout(parallel, len(config.layers), placing.extents(config))
    config = placing.fitted(config, layout)
    decodes, prompt = (math.ceil(n / layout.replicas) for n in whole)
    params = Params(placing.shapes(config, layout, dtype, forms), config, layout=layout)
    spec = runner_spec(params, options, _Device())
    for name, size in (("max_num_batched_tokens", decodes + prompt), ("max_num_seqs", decodes)):
        if size > getattr(spec, name):
            if getattr(options, name):
                raise ValueError(f"A replica's step needs {name}={size}. Raise it, or drop it.")
            larger: dict[str, Any] = {name: size}
            spec = dataclasses.replace(spec, **larger)
    batches = min(len(layout.stages), max(decodes, math.ceil(prompt / 256)))
    batch = timing.Batch(math.ceil(decodes / batches), context, math.ceil(prompt / batches))
    return Candidate(spec, batch, batches, forms)


def _collectives(found: ByKind, option: Candidate, stage: int) -> list[Collective]:
    """A stage's collectives, from those of models of one layer."""
    spec, layout = option.spec, option.spec.layout
    last, counts = len(layout.stages) - 1, collections.Counter[Collective]()
    for collective in next(iter(found.values())):
        at_its_end = stage == (0 if collective.part == "embed" else last)
        counts[collective] += at_its_end and collective.part not in IN_EVERY_LAYER
    for index in layout.stages[stage]:
        own = found[kind_of(spec.config.layers[index])]
        counts.update(collective for collective in own if collective.part in IN_EVERY_LAYER)
    if stage < last:
        rows = spec.buckets.for_tokens(option.batch.tokens).tokens // layout.split.ways("tokens")
        shape = rows, spec.config.residual_size
        counts[Collective("hand-over", "hidden", shape, str(spec.dtype), 2)] = 1
    elif last:
        counts[Collective("hand-over", "tokens", (spec.max_num_seqs + 1,), "int32", 2)] = 1
    return [collective._replace(times=times) for collective, times in (+counts).items()]


def pool_of(
    option: Candidate, memory_bytes: float, share: float
) -> tuple[int, list[memory.Budget]]:
    """A candidate's pool in pages, and each stage's budget."""
    spec, layout, budgets = option.spec, option.spec.layout, []
    total = int(memory_bytes)
    for stage in range(len(layout.stages)):
        weights = placing.shapes(spec.config, layout, spec.dtype, option.forms, stage)
        device = memory.DeviceMemory(total, total - memory.weight_bytes(spec, weights), cap=total)
        budgets.append(memory.budget_of(spec, stage, weights, device, share))
    return memory.pool_pages(spec, min(budget.pages for budget in budgets)), budgets


def _needed_tokens(job: Job, spec: RunnerSpec) -> int:
    """The room that a replica's step takes in its pool."""
    config, replicas = spec.scheduler_config(num_pages=0), spec.layout.replicas
    pages = math.ceil(job.batch / replicas) * config.peak_pages(job.context)
    if prompt := math.ceil(job.prompt_tokens / replicas):  # one chunk, so no window frees a page
        pages += config.pages_for(prompt) * len(config.windows) + config.state_pages
    return math.ceil(pages / len(config.windows)) * spec.page_size


def _evaluate(job: Job, option: Candidate, found: ByKind, share: float) -> ShardingPlan:
    spec, layout, stages = option.spec, option.spec.layout, []
    pages, budgets = pool_of(option, job.card.memory_bytes, share)
    for stage, budget in enumerate(budgets):
        collectives = tuple(_collectives(found, option, stage))
        stages.append(
            StagePlan(
                layers=layout.stages[stage],
                weight_bytes=budget.weight_bytes,
                workspace_bytes=budget.workspace_bytes,
                kv_bytes=pages * budget.page_bytes,
                collectives=collectives,
                compute_seconds=timing.compute_seconds(
                    spec, stage, option.batch, job.card, forms=option.forms
                ),
                collective_seconds=sum(
                    timing.collective_seconds(one, job.interconnect) for one in collectives
                ),
            )
        )
    return ShardingPlan(
        job=job,
        mesh=types.MappingProxyType(dict(layout.mesh.shape)),
        rules=name_of(layout.rules, layout.mesh.shape),
        replicas=layout.replicas,
        batches=option.batches,
        stages=tuple(stages),
        kv_cache_tokens=pages * spec.page_size,
        needed_tokens=_needed_tokens(job, spec),
    )


def _plans(job: Job, candidates: list[Candidate], share: float) -> Iterator[ShardingPlan]:
    steps, kinds = [], dict.fromkeys(map(kind_of, candidates[0].spec.config.layers))
    for spec, batch, *_ in candidates:
        bucket = spec.buckets.for_tokens(batch.tokens)._replace(row_ends_only=False)
        steps += [
            Step.of(spec.config, str(spec.dtype), spec.layout, bucket, kind) for kind in kinds
        ]
    found = iter(collectives_of(steps))
    for option in candidates:
        yield _evaluate(job, option, {kind: next(found) for kind in kinds}, share)


def plan(
    model: Model,
    mesh: Any = None,
    rules: str | Rules | None = None,
    *,
    card: str | Card = "h100",
    interconnect: str | Interconnect | None = None,
    batch: int = 256,
    context: int | None = None,
    prompt_tokens: int = 0,
    **options: Any,
) -> ShardingPlan:
    """Memory, collectives and the predicted time of one step. No weight is read and no GPU needed.

    Args:
        model: A Hub id, a folder or a `Params`.
        mesh: A mesh, or a dict of its sizes.
        batch: The sequences that the step decodes, in all replicas together.
        context: The tokens that each holds: 1,024 if the model allows.
        prompt_tokens: The tokens that the step prefills besides.
        options: docs/planner.md lists them.

    Example:
        print(atom_jax.plan(model, {"pipeline": 2, "tensor": 4}, card="a100-80gb"))
    """
    refuse_unknown(options, (*OPTIONS, *_LAYOUT_OPTIONS), "planning option")
    planned = read(model, parse_options(options).loading)
    job = _job(planned, card, interconnect, batch, context, prompt_tokens)
    _, parallel, _, running = parse_options(options | {"mesh": mesh, "rules": rules})
    layout = getattr(model, "layout", None)
    if parallel == ParallelOptions() and layout is not None and layout.mesh is not None:
        parallel = layout.options
    option = candidate(planned, parallel, running, job)
    (found,) = _plans(job, [option], running.gpu_memory_utilization)
    return found


def rank_plans(
    model: Model,
    devices: int,
    *,
    card: str | Card = "h100",
    interconnect: str | Interconnect | None = None,
    batch: int = 256,
    context: int | None = None,
    prompt_tokens: int = 0,
    **options: Any,
) -> Ranking:
    """Rank `plan`'s results for every mesh of that many devices, under each built-in rule set.

    Example:
        best = atom_jax.rank_plans(model, devices=4, batch=0, prompt_tokens=8192)[0]
    """
    refuse_unknown(options, OPTIONS, "ranking option")
    check_counts(devices=devices or 0)
    planned = read(model, parse_options(options).loading)
    job = _job(planned, card, interconnect, batch, context, prompt_tokens)
    running, candidates, refusals = parse_options(options).running, [], []
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    strategies = [(rules, False) for rules in RULES]
    if planned.config.experts:
        strategies += [(rules, True) for rules in (*RULES, ALL_TO_ALL)]
    for tensor, pipeline in itertools.product(divisors, repeat=2):
        data, rest = divmod(devices, tensor * pipeline)
        mesh = {"data": data, "pipeline": pipeline, "tensor": tensor}
        for rules, experts in () if rest else strategies if tensor > 1 else [("megatron", False)]:
            try:
                parallel = ParallelOptions(mesh=mesh, rules=rules, enable_expert_parallel=experts)
                candidates.append(candidate(planned, parallel, running, job))
            except ValueError as refusal:
                refusals.append(refusal)
    if not candidates:
        raise refusals[0]
    plans = _plans(job, candidates, running.gpu_memory_utilization)
    return Ranking(sorted(plans, key=lambda plan: (not plan.fits, plan.step_seconds)))
