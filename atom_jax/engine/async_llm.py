"""`AsyncLLMEngine`: vLLM's streaming interface."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Self

import jax

from atom_jax.checks import check_choice, check_switches
from atom_jax.config.compat.names import EngineArgs
from atom_jax.engine import profiling, recovery
from atom_jax.engine.background import AsyncEngineDeadError, EngineThread, Stream
from atom_jax.engine.input_processor import request_ids_of, sampling_for_each
from atom_jax.engine.llm import ONLY_THE_FIRST
from atom_jax.engine.output_kinds import Reader
from atom_jax.engine.setup import Model, start_engine
from atom_jax.engine.threads import in_thread
from atom_jax.models import Params
from atom_jax.models.updating import in_place_of
from atom_jax.outputs import RequestOutput
from atom_jax.requests import RequestOutputKind, SamplingParams
from atom_jax.startup import check_not_forked, is_forked


def start_thread(model: Model, options: Mapping[str, Any]) -> EngineThread:
    """An engine on its own thread. Someone waits for each request, so by default it keeps order."""
    order = {"reorder_offline": options.get("reorder_offline") or False}
    engine, params = start_engine(model, {**options, **order}, streaming=True)
    if engine.executor.follows:
        raise RuntimeError(ONLY_THE_FIRST)
    return EngineThread(engine, params)


def _stop(thread: EngineThread) -> None:
    if not is_forked():  # a child has no such thread
        thread.stop()


class AsyncLLMEngine:
    """An engine that runs on its own thread. Any event loop may use it, also several at once.

    Args:
        model: A Hub id, a folder, or the `Params` from `atom_jax.load`.
        **options: Those of `LLM`.

    Example:
        engine = AsyncLLMEngine("HuggingFaceTB/SmolLM2-135M-Instruct")
        async for out in engine.generate("Rivers flow", SamplingParams()):
            print(out.text)
    """

    def __init__(self, model: Model, **options: Any) -> None:
        self._thread = start_thread(model, options)
        self._streams: dict[str, Stream] = {}
        self._lock = threading.RLock()  # a garbage collection may close a generator inside it
        self._stop = weakref.finalize(self, _stop, self._thread)  # at exit too

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """An engine with the model and the options in `engine_args`."""
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: Any = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one request's results. The last of them is `finished`.

        A slow reader gets fewer results, and loses no tokens.
        Cancelling the task or closing the generator aborts the request.

        Args:
            prompt: A text, token ids or a dict, as for `LLM.generate`.
            sampling_params: Its `output_kind` says whether a result has all the text so far.
            request_id: A name for `abort`, which no running request has. By default, a new one.
            priority: Under `scheduling_policy="priority"`, lower is sooner.
            lora_request: A `LoRARequest` or an `Adapter`.

        Example:
            async for output in engine.generate("Rivers flow", SamplingParams(max_tokens=8)):
                print(output.text)
        """
        await self.check_health()
        name = uuid.uuid4().hex if request_id is None else request_id
        inputs = self._thread.inputs
        (options,) = sampling_for_each(inputs.params, sampling_params, 1)
        stream = Stream(final_only=options.output_kind is RequestOutputKind.FINAL_ONLY)
        reader = Reader(options.output_kind)
        with self._lock:
            if self._streams.setdefault(name, stream) is not stream:
                raise ValueError(
                    f"Request {name!r} is still running. Use another id, or abort it first."
                )
        try:
            # Tokenising and compiling a grammar must hold up neither the engine nor this loop.
            request = await in_thread(
                inputs.process_named, name, prompt, options, priority, lora_request
            )
            async with contextlib.aclosing(self._thread.results(stream, [request])) as results:
                async for news in results:
                    if news[0].finished:
                        self._forget(name, stream)
                    if (output := reader.read(news[0])) is not None:
                        yield output
        finally:
            self._forget(name, stream)

    def _forget(self, name: str, stream: Stream) -> None:
        with self._lock:
            if self._streams.get(name) is stream:
                del self._streams[name]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, whose last results say `abort`. Unknown ids are passed over."""
        check_not_forked()
        names = request_ids_of(request_id)
        with self._lock:
            streams = [self._streams.pop(name) for name in names if name in self._streams]
        await asyncio.wrap_future(self._thread.abort(streams))

    async def abort_all_requests(self) -> None:
        """End every request, as `abort` does."""
        await self.abort(list(self._streams))

    async def reset_prefix_cache(self) -> bool:
        """Forget all cached prefixes. While requests are running, it does nothing and says so."""
        check_not_forked()
        return await asyncio.wrap_future(self._thread.call(self._thread.engine.reset_prefix_cache))

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Run no step until `resume_generation`. Requests that come meanwhile wait.

        Args:
            mode: What becomes of the running requests: `abort`, `wait` for them, or `keep` them.
            clear_cache: Whether to forget the cached pages. Kept requests compute theirs again.
        """
        check_choice("mode", mode, ("abort", "wait", "keep"))
        await self.check_health()
        thread = self._thread
        if clear_cache and thread.engine.executor.spans_hosts:
            raise RuntimeError("On several hosts, pass clear_cache=False.")
        if mode == "wait":
            await thread.wait_for_running()
        await asyncio.wrap_future(thread.pause(clear_cache))
        if mode == "abort":
            await self.abort_all_requests()

    async def resume_generation(self) -> None:
        """Run steps again, after `pause_generation`."""
        await self.check_health()
        await asyncio.wrap_future(self._thread.resume())

    async def is_paused(self) -> bool:
        """Whether `pause_generation` is in effect."""
        return self._thread.paused

    async def start_profile(self, profile_prefix: str | None = None) -> None:
        """Start JAX's profiler, as `LLM.start_profile` does."""
        profiling.start(self._thread.engine.options, profile_prefix)

    async def stop_profile(self) -> None:
        """Stop the profiler, and write its trace."""
        await asyncio.to_thread(jax.profiler.stop_trace)

    async def update_params(
        self, params: Params, *, copy: bool = False, recompute: bool = True
    ) -> None:
        """Swap in new weights, as `LLM.update_params` does.

        Steps go on while the weights are moved or copied.
        """
        check_switches(copy=copy, recompute=recompute)
        executor = self._thread.engine.executor
        await self.check_health()
        if executor.spans_hosts:
            raise RuntimeError("The other hosts would keep their weights. Use LLM on every host.")
        current = dataclasses.replace(self._thread.inputs.params, weights=executor.weights)
        updated = await asyncio.to_thread(in_place_of, current, params, copy)
        await asyncio.wrap_future(self._thread.update_weights(updated.weights, recompute))

    async def sleep(self, level: int = 1) -> None:
        """Free the KV pool, as `LLM.sleep` does. No request may be running: it would wake it."""
        engine = self._thread.engine

        def sleep_if_idle() -> bool:
            if not engine.busy:
                engine.sleep(1)
            return not engine.busy

        await self.check_health()
        if level != 1 or engine.executor.spans_hosts:
            engine.sleep(level)  # which raises here, and not on the engine's thread
        if not await asyncio.wrap_future(self._thread.call(sleep_if_idle)):
            raise RuntimeError("Requests are running. Wait for them, or abort_all_requests first.")

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Build the pool again, as `LLM.wake_up` does."""
        await self.check_health()
        if recovery.wakes_the_pool(tags):
            wake = functools.partial(recovery.make_ready, self._thread.engine)
            await asyncio.wrap_future(self._thread.call(wake))

    async def is_sleeping(self) -> bool:
        """Whether the engine has no KV pool now."""
        return not self._thread.engine.executor.runners

    async def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._thread.inputs.params.tokenizer

    async def check_health(self) -> None:
        """Raise `AsyncEngineDeadError` if the engine's loop has ended."""
        check_not_forked()
        if not self._thread.alive:
            raise self.dead_error

    @property
    def errored(self) -> bool:
        """Whether the engine's loop has ended, by a failure or by `shutdown`."""
        return not self._thread.alive

    @property
    def dead_error(self) -> AsyncEngineDeadError:
        """The error that calls raise once the engine's loop has ended."""
        return self._thread.dead_error()

    def shutdown(self) -> None:
        """Free the pool. Requests that are running raise `AsyncEngineDeadError`."""
        self._stop()
