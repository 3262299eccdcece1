"""Watching a real engine: its scheduler's calls, to be replayed, and a profiler's trace."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from atom_jax import scheduler
from atom_jax.checks import is_integer
from atom_jax.engine import AsyncLLMEngine, LLMEngine
from atom_jax.research.runs import Run, Tally
from atom_jax.research.traces import TraceRequest
from atom_jax.scheduler import Plan, State
from atom_jax.scheduler.driver import Call


class Entry(NamedTuple):
    """A recorded call of the scheduler: `function(state, *arguments)`."""

    time: float
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_step: bool  # whether it planned any rows
    admitted: tuple[int, ...]  # by that step; a replay must come to the same

    @classmethod
    def of(cls, call: Call) -> "Entry":
        is_step = isinstance(call.result, Plan) and call.result.num_rows > 0
        return cls(
            time.perf_counter(), call.function, call.arguments, is_step, _admitted(call.result)
        )


def _admitted(result: object) -> tuple[int, ...]:
    admitted = result.admitted if isinstance(result, Plan) else ()
    return tuple(admission.request.id for admission in admitted)


class Replayed(NamedTuple):
    """A step: `state` is the scheduler's once it had made `plan`."""

    time: float
    state: State
    plan: Plan


class Recording:
    """What `record` gives: a sequence of steps, each with its `time`, `plan` and `state`.

    No state is stored: each is computed again from the first.
    """

    def __init__(self, first: State, journal: list[Entry]) -> None:
        self._first, self._journal, self._began = first, journal, time.perf_counter()

    def _calls(self) -> Iterator[tuple[float, Entry, State, Any]]:
        """Replay each scheduler call, yielding the state after it and its plan or events."""
        state = self._first
        for entry in self._journal[:]:
            result = entry.function(state, *entry.arguments)
            state, found = result if isinstance(result, tuple) else (result, None)
            if _admitted(found) != entry.admitted:
                raise RuntimeError(
                    "The replay admits other requests than the run did. To be replayed, a "
                    "scheduling policy must depend on its arguments alone."
                )
            yield entry.time - self._began, entry, state, found

    def __iter__(self) -> Iterator[Replayed]:
        for now, _, state, found in self._calls():
            if isinstance(found, Plan) and found.num_rows:
                yield Replayed(now, state, found)

    def __len__(self) -> int:
        return sum(entry.is_step for entry in self._journal)

    def replay(self, step: int) -> Replayed:
        """One step's time, plan and scheduler state. A negative `step` counts from the end."""
        if not is_integer(step) or not -(count := len(self)) <= step < count:
            raise IndexError(f"There is no step {step!r:.60}: {len(self)} were recorded.")
        return next(itertools.islice(self, step % count, None))

    __getitem__ = replay

    def run(self) -> Run:
        """The report and plots that `simulate` gives, with the real times."""
        tally, state, now = Tally(), self._first, 0.0
        for now, entry, state, found in self._calls():
            if entry.function is scheduler.add:
                tally.arrive(entry.arguments[0], now, entry.arguments[0].id)
            elif isinstance(found, scheduler.Events):
                tally.commit(found, now)
                if found.finished and state.idle:
                    tally.rest(state, now)
            elif found is not None and (found.num_rows or found.preempted):
                tally.plan(state, found, now)
        return tally.run(state.config.num_pages * state.config.page_size, {})

    def trace(self) -> list[TraceRequest]:
        """The requests that arrived, with the output lengths that they had, for `simulate`."""
        added = (entry.arguments[0] for entry in self._journal if entry.function is scheduler.add)
        prompts = {request.id: request.prompt for request in added}
        rows = self.run().requests[["id", "arrival", "output_tokens", "priority"]].tolist()
        return [TraceRequest(arrival, prompts[i], *rest) for i, arrival, *rest in rows]

    def __repr__(self) -> str:
        return f"Recording({len(self):,} steps)"


@contextlib.contextmanager
def record(llm: LLMEngine | AsyncLLMEngine, replica: int = 0) -> Iterator[Recording]:
    """Record every call of an engine's scheduler within a `with` block, as a `Recording`.

    Args:
        llm: An `LLM` or an `AsyncLLMEngine`.
        replica: Whose scheduler to record, under data parallelism.

    Example:
        with atom_jax.record(llm) as recording:
            llm.generate(prompts)
        trace = recording.trace()  # for `simulate`
    """
    if not isinstance(llm, LLMEngine | AsyncLLMEngine):
        raise TypeError(f"record needs an LLM or an AsyncLLMEngine; got {type(llm).__name__}.")
    thread = llm._thread if isinstance(llm, AsyncLLMEngine) else None
    engine = thread.engine if thread else llm._engine  # type: ignore[union-attr]
    replicas, journal = engine.scheduler.replicas, list[Entry]()
    if not is_integer(replica) or not 0 <= replica < len(replicas):
        raise ValueError(f"replica must be from 0 to {len(replicas) - 1}; got {replica!r}")
    recorded = replicas[replica]

    def begin() -> Recording:
        with engine.lock:
            if recorded.observer is not None:
                raise RuntimeError("This engine is being recorded already. End that one first.")
            recorded.observer = lambda call: journal.append(Entry.of(call))
            return Recording(recorded.state, journal)

    # A busy engine thread seldom lets go of its lock, but runs commands between steps.
    recording = thread.call(begin).result() if thread else begin()
    try:
        yield recording
    finally:
        recorded.observer = None


@contextlib.contextmanager
def profile(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Write a trace of the block into `folder`, for XProf and for Perfetto.

    Example:
        with atom_jax.profile("trace"):
            atom_jax.generate(params, "Rivers flow")
    """
    Path(folder).mkdir(parents=True, exist_ok=True)  # fails now, not after the work
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # tracing each Python call would leave the device waiting
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield
