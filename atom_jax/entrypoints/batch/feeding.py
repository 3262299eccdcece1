"""Keeping one engine full from a stream of rows."""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

from atom_jax.engine import LLMEngine
from atom_jax.engine.offline import in_starting_order
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.batch.cells import Row
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.tables import Table
from atom_jax.entrypoints.batch.tasks import Started, Task

# Spent on new rows between two steps. A full engine's step hides the first.
_SECONDS_WHEN_FULL, _SECONDS_WHEN_NOT = 0.005, 0.05


def rows_in(
    table: Table, columns: Sequence[str], ranges: Iterable[range]
) -> Iterator[tuple[int, Row]]:
    rows, at = enumerate(table.rows(columns)), 0
    for wanted in ranges:
        yield from itertools.islice(rows, wanted.start - at, wanted.stop - at)
        at = wanted.stop


def answer(
    llm: LLMEngine, task: Task, rows: Iterator[tuple[int, Row]]
) -> Generator[list[Answer], None, None]:
    """The rows that each step finished. Twice as many sequences as can run are in the engine."""
    llm._check_leads()
    task.bind(llm._inputs())
    engine, owners = llm._engine, dict[RequestState, Started]()
    spec = engine.executor.spec
    full, sequences, more = spec.max_num_seqs * spec.layout.replicas, 0, True
    try:
        while more or owners:
            ended, new = list[Started](), list[RequestState]()
            seconds = _SECONDS_WHEN_FULL if sequences >= full else _SECONDS_WHEN_NOT
            until = time.perf_counter() + seconds
            while more and sequences < 2 * full and time.perf_counter() < until:
                if more := (row := next(rows, None)) is not None:
                    started = task.start(*row)
                    ended += [] if started.requests else [started]
                    owners |= dict.fromkeys(started.requests, started)
                    sequences += sum(len(request.sequences) for request in started.requests)
                    new += started.requests
            with engine.lock:
                if new:
                    engine.add(in_starting_order(engine, new))
                if engine.busy:
                    llm._step()
                # Another thread's steps may have finished some too.
                finished = [request for request in owners if request.finished]
            for request in finished:
                started, sequences = owners.pop(request), sequences - len(request.sequences)
                ended += [] if any(other in owners for other in started.requests) else [started]
            yield [_finish(started) for started in ended]
    finally:
        engine.abort(owners)


def _finish(started: Started) -> Answer:
    outputs = [request.output() for request in started.requests]
    for request in started.requests:
        request.sequences.clear()  # they refer back to it, which would leave both to the collector
    return started.finish(outputs)
