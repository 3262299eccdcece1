"""Putting an engine together: the model, its executor and its scheduler."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from atom_jax import distributed, scheduler
from atom_jax.checkpoints import open_model
from atom_jax.checkpoints.metadata import with_generation_options
from atom_jax.config import EngineOptions, LoadOptions, parse_options
from atom_jax.engine import recovery
from atom_jax.engine.core import Engine
from atom_jax.engine.drafters import drafter_for
from atom_jax.engine.input_processor import default_sampling
from atom_jax.engine.replicated import ReplicatedEngine
from atom_jax.models import Params
from atom_jax.models.graph import Weights
from atom_jax.models.quantizing import cast
from atom_jax.models.sharded import placed
from atom_jax.runner import Executor, RunnerSpec, runner_spec, sizing
from atom_jax.runner.speculation.proposer import Drafter
from atom_jax.startup import before_using_jax

Model = str | os.PathLike[str] | Params  # a Hub id, a folder, or loaded weights


def reorders(options: EngineOptions) -> bool:
    """Whether the longest requests start first. Another policy is itself an order."""
    return options.reorder_offline and options.scheduling_policy in ("fcfs", scheduler.first_come)


def make_engine(
    spec: RunnerSpec,
    options: EngineOptions,
    weights: Weights,
    drafter: Drafter | None = None,
    *,
    streaming: bool = False,
) -> Engine:
    """An engine with no pool yet. A `streaming` one gets its requests singly, not in batches."""
    on_one_host = len(spec.layout.hosts) == 1
    executor_class = Executor if on_one_host else distributed.MultiHostExecutor
    executor = executor_class(spec, options, weights, drafter.weights if drafter else None)
    policy = scheduler.policy_of(options.scheduling_policy)
    if streaming and reorders(options):  # a batch is sorted before it is added
        policy = scheduler.longest_first
    config, stages = executor.scheduler_config(policy), len(spec.layout.stages)
    replicas = [
        scheduler.Scheduler(config, cascade=spec.cascade, stages=stages)
        for _ in range(spec.layout.replicas)
    ]
    if len(replicas) == 1:
        return Engine(executor, replicas[0], policy)
    return ReplicatedEngine(executor, distributed.ReplicatedScheduler(replicas), policy)


def name_of(model: Model, options: EngineOptions) -> str:
    """What metrics call the model."""
    if options.served_model_name:
        return options.served_model_name[0]
    return model.config.model_type if isinstance(model, Params) else os.fspath(model)


def _with_generation_options(params: Params, options: EngineOptions) -> Params:
    source, overrides = options.generation_config, options.override_generation_config
    if source == "auto" and not overrides:
        return params
    generation = with_generation_options(params.generation, source, overrides)
    params = dataclasses.replace(params, generation=generation)
    default_sampling(params)  # a bad value is refused now, and not in each request
    return params


def start_engine(
    model: Model, options: Mapping[str, Any], *, streaming: bool = False
) -> tuple[Engine, Params]:
    """Load a model and start an engine on it, from the keyword arguments of `LLM`."""
    before_using_jax()
    loading, parallel, cluster, running = parse_options(options)
    if isinstance(model, Params) and loading != LoadOptions(dtype=loading.dtype):
        raise ValueError(
            "These Params are loaded already, so of the loading options only dtype applies. "
            "Pass the others to atom_jax.load, or use atom_jax.quantize."
        )
    scheduler.policy_of(running.scheduling_policy)  # a wrong one is refused before any loading
    distributed.join(cluster)
    recovery.reclaim_idle_pools()  # before the weights need the room
    if isinstance(model, Params):
        params, load_weights = placed(model, parallel), None
        if loading.dtype != "auto":
            params = cast(params, loading.dtype)
    else:
        params, load_weights = open_model(model, loading, parallel, running.use_tqdm_on_load)
    params = _with_generation_options(params, running)
    assert params.layout is not None
    if len(params.layout.hosts) < (cluster.nnodes or 1):
        raise ValueError(
            f"nnodes={cluster.nnodes}, but the model lies on one host. Set tensor_parallel_size, "
            "pipeline_parallel_size or data_parallel_size to the hosts' devices."
        )

    checkpoint = None if isinstance(model, Params) else model
    drafter = drafter_for(
        running.speculative_config, params, loading, checkpoint, running.use_tqdm_on_load
    )
    spec = runner_spec(params, running, None, drafter)
    running = sizing.with_pool_in_pages(spec, running)
    engine = make_engine(spec, running, params.weights, drafter, streaming=streaming)
    with engine.lock:
        # On a CPU it takes minutes. That is worth it only where streams would stall later.
        if running.compiles_at_startup(by_default=spec.fused or streaming):
            engine.executor.warm_up(load_weights, make_room=recovery.reclaim_idle_pools)
            engine.reset_prefix_cache()  # which gives the scheduler the pool's final size
        elif load_weights is not None:
            engine.executor.weights = load_weights()
        recovery.make_ready(engine)
    return engine, dataclasses.replace(params, weights=engine.executor.weights)
