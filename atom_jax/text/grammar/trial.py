"""Compiling a grammar in another process first, to learn whether it is safe to compile here.

llguidance's compiler can overflow its stack, and nothing can interrupt it or bound its memory.
"""

import contextlib
import contextvars
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from atom_jax.text.grammar import trial_process

QUICK_SECONDS = 0.2  # of CPU time; an ordinary schema takes milliseconds
MAX_SECONDS = 10.0
_QUICK_PLACES = 4
_POLL_SECONDS = 0.05

# An event that is set once nobody waits for this thread's work any more.
caller_left = contextvars.ContextVar[threading.Event | None]("caller_left", default=None)


class Passed(NamedTuple):
    """A grammar that compiled on trial."""

    source: str  # with GBNF converted to Lark
    seconds: float


class CallerLeftError(Exception):
    """The work was dropped, because its result is no longer wanted."""


class _OutOfTimeError(ValueError):
    """The trial used up its CPU time."""


def _check_caller_waits() -> None:
    if (left := caller_left.get()) is not None and left.is_set():
        raise CallerLeftError


@contextlib.contextmanager
def holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    """`with lock`, except that the wait ends when the caller leaves."""
    while not lock.acquire(timeout=_POLL_SECONDS):
        _check_caller_waits()
    try:
        _check_caller_waits()
        yield
    finally:
        lock.release()


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
        pass


class _TrialProcess:
    """A child that runs `trial_process`, until it crashes or this object is dropped."""

    def __init__(self, vocab_size: int, special_tokens: Sequence[str]) -> None:
        # Not multiprocessing, which would fork JAX or import the user's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", trial_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(p) for p in sys.path if p)},
            process_group=0,  # Ctrl-C is not meant for it
        )
        self.close = weakref.finalize(self, _end, self._process)
        self._send({"size": vocab_size, "special_tokens": special_tokens})

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _send(self, message: dict[str, object]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `_receive` then finds that it has ended
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _receive(self) -> bytes:
        assert self._process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                _check_caller_waits()
        return self._process.stdout.readline()

    def compile(self, source: str, seconds: float) -> Passed:
        try:
            self._send({"source": source, "seconds": seconds})
            line = self._receive()
        except BaseException:
            self.close()  # or its answer would be taken for the next grammar's
            raise
        if line.endswith(b"\n"):
            answer = json.loads(line)
            if "refusal" in answer:
                raise ValueError(answer["refusal"])
            return Passed(**answer)
        status = self._process.wait()
        if status == -signal.SIGPROF:
            raise _OutOfTimeError(
                f"The schema or grammar takes over {seconds:g} s to compile. Simplify it."
            )
        raise ValueError(
            "The schema or grammar is too deep or too large: its compiler, which has "
            f"{trial_process.MAX_MEMORY_BYTES >> 20} MiB, ended with status {status}. Simplify it."
        )


class Trials:
    """Trial compilations for one vocabulary.

    Every grammar first gets a moment in one of several processes. One that needs longer starts
    again in the slow lane, which takes one at a time, so it delays no ordinary grammar.
    """

    def __init__(self, vocab_size: int, special_tokens: Sequence[str]) -> None:
        self._vocab_size, self._special_tokens = vocab_size, special_tokens
        self._quick_lane = threading.Semaphore(_QUICK_PLACES)
        self._slow_lane = threading.Lock()
        self._idle: list[_TrialProcess] = []

    @contextlib.contextmanager
    def passed(self, source: str) -> Iterator[Passed]:
        """Raises `ValueError` unless the grammar compiles. The block keeps its place in a lane."""
        with holding(self._quick_lane):
            if (quick := self._try_quickly(source)) is not None:
                yield quick
                return
        with holding(self._slow_lane):
            with contextlib.closing(self._new_process()) as process:
                slow = process.compile(source, MAX_SECONDS)
            yield slow

    def _new_process(self) -> _TrialProcess:
        return _TrialProcess(self._vocab_size, self._special_tokens)

    def _take_process(self) -> _TrialProcess:
        with contextlib.suppress(IndexError):
            while True:
                if (process := self._idle.pop()).alive:
                    return process
        return self._new_process()

    def _try_quickly(self, source: str) -> Passed | None:
        process = self._take_process()
        try:
            return process.compile(source, QUICK_SECONDS)
        except _OutOfTimeError:
            return None
        finally:
            if process.alive:
                self._idle.append(process)
