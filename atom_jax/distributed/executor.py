"""An executor whose devices lie on several hosts.

The first host alone takes requests and schedules. It sends each plan to the others, which launch
the same programs in the same order.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from atom_jax.config import EngineOptions
from atom_jax.distributed import hosts
from atom_jax.distributed.transport import HostLostError
from atom_jax.models import paths
from atom_jax.models.graph import Weights
from atom_jax.requests import Request, StructuredOutputsParams
from atom_jax.runner import Executor, LaunchedStep, RunnerSpec, StepOutput, memory
from atom_jax.runner.runner import PendingStep
from atom_jax.runner.sampler import Masks
from atom_jax.scheduler import Plan
from atom_jax.startup import quick_garbage_collection

T = TypeVar("T")

_FIRST_HOSTS_OPTIONS = "seed", "reorder_offline", "scheduling_policy"


class MultiHostExecutor(Executor):
    """An executor whose model spans several hosts.

    On the first host, every call is sent on. The others repeat the calls, in `follow`.
    """

    spans_hosts = True

    def __init__(
        self,
        spec: RunnerSpec,
        options: EngineOptions,
        weights: Weights,
        drafter_weights: Any = None,
    ) -> None:
        _check_hosts_agree(spec, options, weights)
        self._channel = hosts.Channel()
        self.follows = not self._channel.leads
        self._pending: PendingStep | None = None
        # Steps whose results lie on another host than the first, numbered alike on both.
        self._remote: dict[int, LaunchedStep] = {}
        self._steps = 0
        super().__init__(spec, options, weights, drafter_weights)

    def forward(self, plan: Plan) -> PendingStep:
        self._channel.send(("forward", _portable(plan)))
        return super().forward(plan)

    def sample(self, step: PendingStep, masks: Masks | None) -> LaunchedStep:
        self._channel.send(("sample", masks))
        return self._sample_here(step, masks)

    def _sample_here(self, step: PendingStep, masks: Masks | None) -> LaunchedStep:
        launched, holder = super().sample(step, masks), self._holder(step.plan)
        self._steps += 1
        if holder != 0 and self._channel.rank in (0, holder):
            self._remote[self._steps] = launched
        return launched

    def wait(self, step: LaunchedStep) -> StepOutput:
        if self._holder(step.plan) == 0:
            return step.wait()
        number, output = self._ask_holder("report", step)
        self._forget_up_to(number)
        return output

    def has_ended(self, step: LaunchedStep) -> bool:
        if self._holder(step.plan) == 0:
            return super().has_ended(step)
        return self._ask_holder("has ended", step)[1]

    def _ask_holder(self, question: str, step: LaunchedStep) -> tuple[int, Any]:
        """The number of a step on another host, and that host's answer."""
        number = next(number for number, known in self._remote.items() if known is step)
        self._channel.send((question, number))
        return number, self._channel.receive(self._holder(step.plan))

    def _holder(self, plan: Plan) -> int:
        """The first of the hosts on which a plan's last stage runs."""
        return self.runners[plan.replica].stages[-1].layout.hosts[0]

    def _forget_up_to(self, number: int) -> None:
        """A replica's steps are waited for in order, so no earlier one of its own will be."""
        replica = self._remote[number].plan.replica
        self._remote = {
            other: step
            for other, step in self._remote.items()
            if other > number or step.plan.replica != replica
        }

    @quick_garbage_collection()
    def follow(self) -> Any:
        """Repeat the first host's calls. Returns what it shares, or an error if it is gone."""
        with self.lock, self.in_lockstep():
            try:
                while True:
                    kind, value = self._channel.receive()
                    if kind == "share":
                        return value
                    self._repeat(kind, value)
            except HostLostError as ended:
                return ended

    def _repeat(self, kind: str, value: Any) -> None:
        if kind == "forward":
            self._pending = super().forward(value)
        elif kind == "sample":
            assert self._pending is not None
            self._sample_here(self._pending, value)
        elif value not in self._remote:  # the question is for another host
            return
        elif kind == "has ended":
            self._channel.send(super().has_ended(self._remote[value]))
        else:
            self._channel.send(self._remote[value].wait())
            self._forget_up_to(value)

    def together(self, work: Callable[[], T]) -> T:
        """The first host does `work`. The others run its steps, and get its result or its error."""
        with self.lock:  # another thread's steps would make the others' calls end in another order
            if not self.runners:
                self.allocate()
            if self.follows:
                if isinstance(result := self.follow(), Exception):
                    raise result
                return result
            try:
                self._channel.send(("share", result := work()))
            except BaseException as error:
                kind = type(error) if type(error) in (ValueError, TypeError) else RuntimeError
                self._tell_others(kind(f"On the first host: {error!r}"))
                raise
            return result

    def _tell_others(self, error: BaseException) -> None:
        with contextlib.suppress(HostLostError):
            self._channel.send(("share", error))

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        return self._channel.in_lockstep()

    def on_host_lost(self, callback: Callable[[], object]) -> None:
        self._channel.transport.on_end.append(callback)

    def fail(self, reason: str) -> None:
        """End every host's process."""
        self._channel.transport.fail(reason)

    def budget(self) -> memory.Budget | None:
        return hosts.least_budget(super().budget())

    def _fits(self) -> bool:
        """The hosts agreed on the pool's size once, and cannot change it."""
        return True

    def reload_model(self) -> None:
        """An edit to the model would reach only the host that it was made on."""

    def close(self) -> None:
        if not self.follows:
            self._tell_others(HostLostError("The first host closed this engine."))
        super().close()


def _portable(plan: Plan) -> Plan:
    """The plan without what only the first host needs, such as a schema that is a local class."""

    def stripped(request: Request) -> Request:
        if request.sampling.structured_outputs is None:
            return request
        sampling = request.sampling.clone()
        sampling.structured_outputs = StructuredOutputsParams(json_object=True)
        return request._replace(sampling=sampling)

    return plan._replace(
        chunks=tuple(
            c._replace(request=stripped(c.request)._replace(prompt=())) for c in plan.chunks
        ),
        admitted=tuple(a._replace(request=stripped(a.request), pages=()) for a in plan.admitted),
    )


def _check_hosts_agree(spec: RunnerSpec, options: EngineOptions, weights: Weights) -> None:
    """Hosts that differ would launch different programs, and wait for each other for ever."""
    facts = {
        name: value for name, value in vars(options).items() if name not in _FIRST_HOSTS_OPTIONS
    }
    facts |= {
        "model": dataclasses.astuple(spec.config),
        "dtype": str(spec.dtype),
        "quantization": paths.forms_of(weights),
        "tokenizer": spec.sampled_vocab_size,
        "mesh": str(spec.layout),
        "rules": spec.layout.rules,
        "pipeline_layers": spec.layout.stage_layers,
        "JAX version": jax.__version__,
    }
    first, *others = hosts.from_all({name: repr(value) for name, value in facts.items()})
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if first[name] != theirs.get(name)]:
            raise ValueError(
                f"Host {rank} differs from the first in {', '.join(differing)}. "
                "Start every host with the same model and options."
            )
