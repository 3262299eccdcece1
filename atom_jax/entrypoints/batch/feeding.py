"""Keeping one engine full from a stream of rows."""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

from atom_jax.engine import LLMEngine
from atom_jax.engine.job import Job
from atom_jax.engine.planning import longest_first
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
    """The rows that each step finished. Twice as many samples as can run are in the engine."""
    llm._check_leads()
    task.bind(llm._intake())
    engine, updates, owners = llm._engine, dict[Job, None](), dict[Job, Started]()
    full, samples, more = engine.spec.max_num_seqs * engine.spec.layout.replicas, 0, True
    try:
        while more or owners:
            ended, new = list[Started](), list[Job]()
            until = time.perf_counter() + (_SECONDS_WHEN_NOT, _SECONDS_WHEN_FULL)[samples >= full]
            while more and samples < 2 * full and time.perf_counter() < until:
                if more := (row := next(rows, None)) is not None:
                    started = task.start(*row)
                    ended += [] if started.jobs else [started]
                    for job in started.jobs:
                        job.updates, owners[job] = updates, started
                        samples += len(job.samples)
                        new.append(job)
            with engine.lock:
                if new:
                    engine.add(longest_first(new) if engine.reorders else new)
                if owners and not updates:  # another thread's steps run these jobs too
                    engine.step()
                finished = [job for job in updates if job.finished]
                updates.clear()
            for job in finished:
                started, samples = owners.pop(job), samples - len(job.samples)
                ended += [] if any(other in owners for other in started.jobs) else [started]
            yield [_finish(started) for started in ended]
    finally:
        engine.abort(owners)


def _finish(started: Started) -> Answer:
    outputs = [job.output() for job in started.jobs]
    for job in started.jobs:
        job.samples.clear()  # they refer back to it, which would leave both to the collector
    return started.finish(outputs)
