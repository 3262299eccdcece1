"""`Scheduler`: the current state of a live engine's scheduler, and the calls that advance it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from numpy.typing import ArrayLike

from atom_jax.outputs import FinishReason
from atom_jax.requests import Request
from atom_jax.scheduler import lifecycle
from atom_jax.scheduler.cascade import CascadeGroups
from atom_jax.scheduler.commit import Events, commit
from atom_jax.scheduler.config import SchedulerConfig
from atom_jax.scheduler.microbatches import divide
from atom_jax.scheduler.plan import Column, Plan
from atom_jax.scheduler.schedule import schedule
from atom_jax.scheduler.state import State

_LEAST_MICROBATCH = 256  # tokens; cutting prefill finer would only read the weights more often


class Call(NamedTuple):
    """A transition of the state: `function(state, *arguments)`, and its plan or events."""

    function: Callable[..., Any]
    arguments: tuple[object, ...]
    result: Plan | Events | None


class SchedulerInterface(Protocol):
    """What an engine asks of its scheduler. See the pure functions of these names."""

    @property
    def replicas(self) -> list["Scheduler"]:
        """Each replica's own scheduler, for metrics and recording."""

    def add(self, request: Request, generated: Iterable[int] = ()) -> None: ...

    def schedule(self) -> list[Plan]:
        """The next step: one plan, or on a mesh one for each micro-batch of each replica."""

    def commit(self, plan: Plan, tokens: ArrayLike, counts: Column) -> Events: ...

    def finish(self, request_id: int, reason: FinishReason) -> None: ...

    def new_epoch(self, recompute: bool) -> None: ...

    def restart(self, config: SchedulerConfig) -> None:
        """Forget every request and every cached page."""


def _restart(_: State, config: SchedulerConfig) -> State:
    return lifecycle.new_state(config)


class Scheduler:
    """Keeps the latest `State`. Every decision is made by the pure functions that it calls."""

    def __init__(self, config: SchedulerConfig, *, cascade: bool = False, stages: int = 1) -> None:
        self.state, self._stages = lifecycle.new_state(config), stages
        self.observer: Callable[[Call], object] | None = None  # for `atom_jax.record`
        self._cascade = CascadeGroups(config.max_num_seqs) if cascade else None

    @property
    def replicas(self) -> list["Scheduler"]:
        return [self]

    def _apply(self, function: Callable[..., Any], *arguments: object) -> Any:
        returned = function(self.state, *arguments)
        self.state, result = (returned, None) if isinstance(returned, State) else returned
        if self.observer is not None:
            self.observer(Call(function, arguments, result))
        return result

    def add(self, request: Request, generated: Iterable[int] = ()) -> None:
        self._apply(lifecycle.add, request, tuple(generated))

    def schedule(self) -> list[Plan]:
        plan: Plan = self._apply(schedule)
        if not plan.num_rows:
            return []
        config = self.state.config
        least = min(_LEAST_MICROBATCH, config.max_num_batched_tokens // self._stages)
        plans = divide(plan, self._stages, least)
        if self._cascade is None:
            return plans
        for admission in plan.admitted:
            self._cascade.enter(admission.slot, admission.pages)
        return [self._cascade.arrange(each, config.page_size) for each in plans]

    def commit(self, plan: Plan, tokens: ArrayLike, counts: Column) -> Events:
        return self._apply(commit, plan, tokens, counts)

    def finish(self, request_id: int, reason: FinishReason) -> None:
        self._apply(lifecycle.finish, request_id, reason)

    def new_epoch(self, recompute: bool) -> None:
        self._apply(lifecycle.new_epoch, recompute)

    def restart(self, config: SchedulerConfig) -> None:
        self._apply(_restart, config)
        if self._cascade is not None:
            self._cascade = CascadeGroups(config.max_num_seqs)
