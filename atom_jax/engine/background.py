"""The engine loop on a thread of its own, with results delivered to any event loop."""

import asyncio
import collections
import dataclasses
import functools
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from atom_jax.engine.intake import Intake
from atom_jax.engine.job import Job
from atom_jax.engine.loop import Engine, WeightsDonatedError
from atom_jax.engine.planning import by_length, can_pace, requests_of
from atom_jax.models import Params
from atom_jax.outputs import RequestOutput
from atom_jax.startup import quick_garbage_collection

logger = logging.getLogger("atom_jax")

Outputs = dict[int, RequestOutput]  # by the job's place in its stream

# How much of one request is queued between two steps. It is more than a step can take in.
_SAMPLES_A_PART, _TOKENS_A_PART = 512, 1 << 18


class AsyncEngineDeadError(RuntimeError):
    """The engine's loop has ended. If it failed, the failure is this error's cause."""


class Stream:
    """The results of some jobs, on their way to one reader.

    Only each job's latest is kept, so a slow reader holds up nothing and no backlog grows.
    """

    def __init__(self, final_only: bool = False) -> None:
        self.final_only, self.loop = final_only, asyncio.get_running_loop()
        self.jobs: list[Job] = []  # these two belong to the engine's thread
        self.aborted = False
        self._news: Outputs = {}
        self._error: BaseException | None = None
        self._arrived = asyncio.Event()

    def put(self, news: Outputs | BaseException) -> None:
        if isinstance(news, BaseException):
            self._error = news
        else:
            self._news |= news
        self._arrived.set()

    async def get(self) -> Outputs:
        await self._arrived.wait()
        news, self._news = self._news, {}
        if self._error is None:
            self._arrived.clear()
        elif not news:
            raise self._error
        return news


def _in_parts(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Queueing takes time for each sample and each token, and no step runs meanwhile."""
    part, samples, tokens = list[Job](), 0, 0
    for job in jobs:
        part.append(job)
        samples += len(job.samples)
        tokens += len(job.samples) * len(job.prompt.token_ids)
        if samples >= _SAMPLES_A_PART or tokens >= _TOKENS_A_PART:
            yield part
            part, samples, tokens = [], 0, 0
    if part:
        yield part


def _put_all(deliveries: list[tuple[Stream, Outputs | BaseException]]) -> None:
    for stream, news in deliveries:
        stream.put(news)


class EngineThread:
    """Only this thread touches the engine. Others send it commands, which it runs between steps."""

    def __init__(self, engine: Engine, params: Params) -> None:
        weightless = dataclasses.replace(params, weights={})  # so that stopping frees them
        self.engine, self.intake = engine, Intake.of(engine, weightless, itertools.count())
        # Called on this thread when a job has its first token, and when it has finished.
        self.on_first_token: Callable[[RequestOutput], object] = lambda output: None
        self.on_finish: Callable[[RequestOutput], object] = lambda output: None
        # Readers share the interpreter with this thread. Above this rate they get fewer, larger
        # results, so that it keeps the device busy. First and last results never wait.
        self.results_per_second, self._next_results_at = math.inf, 0.0
        self._cause: BaseException | None = None
        self._alive, self._lock = True, threading.RLock()
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._readers: dict[Job, tuple[Stream, int]] = {}
        self._unstarted: set[Job] = set()
        self._updates: dict[Job, None] = {}
        self._paced: bool | None = False  # None: to be worked out again
        if engine.reorders:
            engine.policy = by_length
            engine.replicas.reset(by_length)
        if engine.channel is not None:  # an idle engine must hear of it too
            engine.channel.link.on_end.append(lambda: self.call(lambda: engine.add([])))
        self._thread = threading.Thread(target=self._run, name="atom_jax-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._alive

    def dead_error(self) -> AsyncEngineDeadError:
        cause = self._cause
        what = "was shut down" if cause is None else f"failed with {type(cause).__name__}: {cause}"
        error = AsyncEngineDeadError(f"The engine {what}. Start another.")
        error.__cause__ = cause
        return error

    def call(self, command: Callable[[], Any]) -> Future[Any]:
        """Run `command` on the engine's thread. If that has ended, the future says why."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # so that a waiter who leaves cannot cancel it
        with self._lock:
            if self._alive:
                self._inbox.put((command, future))
            else:
                future.set_exception(self.dead_error())
        return future

    async def results(self, stream: Stream, jobs: Sequence[Job]) -> AsyncGenerator[Outputs, None]:
        """Run the jobs to their end. However the reader leaves, none stays in the engine."""
        unfinished = len(jobs)
        try:
            for part in _in_parts(jobs):
                await asyncio.wrap_future(self.call(functools.partial(self._add, stream, part)))
            while unfinished:
                news = await stream.get()
                unfinished -= sum(output.finished for output in news.values())
                yield news
        finally:
            if unfinished:
                self.abort([stream])

    def abort(self, streams: Sequence[Stream]) -> Future[None]:
        def command() -> None:
            for stream in streams:
                stream.aborted = True
                self.engine.abort([job for job in stream.jobs if job in self._readers])

        return self.call(command)

    def stop(self) -> None:
        """Fail what is running, and free the pool."""
        self.call(lambda: setattr(self, "_alive", False))
        if threading.current_thread() is not self._thread:  # a garbage collection may run there
            self._thread.join()

    def _add(self, stream: Stream, jobs: Sequence[Job]) -> None:
        for place, job in enumerate(jobs, len(stream.jobs)):
            job.updates, self._readers[job] = self._updates, (stream, place)
        stream.jobs += jobs
        self._unstarted.update(jobs)
        self._paced = None if self.engine.reorders else False
        if stream.aborted:
            self.engine.abort(jobs)
        else:
            self.engine.add(jobs)

    def _run(self) -> None:
        try:
            while self._alive:
                self._obey(wait=True)
                with quick_garbage_collection():
                    while self._alive and self.engine.busy:
                        self._step()
                        self._publish()
                        self._obey(wait=False)
                self._publish()
        except BaseException as error:
            logger.exception("The engine failed.")
            self._cause = error
        with self._lock:
            self._alive = False
        while not self._inbox.empty():
            self._inbox.get()[1].set_exception(self.dead_error())
        self._fail_readers(self.dead_error)
        self.engine.close()
        self.engine.weights = {}

    def _step(self) -> None:
        if self._paced is None:
            requests = requests_of(self._readers)
            self._paced = can_pace(requests, self.engine.spec, self.engine.num_pages)
        try:
            self.engine.step(paced=self._paced)
        except WeightsDonatedError as error:
            self.engine.abort(self._readers)
            self._fail_readers(functools.partial(WeightsDonatedError, *error.args))

    def _fail_readers(self, error: Callable[[], BaseException]) -> None:
        self._deliver({stream: error() for stream, _ in self._readers.values()})
        self._readers.clear()
        self._unstarted.clear()
        self._updates.clear()

    def _obey(self, wait: bool) -> None:
        """Those that arrive meanwhile wait a step, so that a flood of them stalls no stream."""
        for _ in range(max(self._inbox.qsize(), wait)):
            command, future = self._inbox.get()
            try:
                future.set_result(command())
            except ValueError as refusal:  # a pool that was rebuilt smaller
                future.set_exception(refusal)
            except BaseException as error:
                self._cause = error
                future.set_exception(self.dead_error())
                raise

    def _publish(self) -> None:
        news: dict[Stream, Any] = collections.defaultdict(dict)
        changed, ended = list(self._updates), []
        self._updates.clear()
        now, count = time.perf_counter(), 0
        for job in changed:
            (stream, place), finished = self._readers[job], job.finished
            if not finished and job not in self._unstarted:
                if stream.final_only:
                    continue
                if now < self._next_results_at:
                    self._updates[job] = None
                    continue
                count += len(job.samples)
            output = job.output()
            if job in self._unstarted:
                self._unstarted.remove(job)
                self.on_first_token(output)
            if finished or not stream.final_only:
                news[stream][place] = output
            if finished:
                self.on_finish(output)
                ended.append(job)
        if count:
            self._next_results_at = now + count / self.results_per_second
        self._deliver(news)
        for job in ended:
            del self._readers[job]
            job.samples.clear()  # they refer back to it, which would leave both to the collector

    def _deliver(self, news: dict[Stream, Any]) -> None:
        by_loop = collections.defaultdict(list)
        for stream, outputs in news.items():
            by_loop[stream.loop].append((stream, outputs))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, deliveries)
            except RuntimeError:  # the loop was closed under its readers
                self.abort([stream for stream, _ in deliveries])
