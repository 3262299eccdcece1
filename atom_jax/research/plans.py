"""What the planner returns, and its tables."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from atom_jax.display import text_table
from atom_jax.research import pictures
from atom_jax.research.collectives import Collective
from atom_jax.research.hardware import Card, Interconnect
from atom_jax.runner.memory import GIB


class Job(NamedTuple):
    """What a plan is for."""

    model: str
    dtype: str
    card: Card
    interconnect: Interconnect
    batch: int
    context: int
    prompt_tokens: int

    def __str__(self) -> str:
        work = [f"{self.batch:,} decodes at {self.context:,} tokens"] * bool(self.batch)
        work += [f"{self.prompt_tokens:,} prompt tokens"] * bool(self.prompt_tokens)
        hardware = f"{self.card.name} over {self.interconnect.name}"
        return f"{self.model} in {self.dtype}, {hardware}; a step of {' and '.join(work)}"


class StagePlan(NamedTuple):
    """Bytes are those on each of the stage's devices, and seconds those of one batch."""

    layers: range
    weight_bytes: int
    workspace_bytes: int
    kv_bytes: int
    collectives: tuple[Collective, ...]
    compute_seconds: float
    collective_seconds: float


def _gib(size: float) -> str:
    return f"{size / GIB:.2f}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ShardingPlan:
    job: Job
    mesh: Mapping[str, int]
    rules: str  # a built-in name, or "own"
    replicas: int
    batches: int  # into which a pipeline divides a replica's step
    stages: tuple[StagePlan, ...]
    kv_cache_tokens: int  # in each replica's pool
    needed_tokens: int  # of them, for the step: fewer with windows, more with recurrent states

    @property
    def step_seconds(self) -> float:
        """A batch must pass every stage, and every batch the slowest one."""
        times = [stage.compute_seconds + stage.collective_seconds for stage in self.stages]
        return max(sum(times), self.batches * max(times))

    @property
    def tokens_per_second(self) -> float:
        return (self.job.batch + self.job.prompt_tokens) / self.step_seconds

    @property
    def fits(self) -> bool:
        """Whether the weights and the step's keys and values do."""
        return self.kv_cache_tokens >= max(self.needed_tokens, 1)

    @property
    def strategy(self) -> str:
        axes = " x ".join(f"{name} {size}" for name, size in self.mesh.items() if size > 1)
        split = math.prod(self.mesh.values()) > self.replicas * len(self.stages)
        return (axes or "one device") + f", {self.rules} rules" * split

    def __repr__(self) -> str:
        stages, collectives = [], []
        for index, (layers, *sizes, found, compute, waiting) in enumerate(self.stages):
            span = f"{layers.start}-{layers.stop - 1}"
            stages.append([index, span, *map(_gib, sizes), _ms(compute), _ms(waiting)])
            for one in found:
                array = f"{one.dtype}{list(one.shape)}"
                collectives.append([index, *one[:2], array, f"{one.bytes:,}", *one[-2:]])
        header = "stage", "layers", "weights GiB", "workspace GiB", "KV GiB", "compute ms"
        parts = [f"{self.job}\n{self.strategy}", text_table((*header, "collectives ms"), stages, 2)]
        if collectives:
            header = "stage", "collective", "in", "array on a device", "bytes", "devices"
            parts.append(text_table((*header, "times"), collectives, 4))
        room = f"KV capacity: {self.kv_cache_tokens:,} tokens" + " a replica" * (self.replicas > 1)
        if not self.kv_cache_tokens:
            room += ". It does not fit: the weights leave no room"
        elif not self.fits:
            room += f". It does not fit: the step needs {self.needed_tokens:,}"
        speed = f"{_ms(self.step_seconds)} ms, {self.tokens_per_second:,.0f} tokens/s"
        return "\n\n".join([*parts, f"{room}.\nPredicted step: {speed}."])

    def _repr_html_(self) -> str:
        each = math.prod(self.mesh.values()) // (self.replicas * len(self.stages))
        stages = [(stage.layers, stage[1:4]) for stage in self.stages]
        picture = pictures.devices(stages, self.replicas, each, self.job.card.memory_bytes)
        return pictures.with_text(picture, repr(self))


class Ranking(list[ShardingPlan]):
    """Plans from the fastest to the slowest; those that do not fit come last."""

    def __repr__(self) -> str:
        rows = [
            [
                plan.strategy,
                _gib(max(stage.weight_bytes for stage in plan.stages)),
                f"{plan.kv_cache_tokens * plan.replicas:,}",
                _ms(plan.step_seconds),
                f"{plan.tokens_per_second:,.0f}" if plan.fits else "does not fit",
            ]
            for plan in self
        ]
        header = "strategy", "weights GiB", "KV tokens", "predicted ms", "predicted tokens/s"
        return "\n\n".join([*(str(plan.job) for plan in self[:1]), text_table(header, rows, 1)])

    def _repr_html_(self) -> str:
        bars = []
        for plan in (plan for plan in self if plan.fits):
            columns = zip(*(stage[-2:] for stage in plan.stages), strict=True)
            busy = [sum(column) * plan.batches / len(plan.stages) for column in columns]
            bars.append((plan.strategy, [*busy, max(plan.step_seconds - sum(busy), 0)]))
        return pictures.with_text(pictures.step_times(bars) if bars else "", repr(self))
