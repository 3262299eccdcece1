"""What every route needs of the engine: a place in the queue, and its results."""

import contextlib
import contextvars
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


async def aside(work: Callable[..., T], *arguments: Any) -> T:
    """Run slow checks on another thread. What they refuse is the client's fault."""
    try:
        return await in_thread(work, *arguments)
    except (ValueError, TypeError) as refusal:
        raise ApiError(str(refusal)) from None
    except RecursionError:
        raise ApiError("The request is nested too deeply. Flatten it.") from None


class _Place:
    """A request's room in the queue, counted in samples."""

    def __init__(self, service: "Service", samples: int) -> None:
        self._service, self.samples = service, samples
        service.queued += samples

    def free(self, samples: int) -> None:
        samples = min(samples, self.samples)
        self.samples -= samples
        self._service.queued -= samples


_own_place = contextvars.ContextVar[_Place]("own_place")  # each request is a task of its own


class _WatchedStream(Stream):
    """Frees a place as its samples finish, and times its results, whether or not they are read."""

    def __init__(self, place: _Place, metrics: Metrics, final_only: bool) -> None:
        super().__init__(final_only)
        self._place, self._metrics = place, metrics
        self._decode_times: dict[int, float] = {}  # at each request's last result

    def put(self, news: Outputs | BaseException) -> None:
        if not isinstance(news, BaseException):
            self._place.free(sum(len(out.outputs) for out in news.values() if out.finished))
            self._time(news)
        super().put(news)

    def _time(self, news: Outputs) -> None:
        for index, output in news.items():
            if (now := output.metrics.decode_time) is not None:
                if gap := now - self._decode_times.get(index, now):
                    self._metrics.inter_token_latency.observe(gap)
                self._decode_times[index] = now


class Service(Preparer):
    def __init__(self, thread: EngineThread, settings: Settings) -> None:
        super().__init__(thread.inputs, settings)
        self.thread, self.queued = thread, 0  # samples
        self.metrics = Metrics(thread.engine, self.name)
        self.inputs.index_vocabulary()
        thread.results_per_second = settings.max_chunks_per_second

    @contextlib.contextmanager
    def place(self, prompts: int, n: int) -> Iterator[None]:
        """Hold room in the queue, from before prompts are tokenised until samples finish."""
        samples = limits.count_samples(prompts, n, self.settings)
        if not self.thread.alive:
            raise self.thread.dead_error()
        if self.queued + samples > self.settings.max_queue:
            message = f"The queue holds {self.settings.max_queue} samples and is full. Try again."
            raise ApiError(message, status=429, code="queue_full")
        place = _Place(self, samples)
        _own_place.set(place)
        try:
            yield
        finally:
            place.free(place.samples)

    async def run(
        self, states: Sequence[RequestState], streamed: bool
    ) -> AsyncGenerator[Outputs, None]:
        stream = _WatchedStream(_own_place.get(), self.metrics, final_only=not streamed)
        results = self.thread.results(stream, states)
        async with contextlib.aclosing(results):
            async for news in results:
                check_outputs(states, news)
                yield news
