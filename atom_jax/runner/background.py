"""Compiling for `generate`: each program when a job first needs it, and the others meanwhile.

Lowering holds the interpreter lock, and would slow the steps of a running job. So the others are
lowered only between jobs, and while a job waits for the compiler.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from pathlib import Path
from typing import Any

import jax
from jax.stages import Traced

from atom_jax.models.graph import graph_of
from atom_jax.runner import store, warmup
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.runner import Compiled, StageWeights
from atom_jax.runner.spec import RunnerSpec

logger = logging.getLogger("atom_jax")

_POLL_SECONDS = 0.05  # for the end of the main thread, which signals nothing


class BackgroundCompiler:
    """The programs of a runner on one device. They are stored as far as they get."""

    def __init__(self, spec: RunnerSpec, num_pages: int, weights: StageWeights) -> None:
        """`weights` are shapes."""
        self._tracing = spec, num_pages, weights
        self._settings = jax_settings()
        self._threads = warmup.compile_threads()
        self._programs: dict[Hashable, Future[Any]] = {}
        self._likely: Sequence[Bucket] = ()  # for the latest job
        self._may_lower = threading.Event()
        self._stopped = threading.Event()
        self._worker: threading.Thread | None = None
        self._path = store.path_for(spec, num_pages, warmup.code_text(*self._tracing))
        stored: Compiled = {}
        self._is_complete = False
        if self._path is not None:
            complete = store.read(self._path, spec.device, self._threads)
            some = complete or store.read(store.unfinished(self._path), spec.device, self._threads)
            stored = some or {}
            self._is_complete = complete is not None
        self._stored = set(stored)
        for key, program in stored.items():
            self._programs[key] = future = Future[Any]()
            future.set_result(program)

    @contextlib.contextmanager
    def job(self, likely: Sequence[Bucket]) -> Iterator[None]:
        """Hold back the background work while a job runs, and let it go on afterwards.

        The `likely` buckets are taken next, so that they compile while the job waits for its first.
        """
        self._likely = likely
        self._may_lower.clear()
        self._stopped.clear()
        if not (self._is_complete or (self._worker and self._worker.is_alive())):
            self._worker = threading.Thread(target=self._compile_all, name="atom_jax-background")
            self._worker.start()
        try:
            yield
        finally:
            self._may_lower.set()

    def stop(self) -> None:
        """End the background work, until the next job."""
        self._stopped.set()

    def program(self, key: Hashable, trace: Callable[[], Traced]) -> Callable[..., Any]:
        """The program that a job needs now."""
        future = self._programs.get(key)
        if future is None or not self._succeeds(future):
            self._programs[key] = future = self._threads.submit(trace().lower().compile)
            self._succeeds(future)
        return future.result()

    def _succeeds(self, future: Future[Any]) -> bool:
        """Wait for a program. Meanwhile the interpreter is free for lowering others."""
        if not future.done():
            self._may_lower.set()
            wait([future])
            self._may_lower.clear()
        return future.exception() is None

    def _wait_for_turn(self) -> None:
        while threading.main_thread().is_alive() and not self._stopped.is_set():
            if self._may_lower.wait(_POLL_SECONDS):
                return
        raise CancelledError

    def _take(self, key: Hashable, traced: Traced) -> None:
        self._check_unchanged()
        self._wait_for_turn()
        # The future comes first, so that a job waits for this lowering and does not repeat it.
        future = Future[Any]()
        if self._programs.setdefault(key, future) is not future:
            return
        try:
            self._threads.submit(_settle, future, traced.lower().compile)
        except BaseException as error:
            future.set_exception(error)
            raise
        self._wait_for_turn()
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        """Between jobs a user may edit the model or JAX's settings, which tracing would take up."""
        spec = self._tracing[0]
        if graph_of(spec.config) is not spec.graph or jax_settings() != self._settings:
            raise CancelledError

    def _likeliest_first(self) -> Iterator[Bucket]:
        """Every bucket: the latest job's likely ones, and otherwise the smallest."""
        buckets = self._tracing[0].buckets
        left = buckets.without_drafts + buckets.with_drafts
        while left:
            bucket = next((each for each in self._likely if each in left), left[0])
            left.remove(bucket)
            yield bucket

    def _compile_all(self) -> None:
        spec, num_pages, weights = self._tracing
        try:
            self._wait_for_turn()
            self._check_unchanged()
            tracer = warmup.Tracer(spec, num_pages, 0, self._take)
            for bucket in self._likeliest_first():
                warmup.dummy_step(tracer, weights, bucket)
            warmup.dummy_run(tracer, weights)  # for the programs that are no bucket's
            self._is_complete = not any(f.exception() for f in list(self._programs.values()))
        except Exception as error:  # a job that needs the program will raise it
            logger.debug("Compiling in the background has ended early: %r", error)
        if self._path is not None:
            self._store(self._path)

    def _store(self, path: Path) -> None:
        new = {
            key: future.result()
            for key, future in dict(self._programs).items()
            if key not in self._stored and not future.exception()
        }
        if new or self._is_complete:
            unfinished = store.unfinished(path)
            beside = unfinished if self._stored else None
            store.write(path if self._is_complete else unfinished, new, beside)
            self._stored |= new.keys()


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def jax_settings() -> str:
    """JAX's config as this thread sees it. A compiled program no longer follows it."""
    return repr(sorted(jax.config.values.items()))


def shapes_of(weights: Any) -> Any:
    """The weights' shapes, types and places, which hold on to no memory."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), weights
    )
