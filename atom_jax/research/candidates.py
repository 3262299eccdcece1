"""A model that is only a config, and the engine that would run it under one layout."""

import dataclasses
import math
import os
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp

from atom_jax.checkpoints.model import StoredModel
from atom_jax.config import EngineOptions, LoadOptions, ParallelOptions
from atom_jax.models import ModelConfig, Params, paths, placing
from atom_jax.models.paths import Forms
from atom_jax.research.timing import Step
from atom_jax.runner import RunnerSpec, memory, runner_spec
from atom_jax.runner.buckets import MEMORY_BOUND_TOKENS
from atom_jax.sharding import abstract_layout

Model = str | os.PathLike[str] | Params

LOADING = "dtype", "quantization", "revision", "hf_overrides", "trust_remote_code"
OPTIONS = (
    *LOADING,
    "kv_cache_dtype",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "num_scheduler_steps",
)


class _Device(NamedTuple):
    """Enough of a GPU for the engine to choose its buckets and kernels."""

    platform: str = "gpu"
    device_kind: str = "planned"
    compute_capability: str = "8.0"


class Planned(NamedTuple):
    """A model as the planner knows it, with no weights."""

    name: str
    config: ModelConfig
    dtype: jnp.dtype  # on a GPU
    forms: Forms

    def laid_out(self, parallel: ParallelOptions) -> Params:
        """The shapes of the weights on an abstract mesh."""
        layout = abstract_layout(parallel, len(self.config.layers), placing.extents(self.config))
        config = placing.fitted(self.config, layout)
        return Params(placing.shapes(config, layout, self.dtype, self.forms), config, layout=layout)


class Candidate(NamedTuple):
    """An engine that could be built, and the step that it is planned for."""

    spec: RunnerSpec
    step: Step  # what passes through the stages together
    microbatches: int  # of each replica, in a step
    forms: Forms


def read(model: Model, loading: LoadOptions) -> Planned:
    """What the planner needs of a Hub id, a folder, a `config.json` or `Params`."""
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


def candidate_for(
    model: Planned,
    parallel: ParallelOptions,
    options: EngineOptions,
    batch: int = 1,
    context: int = 0,
    prompt_tokens: int = 0,
) -> Candidate:
    """The engine under one layout, and its share of a step of all the replicas."""
    spec = runner_spec(model.laid_out(parallel), options, _Device())
    decodes, prompt = (math.ceil(n / spec.layout.replicas) for n in (batch, prompt_tokens))
    for name, size in (("max_num_batched_tokens", decodes + prompt), ("max_num_seqs", decodes)):
        if size > getattr(spec, name):
            if getattr(options, name):
                raise ValueError(f"A replica's step needs {name}={size}. Raise it, or drop it.")
            spec = dataclasses.replace(spec, **{name: size})  # type: ignore[arg-type]
    microbatches = min(
        len(spec.layout.stages), max(decodes, math.ceil(prompt / MEMORY_BOUND_TOKENS))
    )
    decodes, prompt = math.ceil(decodes / microbatches), math.ceil(prompt / microbatches)
    step = Step(decodes, decodes * context, ((0, prompt),) if prompt else ())
    return Candidate(spec, step, microbatches, model.forms)


def pool_of(
    candidate: Candidate, memory_bytes: float, share: float
) -> tuple[int, list[memory.Budget]]:
    """A candidate's pool in pages, and each stage's budget."""
    spec, layout, budgets = candidate.spec, candidate.spec.layout, []
    total = int(memory_bytes)
    for stage in range(len(layout.stages)):
        weights = placing.shapes(spec.config, layout, spec.dtype, candidate.forms, stage)
        device = memory.DeviceMemory(total, total - memory.weight_bytes(spec, weights), cap=total)
        budgets.append(memory.budget_of(spec, stage, weights, device, share))
    return memory.pool_pages(spec, min(budget.pages for budget in budgets)), budgets
