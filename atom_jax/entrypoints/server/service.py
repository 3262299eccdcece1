"""What every route needs of the engine: room in the queue, and its results."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from atom_jax.engine.background import EngineThread, Outputs, Stream
from atom_jax.engine.request_state import RequestState
from atom_jax.engine.threads import in_thread
from atom_jax.entrypoints.server import limits
from atom_jax.entrypoints.server.metrics import Metrics
from atom_jax.entrypoints.server.preparer import Preparer, check_outputs
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError

T = TypeVar("T")


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Run slow checks on a thread, off the event loop. What they refuse is the client's fault."""
    try:
        return await in_thread(work, *arguments)
    except (ValueError, TypeError) as refusal:
        raise ApiError(str(refusal)) from None
    except RecursionError:
        raise ApiError("The request is nested too deeply. Flatten it.") from None


class Reservation:
    """A request's room in the queue, counted in sequences."""

    def __init__(self, service: "Service", sequences: int) -> None:
        self._service, self.sequences = service, sequences
        service.queued += sequences

    def free(self, sequences: int) -> None:
        sequences = min(sequences, self.sequences)
        self.sequences -= sequences
        self._service.queued -= sequences


class _WatchedStream(Stream):
    """Frees room as sequences finish, and times their results, whether or not they are read."""

    def __init__(self, room: Reservation, metrics: Metrics, final_only: bool) -> None:
        super().__init__(final_only)
        self._room, self._metrics = room, metrics
        self._decode_times: dict[int, float] = {}  # at each request's last result

    def put(self, news: Outputs | BaseException) -> None:
        if not isinstance(news, BaseException):
            self._room.free(sum(len(out.outputs) for out in news.values() if out.finished))
            self._time(news)
        super().put(news)

    def _time(self, news: Outputs) -> None:
        for index, output in news.items():
            if (now := output.metrics.decode_time) is not None:
                if gap := now - self._decode_times.get(index, now):
                    self._metrics.inter_token_latency.observe(gap)
                self._decode_times[index] = now


class Service(Preparer):
    """A `Preparer` with a running engine behind it. All of a server's routes share one."""

    def __init__(self, thread: EngineThread, settings: Settings) -> None:
        super().__init__(thread.inputs, settings)
        self.thread, self.queued = thread, 0  # sequences
        self.metrics = Metrics(thread.engine, self.name)
        self.inputs.index_vocabulary()
        thread.results_per_second = settings.max_chunks_per_second

    @contextlib.contextmanager
    def reserve(self, prompts: int, n: int) -> Iterator[Reservation]:
        """Hold room in the queue, from before prompts are tokenised until sequences finish."""
        sequences = limits.count_sequences(prompts, n, self.settings)
        if not self.thread.alive:
            raise self.thread.dead_error()
        if self.queued + sequences > self.settings.max_queue:
            message = f"The queue holds {self.settings.max_queue} sequences and is full. Try again."
            raise ApiError(message, status=429, code="queue_full")
        room = Reservation(self, sequences)
        try:
            yield room
        finally:
            room.free(room.sequences)

    def stream(
        self, room: Reservation, states: Sequence[RequestState]
    ) -> AsyncGenerator[Outputs, None]:
        """Run the requests, and yield the results that are new, by their index in `states`."""
        return self._run(_WatchedStream(room, self.metrics, final_only=False), states)

    async def finish(self, room: Reservation, states: Sequence[RequestState]) -> Outputs:
        """Run the requests to their end."""
        results = self._run(_WatchedStream(room, self.metrics, final_only=True), states)
        return {index: output async for news in results for index, output in news.items()}

    async def _run(
        self, stream: Stream, states: Sequence[RequestState]
    ) -> AsyncGenerator[Outputs, None]:
        async with contextlib.aclosing(self.thread.results(stream, states)) as results:
            async for news in results:
                check_outputs(states, news)
                yield news
