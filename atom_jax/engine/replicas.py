"""The part of an engine that every host runs: each replica's scheduler and runner, and no text.

The first host decides, and sends each call on. The scheduler is pure, so the same calls in the same
order make the same plans everywhere.
"""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from jaxtyping import Int

from atom_jax import scheduler
from atom_jax.engine.hosts import Channel
from atom_jax.engine.planning import plan_launch
from atom_jax.models.transformer import Weights
from atom_jax.outputs import FinishReason
from atom_jax.requests import Request, StructuredOutputsParams
from atom_jax.runner import Launched, Results, Runner, RunnerSpec

Method = TypeVar("Method", bound=Callable[..., Any])
Masks = Int[np.ndarray, "rows words"] | None
Rows = Int[np.ndarray, " rows"]
MakeMasks = Callable[[int, scheduler.Plan, Rows], Masks]


class Entry(NamedTuple):
    """A call of the scheduler: `function(state, *arguments)`."""

    time: float
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    admitted: tuple[int, ...] = ()  # by a step; a replay must come to the same


def _restart(state: scheduler.State, config: scheduler.SchedulerConfig) -> scheduler.State:
    return scheduler.new_state(config)


def _on_every_host(method: Method) -> Method:
    @functools.wraps(method)
    def call(self: "Replicas", *arguments: Any, **local: Any) -> Any:
        if self.channel is not None and self.channel.leads:
            self.channel.send((method.__name__, *arguments))
        return method(self, *arguments, **local)

    return cast(Method, call)


def _portable(request: Request) -> Request:
    """Only the first host matches a grammar, whose schema may be a class that others lack."""
    if request.sampling.structured_outputs is None:
        return request
    sampling = request.sampling.clone()
    sampling.structured_outputs = StructuredOutputsParams(json_object=True)
    return request._replace(sampling=sampling)


class Replicas:
    def __init__(
        self, spec: RunnerSpec, config: scheduler.SchedulerConfig, channel: Channel | None
    ) -> None:
        self.spec, self.channel = spec, channel
        self.runners: list[Runner] = []  # none while there is no pool
        self.weights: Sequence[Sequence[Weights]] = ()  # by replica and stage
        self.journals: dict[int, list[Entry]] = {}  # of the replicas that are being recorded
        self.clear(config)

    def clear(self, config: scheduler.SchedulerConfig) -> None:
        self.states = [scheduler.new_state(config)] * self.spec.layout.replicas
        self.in_flight = [collections.deque[Launched]() for _ in self.states]
        for index in range(len(self.states)):
            self._note(index, _restart, config)

    def _note(
        self,
        index: int,
        function: Callable[..., Any],
        *arguments: Any,
        admitted: Sequence[scheduler.Admission] = (),
    ) -> None:
        if (journal := self.journals.get(index)) is not None:
            ids = tuple(admission.request.id for admission in admitted)
            journal.append(Entry(time.perf_counter(), function, arguments, ids))

    def _apply(self, index: int, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(self.states[index], *arguments)
        self._note(index, function, *arguments)
        return result

    @_on_every_host
    def reset(self, policy: scheduler.Policy | None = None) -> None:
        config = self.states[0].config
        self.clear(dataclasses.replace(config, policy=policy or config.policy))

    @_on_every_host
    def new_epoch(self, recompute: bool) -> None:
        for index in range(len(self.states)):
            self.states[index] = self._apply(index, scheduler.new_epoch, recompute)

    def add(self, index: int, request: Request, generated: Sequence[int]) -> None:
        if self.channel is not None and self.channel.leads:
            self.channel.send(("add", index, _portable(request), generated))
        self.states[index] = self._apply(index, scheduler.add, request, tuple(generated))

    @_on_every_host
    def finish(self, index: int, request_id: int, reason: FinishReason) -> None:
        self.states[index], _ = self._apply(index, scheduler.finish, request_id, reason)

    @_on_every_host
    def launch(self, index: int, paced: bool, *, masks: MakeMasks | None = None) -> int:
        """Start a step, a burst, or a pipeline's batches. Returns how many are to be committed."""
        runner, weights = self.runners[index], self.weights[index]
        self.states[index], plans = plan_launch(self.states[index], runner, paced)
        for plan in plans if self.journals else ():
            self._note(index, scheduler.schedule, plan.max_tokens, admitted=plan.admitted)
        if not plans:  # it may have preempted
            self._note(index, scheduler.schedule)

        def masks_for(plan: scheduler.Plan, has_grammar: Rows) -> Masks:
            if not has_grammar.any():
                return None
            return self.follow() if masks is None else self.share(masks(index, plan, has_grammar))

        if len(plans) > 1:
            launched = runner.launch_burst(weights, plans)
        else:
            batches = (batch for plan in plans for batch in runner.batches(plan))
            launched = [runner.launch(weights, batch, masks_for) for batch in batches]
        self.in_flight[index].extend(launched)
        return len(launched)

    @_on_every_host
    def _report(self, index: int, host: int) -> Results:
        assert self.channel is not None
        return self.channel.collect(host, self.in_flight[index][0].read)

    def read(self, index: int) -> Results:
        """Wait for the oldest step in flight, which may have ended on another host."""
        host = self.runners[index].stages[-1].layout.hosts[0]
        if self.channel is None or host == 0:
            return self.in_flight[index][0].read()
        return self._report(index, host)

    @_on_every_host
    def commit(self, index: int, tokens: Rows) -> tuple[scheduler.Plan, scheduler.Events]:
        plan = self.in_flight[index].popleft().plan
        self.states[index], events = self._apply(index, scheduler.commit, plan, tokens)
        return plan, events

    @_on_every_host
    def forget_in_flight(self) -> None:
        for steps in self.in_flight:
            steps.clear()

    def share(self, value: Any) -> Any:
        """On the first host: what the others' `follow` returns."""
        if self.channel is not None:
            self.channel.send(("return", value))
        return value

    def follow(self) -> Any:
        """On the other hosts: repeat the first one's calls, until it shares a value."""
        assert self.channel is not None
        while True:
            name, *arguments = self.channel.receive()
            if name == "return":
                return arguments[0]
            getattr(self, name)(*arguments)
