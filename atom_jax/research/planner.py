"""`plan` and `rank_plans`: what sharding strategies would cost, from a config alone."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from atom_jax.checks import check_counts, is_count, refuse_unknown
from atom_jax.config import EngineOptions, ParallelOptions, parse_options
from atom_jax.models import paths
from atom_jax.research import candidates
from atom_jax.research.candidates import Model, Planned
from atom_jax.research.gradient_costs import Training
from atom_jax.research.hardware import CARDS, INTERCONNECTS, Card, Interconnect, look_up
from atom_jax.research.plans import Job, Plan
from atom_jax.research.rankings import Ranking
from atom_jax.research.step_planner import EnginePlanner, TrainingPlanner
from atom_jax.research.strategies import Strategy, strategies
from atom_jax.research.timing import Sampling
from atom_jax.research.virtual import collectives_of
from atom_jax.sharding import Rules

_TRAINING = [field.name for field in dataclasses.fields(Training)]
_LAYOUT = [field.name for field in dataclasses.fields(ParallelOptions)]
_OPTIONS = (*candidates.OPTIONS, "sampling_params", *_TRAINING)
_FOR_ANY_STEP = (*candidates.LOADING, "gpu_memory_utilization", *_LAYOUT)
_DECODES, _TRAINED_SEQUENCES, _CONTEXT = 256, 8, 1024  # by default

Planner = EnginePlanner | TrainingPlanner


def _training(options: Mapping[str, Any]) -> Training | None:
    """The options of training, if the step trains. Those of the other kind of step are refused."""
    given = {name: value for name, value in options.items() if value is not None}
    if "train" not in given:
        if unused := [name for name in given if name in _TRAINING]:
            raise ValueError(f"{unused[0]} is for a training step. Pass train='all' or 'lora' too.")
        return None
    if unused := [name for name in given if name not in (*_TRAINING, *_FOR_ANY_STEP)]:
        raise ValueError(f"{unused[0]} is for an engine's step. Leave out it, or train.")
    return Training(**{name: given[name] for name in _TRAINING if name in given})


def _check_sizes(job: Job, model: Planned) -> None:
    for name in ("batch", "context", "prompt_tokens"):
        if (value := getattr(job, name)) != 0 and not is_count(value):
            raise ValueError(f"{name} must be 0 or a positive integer; got {value!r}")
    if job.context > (most := model.config.context_length):
        raise ValueError(f"context={job.context} is above the model's {most} tokens.")
    if job.training and not (job.batch and job.context > max(job.prompt_tokens, 1)):
        raise ValueError("No token is scored. Set batch above 0, and context above prompt_tokens.")
    if not job.tokens:
        raise ValueError("The step is empty. Set batch or prompt_tokens above 0.")


def _jobs(
    model: Model,
    card: str | Card,
    link: str | Interconnect | None,
    batches: Sequence[int | None],
    context: int | None,
    prompt_tokens: int,
    options: Mapping[str, Any],
) -> tuple[Planned, list[Job]]:
    """The model, and a job for each batch size."""
    training, sampling = _training(options), Sampling.of(options.get("sampling_params"))
    planned = candidates.read(model, parse_options(_of_engine(options)).loading)
    if training and not training.rank and planned.forms:
        raise ValueError("Quantised matrices have no gradient. Pass train='lora'.")
    card, default_batch = look_up(card, CARDS), _TRAINED_SEQUENCES if training else _DECODES
    jobs = [
        Job(
            model=planned.name,
            dtype=" and ".join([*paths.kinds_in(planned.forms), str(planned.dtype)]),
            card=card,
            interconnect=look_up(link or card.interconnect, INTERCONNECTS),
            batch=default_batch if batch is None else batch,
            context=min(_CONTEXT, planned.config.context_length) if context is None else context,
            prompt_tokens=prompt_tokens,
            sampling=sampling,
            training=training,
        )
        for batch in batches
    ]
    for job in jobs:
        _check_sizes(job, planned)
    return planned, jobs


def _of_engine(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in (*candidates.OPTIONS, *_LAYOUT) if name in options}


def _planner(model: Planned, job: Job, strategy: Strategy, options: EngineOptions) -> Planner:
    return (TrainingPlanner if job.training else EnginePlanner)(model, job, strategy, options)


def _plans(planners: Sequence[Planner]) -> list[Plan]:
    """Each planner's plan. All their programs are compiled at once, since that starts a process."""
    compiled = collectives_of([each for one in planners for each in one.programs.values()])
    return [planner.plan(compiled) for planner in planners]


def plan(
    model: Model,
    mesh: Any = None,
    rules: str | Rules | None = None,
    *,
    card: str | Card = "h100",
    interconnect: str | Interconnect | None = None,
    batch: int | None = None,
    context: int | None = None,
    prompt_tokens: int = 0,
    **options: Any,
) -> Any:
    """Memory, collectives and the predicted time of one step. No weight is read and no GPU needed.

    The result is a `ShardingPlan`, or with `train` a `TrainingPlan`.

    Args:
        model: A Hub id, a folder or a `Params`.
        mesh: A mesh, or a dict of its sizes.
        batch: The step's sequences, in all replicas together: 256, or in training 8.
        context: Each sequence's tokens. By default 1,024, if the model allows.
        prompt_tokens: Prompt tokens that the same step prefills. In training, the tokens of each
            sequence that are not scored.
        options: `train="all"` or `"lora"` plans a training step. docs/planner.md lists the others.

    Example:
        print(atom_jax.plan(model, {"pipeline": 2, "tensor": 4}, card="a100-80gb"))
        print(atom_jax.plan(model, {"data": 8}, train="lora", batch=64, context=2048))
    """
    refuse_unknown(options, (*_OPTIONS, *_LAYOUT), "planning option")
    planned, (job,) = _jobs(model, card, interconnect, [batch], context, prompt_tokens, options)
    _, parallel, _, running = parse_options(_of_engine(options) | {"mesh": mesh, "rules": rules})
    layout = getattr(model, "layout", None)
    if parallel == ParallelOptions() and layout is not None and layout.mesh is not None:
        parallel = layout.options
    (found,) = _plans([_planner(planned, job, Strategy("", parallel), running)])
    return found


def rank_plans(
    model: Model,
    devices: int,
    *,
    card: str | Card = "h100",
    interconnect: str | Interconnect | None = None,
    batch: int | Iterable[int] | None = None,
    context: int | None = None,
    prompt_tokens: int = 0,
    **options: Any,
) -> Ranking:
    """Rank `plan`'s results for every mesh of that many devices, under each table of rules.

    Args:
        model: As for `plan`.
        devices: How many devices each mesh has.
        batch: One size, or several. With several, `Ranking.plot` draws latency against throughput.
        options: `rules` has tables of your own, to try beside the built-in ones: one, a list, or a
            dict from names to tables. Each is tried on every mesh with the axes that it names.
            The other keywords are `plan`'s.

    Example:
        mine = {**atom_jax.RULES["megatron"], "mlp": ("wide", "tensor")}
        best = atom_jax.rank_plans(model, devices=4, rules={"wide": mine})[0]
        llm = atom_jax.LLM(model, **best.options)
    """
    refuse_unknown(options, (*_OPTIONS, "rules"), "ranking option")
    check_counts(devices=devices or 0)
    own_rules = options.pop("rules", None)
    batches = list(dict.fromkeys(batch)) if isinstance(batch, Iterable) else [batch]
    if not batches:
        raise ValueError("batch is empty. Pass at least one size.")
    planned, jobs = _jobs(model, card, interconnect, batches, context, prompt_tokens, options)
    running, planners, refusals = parse_options(_of_engine(options)).running, [], []
    for strategy in strategies(planned.config, devices, own_rules, bool(jobs[0].training)):
        for job in jobs:
            try:
                planners.append(_planner(planned, job, strategy, running))
            except ValueError as refusal:
                refusals.append(refusal)
    if not planners:
        raise refusals[0]
    return Ranking(sorted(_plans(planners), key=lambda p: (not p.fits, -p.tokens_per_second)))
