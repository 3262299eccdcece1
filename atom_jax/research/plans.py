"""What `plan` returns, and its tables."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from atom_jax.display import text_table
from atom_jax.research import pictures
from atom_jax.research.collectives import Collective
from atom_jax.research.gradient_costs import Memory, Training, Work
from atom_jax.research.hardware import Card, Interconnect
from atom_jax.research.timing import Sampling
from atom_jax.runner.memory import GIB
from atom_jax.sharding.rules import Table

_COLLECTIVE_COLUMNS = "collective", "in", "array on a device", "bytes", "devices", "times"
_MOST_LISTED = 12  # of a gradient's collectives


class Job(NamedTuple):
    """What a plan is for."""

    model: str
    dtype: str
    card: Card
    interconnect: Interconnect
    batch: int
    context: int
    prompt_tokens: int
    sampling: Sampling
    training: Training | None

    @property
    def tokens(self) -> int:
        """The tokens that a step computes."""
        return self.batch * self.context if self.training else self.batch + self.prompt_tokens

    @property
    def setting(self) -> str:
        return f"{self.model} in {self.dtype}, {self.card.name} over {self.interconnect.name}"

    def work(self, batch: str) -> str:
        """The step in words, for a batch of this size."""
        if self.training:
            return f"a step on {batch} sequences of {self.context:,} tokens\n{self.training}"
        work = [f"{batch} decodes at {self.context:,} tokens"] * (batch != "0")
        work += [f"{self.prompt_tokens:,} prompt tokens"] * bool(self.prompt_tokens)
        return f"a step of {' and '.join(work)}"

    def __str__(self) -> str:
        return f"{self.setting}; {self.work(f'{self.batch:,}')}"


class StagePlan(NamedTuple):
    """One stage of a plan. Bytes are those on each device, and seconds those of one microbatch."""

    layers: range
    weight_bytes: int
    workspace_bytes: int
    kv_bytes: int
    collectives: tuple[Collective, ...]
    compute_seconds: float
    collective_seconds: float


def _gib(size: float) -> str:
    return f"{size / GIB:.2f}"


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


def _cells(one: Collective) -> list[object]:
    array = f"{one.dtype}{list(one.shape)}"
    return [one.kind, one.part, array, f"{one.bytes:,}", one.devices, one.times]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Plan(abc.ABC):
    """One strategy's predicted costs for a job."""

    job: Job
    mesh: Mapping[str, int]
    rules: str  # their name
    table: Table  # the rules that split something

    @property
    @abc.abstractmethod
    def step_seconds(self) -> float: ...

    @property
    @abc.abstractmethod
    def fits(self) -> bool: ...

    @property
    @abc.abstractmethod
    def busy_seconds(self) -> tuple[float, float]:
        """How long a device computes in a step, and how long it is in collectives."""

    @property
    @abc.abstractmethod
    def memory_columns(self) -> dict[str, str]:
        """What a ranking shows of its memory."""

    @property
    def tokens_per_second(self) -> float:
        return self.job.tokens / self.step_seconds

    @property
    def options(self) -> dict[str, Any]:
        """The strategy as keywords for `LLM`, `load`, `shard` or `plan`."""
        return {"mesh": dict(self.mesh), "rules": {"cache_heads": None, **dict(self.table)}}

    @property
    def strategy(self) -> str:
        axes = " x ".join(f"{name} {size}" for name, size in self.mesh.items() if size > 1)
        splits_layers = any(axis not in ("replicas", "layers") for axis, _ in self.table)
        return (axes or "one device") + f", {self.rules} rules" * splits_layers

    @property
    def _speed(self) -> str:
        return f"Predicted step: {ms(self.step_seconds)} ms, {self.tokens_per_second:,.0f} tokens/s"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ShardingPlan(Plan):
    """What `plan` predicts for an engine's step. docs/planner.md#options lists its fields."""

    replicas: int
    microbatches: int  # into which a pipeline divides a replica's step
    stages: tuple[StagePlan, ...]
    kv_cache_tokens: int  # in each replica's pool
    needed_tokens: int  # of them, for the step: fewer with windows, more with recurrent states
    host_seconds: float  # to launch the step on every replica and stage

    @property
    def step_seconds(self) -> float:
        """The step's predicted time.

        It is the longest of three: one microbatch through every stage, every microbatch through the
        slowest stage, and the host's work, which overlaps the devices'.
        """
        times = [stage.compute_seconds + stage.collective_seconds for stage in self.stages]
        return max(sum(times), self.microbatches * max(times), self.host_seconds)

    @property
    def fits(self) -> bool:
        """Whether the weights, and the step's keys and values, fit in the devices' memory."""
        return self.kv_cache_tokens >= max(self.needed_tokens, 1)

    @property
    def busy_seconds(self) -> tuple[float, float]:
        share = self.microbatches / len(self.stages)
        computing = sum(stage.compute_seconds for stage in self.stages)
        return share * computing, share * sum(stage.collective_seconds for stage in self.stages)

    @property
    def memory_columns(self) -> dict[str, str]:
        return {
            "weights GiB": _gib(max(stage.weight_bytes for stage in self.stages)),
            "KV tokens": f"{self.kv_cache_tokens * self.replicas:,}",
        }

    def __repr__(self) -> str:
        stages, collectives = [], []
        for index, (layers, *sizes, found, compute, waiting) in enumerate(self.stages):
            span = f"{layers.start}-{layers.stop - 1}"
            stages.append([index, span, *map(_gib, sizes), ms(compute), ms(waiting)])
            collectives += [[index, *_cells(one)] for one in found]
        header = "stage", "layers", "weights GiB", "workspace GiB", "KV GiB", "compute ms"
        parts = [f"{self.job}\n{self.strategy}", text_table((*header, "collectives ms"), stages, 2)]
        if collectives:
            parts.append(text_table(("stage", *_COLLECTIVE_COLUMNS), collectives, 4))
        room = f"KV capacity: {self.kv_cache_tokens:,} tokens" + " a replica" * (self.replicas > 1)
        if not self.kv_cache_tokens:
            room += ". It does not fit: the weights leave no room"
        elif not self.fits:
            room += f". It does not fit: the step needs {self.needed_tokens:,}"
        pace = ", at the host's pace" * (self.host_seconds == self.step_seconds)
        return "\n\n".join([*parts, f"{room}.\n{self._speed}{pace}."])

    def _repr_html_(self) -> str:
        each = math.prod(self.mesh.values()) // (self.replicas * len(self.stages))
        stages = [
            (stage.layers, (stage.weight_bytes, stage.workspace_bytes, stage.kv_bytes))
            for stage in self.stages
        ]
        picture = pictures.devices(stages, self.replicas, each, self.job.card.memory_bytes)
        return pictures.with_text(picture, repr(self))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TrainingPlan(Plan):
    """The plan of a training step. Bytes and operations are those of each device."""

    memory: Memory
    room_bytes: int  # of the GPU's memory, that the step may use
    work: Work
    collectives: tuple[Collective, ...]  # the slowest first

    @property
    def busy_seconds(self) -> tuple[float, float]:
        link = self.job.interconnect
        return self.work.seconds, sum(one.seconds(link) for one in self.collectives)

    @property
    def step_seconds(self) -> float:
        return sum(self.busy_seconds)

    @property
    def fits(self) -> bool:
        return sum(self.memory) <= self.room_bytes

    @property
    def mfu(self) -> float:
        """Model FLOPs utilisation: the data sheet's share that the step gets, without remat's."""
        return self.work.model_flops / self.step_seconds / self.job.card.flops_per_s

    @property
    def memory_columns(self) -> dict[str, str]:
        return {"weights GiB": _gib(self.memory.weights), "in all GiB": _gib(sum(self.memory))}

    def __repr__(self) -> str:
        header = [*(f"{name} GiB" for name in Memory._fields), "TFLOP"]
        row = [*map(_gib, self.memory), f"{self.work.flops / 1e12:,.1f}"]
        times = "compute ms", "collectives ms"
        costs = text_table([*header, *times], [[*row, *map(ms, self.busy_seconds)]], 0)
        parts = [f"{self.job}\n{self.strategy}", costs]
        if listed := [_cells(one) for one in self.collectives[:_MOST_LISTED]]:
            more = sum(one.times for one in self.collectives[_MOST_LISTED:])
            parts.append(
                text_table(_COLLECTIVE_COLUMNS, listed, 3) + f"\nand {more} more" * bool(more)
            )
        room = f"Memory: {_gib(sum(self.memory))} of {_gib(self.room_bytes)} GiB a device"
        room += "" if self.fits else ". It does not fit"
        return "\n\n".join([*parts, f"{room}.\n{self._speed}, an MFU of {self.mfu:.0%}."])
