"""From a job and a strategy to its plan: the programs to compile, and what follows from them."""

import collections
import dataclasses
import math
import types
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from atom_jax.config import EngineOptions
from atom_jax.models import LayerConfig
from atom_jax.research.candidates import Candidate, Planned, candidate_for, pool_of
from atom_jax.research.collectives import IN_EVERY_LAYER, Collective
from atom_jax.research.gradient_costs import GradientCosts, Sequences
from atom_jax.research.plans import Job, ShardingPlan, StagePlan, TrainingPlan
from atom_jax.research.roofline import Calibration, Roofline
from atom_jax.research.strategies import Strategy
from atom_jax.research.timing import StageTimer, bucket_for
from atom_jax.research.virtual import Gradient, Program, kind_of
from atom_jax.runner import RunnerSpec
from atom_jax.sharding import Layout
from atom_jax.sharding.rules import name_of

Compiled = Mapping[Program, list[Collective]]
ByKind = dict[LayerConfig, list[Collective]]  # by `kind_of` a layer


def _strategy_fields(strategy: Strategy, layout: Layout) -> dict[str, Any]:
    return {
        "mesh": types.MappingProxyType(dict(layout.mesh.shape)),
        "rules": strategy.name or name_of(layout.rules, layout.mesh.shape),
        "table": layout.rules,
    }


class EnginePlanner:
    """Plans an engine's step, from the collectives of a model of one layer of each kind."""

    def __init__(
        self, model: Planned, job: Job, strategy: Strategy, options: EngineOptions
    ) -> None:
        self._job, self._strategy = job, strategy
        sizes = job.batch, job.context, job.prompt_tokens
        self._candidate = candidate = candidate_for(model, strategy.parallel, options, *sizes)
        spec, share = candidate.spec, options.gpu_memory_utilization
        self._pages, self._budgets = pool_of(candidate, job.card.memory_bytes, share)
        bucket = bucket_for(spec, candidate.step)._replace(row_ends_only=False, narrow=False)
        self.programs = {
            kind: Program.of(spec.config, str(spec.dtype), spec.layout, bucket, kind)
            for kind in dict.fromkeys(map(kind_of, spec.config.layers))
        }

    def plan(self, compiled: Compiled) -> ShardingPlan:
        job, candidate, spec = self._job, self._candidate, self._candidate.spec
        found = {kind: compiled[program] for kind, program in self.programs.items()}
        stages, launching = [], 0.0
        for stage, budget in enumerate(self._budgets):
            timer = StageTimer(spec, candidate.forms, job.card, job.sampling, Calibration(), stage)
            collectives = tuple(_collectives(found, candidate, stage))
            launching += timer.host_seconds(candidate.step, evicts=True)  # as a server's soon does
            stages.append(
                StagePlan(
                    layers=spec.layout.stages[stage],
                    weight_bytes=budget.weight_bytes,
                    workspace_bytes=budget.workspace_bytes,
                    kv_bytes=self._pages * budget.page_bytes,
                    collectives=collectives,
                    compute_seconds=timer.device_seconds(candidate.step),
                    collective_seconds=sum(one.seconds(job.interconnect) for one in collectives),
                )
            )
        working = min(spec.layout.replicas, job.tokens)  # a replica with no request is not launched
        return ShardingPlan(
            job=job,
            **_strategy_fields(self._strategy, spec.layout),
            replicas=spec.layout.replicas,
            microbatches=candidate.microbatches,
            stages=tuple(stages),
            kv_cache_tokens=self._pages * spec.page_size,
            needed_tokens=_needed_tokens(job, spec),
            host_seconds=working * candidate.microbatches * launching,
        )


def _collectives(found: ByKind, candidate: Candidate, stage: int) -> list[Collective]:
    """A stage's collectives, from those of models of one layer."""
    spec, layout = candidate.spec, candidate.spec.layout
    last, counts = len(layout.stages) - 1, collections.Counter[Collective]()
    for collective in next(iter(found.values())):
        at_its_end = stage == (0 if collective.part == "embed" else last)
        counts[collective] += at_its_end and collective.part not in IN_EVERY_LAYER
    for index in layout.stages[stage]:
        own = found[kind_of(spec.config.layers[index])]
        counts.update(collective for collective in own if collective.part in IN_EVERY_LAYER)
    if stage < last:
        rows = bucket_for(spec, candidate.step).tokens // layout.split.ways("tokens")
        shape = rows, spec.config.residual_size
        counts[Collective("hand-over", "hidden", shape, str(spec.dtype), 2)] = 1
    elif last:
        counts[Collective("hand-over", "tokens", (spec.max_num_seqs + 1,), "int32", 2)] = 1
    return [collective._replace(times=times) for collective, times in (+counts).items()]


def _needed_tokens(job: Job, spec: RunnerSpec) -> int:
    """The room that a replica's step takes in its pool."""
    config, replicas = spec.scheduler_config(num_pages=0), spec.layout.replicas
    pages = math.ceil(job.batch / replicas) * config.peak_pages(job.context)
    if prompt := math.ceil(job.prompt_tokens / replicas):  # one chunk, so no window frees a page
        pages += config.pages_for(prompt) * len(config.windows) + config.state_pages
    return math.ceil(pages / len(config.windows)) * spec.page_size


class TrainingPlanner:
    """Plans a training step. A layer's collectives are those that it adds to a model of one."""

    def __init__(
        self, model: Planned, job: Job, strategy: Strategy, options: EngineOptions
    ) -> None:
        training = job.training
        assert training is not None
        self._job, self._strategy = job, strategy
        self._room = int(options.gpu_memory_utilization * job.card.memory_bytes)
        stored = model._replace(dtype=jnp.dtype("float32")) if training.master_weights else model
        params = stored.laid_out(strategy.parallel)
        assert params.layout is not None
        self._layout = params.layout
        if len(self._layout.stages) > 1:
            raise ValueError("A gradient is one program, so it has no pipeline. Leave that out.")
        sequences = Sequences(job.batch, job.context, job.context - max(job.prompt_tokens, 1))
        rates = Roofline(job.card, model.dtype, model.forms, Calibration())
        self._costs = GradientCosts(params, sequences, training, rates)

        first, *others = map(kind_of, params.config.layers)
        self._later_layers = collections.Counter(others)
        work = Gradient(sequences, dataclasses.replace(training, optimizer="sgd"))
        given = params.config, str(model.dtype), self._layout, work, first
        self.programs: dict[LayerConfig | None, Program] = {None: Program.of(*given)}
        self.programs |= {kind: Program.of(*given, kind) for kind in self._later_layers}

    def plan(self, compiled: Compiled) -> TrainingPlan:
        of_one_layer = collections.Counter(compiled[self.programs[None]])
        counts = of_one_layer.copy()
        for kind, layers in self._later_layers.items():
            added = collections.Counter(compiled[self.programs[kind]]) - of_one_layer
            counts.update({collective: layers * times for collective, times in added.items()})
        collectives = [collective._replace(times=times) for collective, times in counts.items()]
        collectives.sort(key=lambda one: -one.seconds(self._job.interconnect))
        return TrainingPlan(
            job=self._job,
            **_strategy_fields(self._strategy, self._layout),
            memory=self._costs.memory(),
            room_bytes=self._room,
            work=self._costs.work(),
            collectives=tuple(collectives),
        )
