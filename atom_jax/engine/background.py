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

from atom_jax.engine import recovery, setup
from atom_jax.engine.core import Engine
from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.models import Params
from atom_jax.models.graph import Weights
from atom_jax.outputs import RequestOutput
from atom_jax.runner.executor import WeightsDonatedError
from atom_jax.startup import quick_garbage_collection

logger = logging.getLogger("atom_jax")

Outputs = dict[int, RequestOutput]  # by the request's place in its stream

# How much of one request is queued between two steps. It is more than a step can admit.
_SEQUENCES_A_PART, _TOKENS_A_PART = 512, 1 << 18
_POLL_SECONDS = 0.01


class AsyncEngineDeadError(RuntimeError):
    """The engine's loop has ended. If it failed, the failure is this error's cause."""


class Stream:
    """The results of some requests, on their way to one reader.

    Only each request's latest is kept, so a slow reader holds up nothing and no backlog grows.
    """

    def __init__(self, final_only: bool = False) -> None:
        self.final_only, self.loop = final_only, asyncio.get_running_loop()
        self.requests: list[RequestState] = []  # these two belong to the engine's thread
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


def _in_parts(requests: Sequence[RequestState]) -> Iterator[list[RequestState]]:
    """The requests in parts that are quick to queue, since no step runs meanwhile."""
    part, sequences, tokens = list[RequestState](), 0, 0
    for request in requests:
        part.append(request)
        sequences += len(request.sequences)
        tokens += len(request.sequences) * len(request.prompt.token_ids)
        if sequences >= _SEQUENCES_A_PART or tokens >= _TOKENS_A_PART:
            yield part
            part, sequences, tokens = [], 0, 0
    if part:
        yield part


def _put_all(deliveries: list[tuple[Stream, Outputs | BaseException]]) -> None:
    for stream, news in deliveries:
        stream.put(news)


class EngineThread:
    """The one thread that touches an engine. It runs others' commands between steps."""

    def __init__(self, engine: Engine, params: Params) -> None:
        weightless = dataclasses.replace(params, weights={})  # so that stopping frees them
        self.engine = engine
        self.inputs = InputProcessor(
            params=weightless,
            spec=engine.executor.spec,
            options=engine.options,
            max_model_len=engine.executor.max_model_len,
            adapters=engine.adapters,
            request_numbers=itertools.count(),
        )
        # Readers share the interpreter with this thread. Above this rate they get fewer, larger
        # results, so that it keeps the device busy. First and last results never wait.
        self.results_per_second, self._next_results_at = math.inf, 0.0
        self.paused = False  # then it runs commands, and no steps
        self._cause: BaseException | None = None
        self._alive, self._lock = True, threading.RLock()
        self._inbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._readers: dict[RequestState, tuple[Stream, int]] = {}
        self._unstarted: set[RequestState] = set()
        self._unpublished: dict[RequestState, None] = {}
        # An idle engine must hear of it too, which an empty `add` makes it do.
        engine.executor.on_host_lost(lambda: self.call(lambda: engine.add([])))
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

    async def results(
        self, stream: Stream, requests: Sequence[RequestState]
    ) -> AsyncGenerator[Outputs, None]:
        """Run the requests to their end. However the reader leaves, none stays in the engine."""
        unfinished = len(requests)
        try:
            for part in _in_parts(requests):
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
                self._note(self.engine.abort(r for r in stream.requests if r in self._readers))

        return self.call(command)

    def update_weights(self, weights: Weights, recompute: bool) -> Future[None]:
        return self.call(lambda: self._note(self.engine.update_weights(weights, recompute)))

    async def wait_for_running(self) -> None:
        """Wait for the requests that are in the engine now, whether or not they are being read."""
        running = await asyncio.wrap_future(self.call(lambda: list(self._readers)))
        while self._alive and not self.paused and any(each in self._readers for each in running):
            await asyncio.sleep(_POLL_SECONDS)

    def pause(self, clear_cache: bool) -> Future[None]:
        def command() -> None:
            self.paused, engine = True, self.engine
            if clear_cache and not engine.reset_prefix_cache():  # so some requests are running
                self._note(engine.recompute_running())
            self._publish()  # so that no result comes once the caller knows of the pause

        return self.call(command)

    def resume(self) -> Future[None]:
        return self.call(lambda: setattr(self, "paused", False))

    def stop(self) -> None:
        """Fail what is running, and free the pool."""
        self.call(lambda: setattr(self, "_alive", False))
        if threading.current_thread() is not self._thread:  # a garbage collection may run there
            self._thread.join()

    def _add(self, stream: Stream, requests: Sequence[RequestState]) -> None:
        for place, request in enumerate(requests, len(stream.requests)):
            self._readers[request] = stream, place
        stream.requests += requests
        self._unstarted.update(requests)
        if stream.aborted:
            self._note(self.engine.abort(requests))
        else:
            recovery.refresh(self.engine)
            self.engine.add(requests, reorderable=setup.reorders(self.engine.options))

    def _note(self, changed: list[RequestState]) -> None:
        self._unpublished |= dict.fromkeys(changed)

    def _run(self) -> None:
        try:
            while self._alive:
                self._run_commands(wait=True)
                with quick_garbage_collection():
                    while self._alive and self.engine.busy and not self.paused:
                        self._step()
                        self._publish()
                        self._run_commands(wait=False)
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
        self.engine.executor.weights = {}

    def _step(self) -> None:
        try:
            self._note(self.engine.step())
        except WeightsDonatedError as error:
            self.engine.abort(self._readers)
            self._fail_readers(functools.partial(WeightsDonatedError, *error.args))

    def _fail_readers(self, error: Callable[[], BaseException]) -> None:
        self._deliver({stream: error() for stream, _ in self._readers.values()})
        self._readers.clear()
        self._unstarted.clear()
        self._unpublished.clear()

    def _run_commands(self, wait: bool) -> None:
        """Run the queued commands. Later ones wait a step, so that a flood stalls no stream."""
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
        """Send the changed requests' results to their readers."""
        news: dict[Stream, Any] = collections.defaultdict(dict)
        changed, ended = list(self._unpublished), []
        self._unpublished.clear()
        now, count = time.perf_counter(), 0
        for request in changed:
            (stream, place), finished = self._readers[request], request.finished
            if not finished and request not in self._unstarted:
                if stream.final_only:
                    continue
                if now < self._next_results_at:
                    self._unpublished[request] = None
                    continue
                count += len(request.sequences)
            self._unstarted.discard(request)
            if finished or not stream.final_only:
                news[stream][place] = request.output()
            if finished:
                ended.append(request)
        if count:
            self._next_results_at = now + count / self.results_per_second
        self._deliver(news)
        for request in ended:
            del self._readers[request]
            request.sequences.clear()  # they refer back to it, a cycle for the collector

    def _deliver(self, news: dict[Stream, Any]) -> None:
        by_loop = collections.defaultdict(list)
        for stream, outputs in news.items():
            by_loop[stream.loop].append((stream, outputs))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, deliveries)
            except RuntimeError:  # the loop was closed under its readers
                self.abort([stream for stream, _ in deliveries])
