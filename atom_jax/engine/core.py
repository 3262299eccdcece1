"""The engine's core. Start reading at `Engine.step`."""

from collections.abc import Iterable

from jax.profiler import TraceAnnotation

from atom_jax.engine import recovery
from atom_jax.engine.adapters import AdapterCache
from atom_jax.engine.masks import GrammarMasks
from atom_jax.engine.output_processor import OutputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.engine.sequence_state import SequenceState
from atom_jax.models.graph import Weights
from atom_jax.runner import Executor, LaunchedStep
from atom_jax.runner.runner import PendingStep
from atom_jax.runner.sampler import Masks
from atom_jax.scheduler import Policy, SchedulerInterface

WEIGHTS_UPDATED = "the weights were updated"  # the result that `update_weights` shares with hosts


class Engine:
    """Runs requests on a model's devices. Any thread may call it.

    `LLM`, `AsyncLLMEngine` and `generate` all drive it alike: they `add` requests, and every call
    that advances them returns those that changed.
    """

    def __init__(self, executor: Executor, scheduler: SchedulerInterface, policy: Policy) -> None:
        self.executor, self.scheduler, self.policy = executor, scheduler, policy
        self.options, self.lock = executor.options, executor.lock
        self.outputs = OutputProcessor()
        self.masks = GrammarMasks(executor.spec.config.vocab_size)
        spec, kept = executor.spec, max(self.options.max_cpu_loras, self.options.max_loras)
        self.adapters = AdapterCache(spec.config, spec.dtype, kept)
        self.in_flight: list[LaunchedStep] = []  # launched, and not yet committed
        self.interrupted = False  # see `recovery`
        self._last_id = -1
        recovery.track(self)

    def step(self) -> list[RequestState]:
        """Launch a step, and commit the one before while the device works on it."""
        with self.lock, recovery.transaction(self):
            previous = self._take_previous()
            with TraceAnnotation("schedule and launch"):
                for plan in self.scheduler.schedule():  # one, unless the model is on a mesh
                    self.outputs.note_scheduled(plan)
                    step, masks = self.executor.forward(plan), None
                    if step.grammar_rows:  # a mask needs the token before it
                        self._commit(previous)
                        masks = self._masks_for(step)
                    self.in_flight.append(self.executor.sample(step, masks))
            self._commit(previous)
            if not self.options.async_scheduling:
                self._commit(self.in_flight)
            self._resume_parked()
            if not self.busy:
                self.in_flight = []  # it ran only for requests that have ended since
            return self.outputs.take_changed()

    def _take_previous(self) -> list[LaunchedStep]:
        """The steps in flight, which the step that is about to be launched will wait for."""
        previous, self.in_flight = self.in_flight, []
        return previous

    def _commit(self, steps: list[LaunchedStep]) -> None:
        """Wait for each of these steps and accept its tokens. The list is left empty."""
        while steps:
            with TraceAnnotation("wait and commit"):
                step = steps.pop(0)
                output = self.executor.wait(step)
                events = self.scheduler.commit(step.plan, output.tokens, output.counts)
                for request_id, reason in self.outputs.process(step.plan, output, events):
                    self.scheduler.finish(request_id, reason)  # by a stop string, or a failure

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self.outputs.sequences)

    def add(self, requests: Iterable[RequestState], *, reorderable: bool = False) -> None:
        """Queue requests. If `reorderable`, only the end of them all matters to their caller."""
        with self.lock, recovery.transaction(self):
            for request in requests:
                for sequence in request.sequences:
                    self._queue(sequence, reorderable)

    def _queue(self, sequence: SequenceState, reorderable: bool) -> None:
        """Hand a sequence to the scheduler, under a new id."""
        self._last_id += 1
        sequence.request = sequence.request._replace(id=self._last_id, reorderable=reorderable)
        self.scheduler.add(sequence.request, sequence.token_ids)
        self.outputs.sequences[self._last_id] = sequence

    def abort(self, requests: Iterable[RequestState]) -> list[RequestState]:
        """End requests now. Those that have finished, or were never added, are passed over."""
        with self.lock:
            was_interrupted, self.interrupted = self.interrupted, True
            for sequence in (each for request in requests for each in request.sequences):
                if was_interrupted and not sequence.finish_reason:
                    sequence.roll_back()
                if self.outputs.end(sequence, "abort") and not was_interrupted:
                    self.scheduler.finish(sequence.request.id, "abort")
            self.interrupted = was_interrupted
            return self.outputs.take_changed()

    def update_weights(self, weights: Weights, recompute: bool) -> list[RequestState]:
        """Draw every token that is committed from now on with these weights."""

        def leave_the_old() -> str:
            with recovery.transaction(self):
                self._commit(self.in_flight)
                self.scheduler.new_epoch(recompute)
            return WEIGHTS_UPDATED

        with self.lock:
            if self.executor.spans_hosts or recovery.is_ready(self):  # or the pool will be empty
                self.executor.together(leave_the_old)
            self.executor.weights = weights
            return self.outputs.take_changed()

    def recompute_running(self) -> list[RequestState]:
        """Forget all cached pages, and have the running requests compute theirs again."""
        return self.update_weights(self.executor.weights, recompute=True)

    def reset_prefix_cache(self) -> bool:
        """Forget all cached pages, unless requests are running. Returns whether it did."""
        with self.lock:
            if not self.busy:
                self.in_flight = []
                self.scheduler.restart(self.executor.scheduler_config(self.policy))
            return not self.busy

    def sleep(self, level: int) -> None:
        """Free the pool until the engine is next used. Unfinished sequences start again then."""
        if level != 1:
            raise ValueError(
                f"sleep takes level=1, not {level!r}. The weights are the caller's Params too, so "
                "letting go of them would free nothing. update_params replaces them."
            )
        if self.executor.spans_hosts:
            raise RuntimeError("An engine on several hosts cannot sleep. Close it instead.")
        with self.lock:
            self.in_flight = []
            self.executor.free()

    def close(self) -> None:
        """Free the pool for good."""
        with self.lock:
            self.executor.close()

    # Structured output. `masks.py` explains parking.

    def _masks_for(self, step: PendingStep) -> Masks | None:
        ids, unfinished = step.plan.request_ids.tolist(), self.outputs.sequences
        by_row = {row: unfinished[ids[row]] for row in step.grammar_rows if ids[row] in unfinished}
        if not by_row:
            return None
        masks, parked = self.masks.compute(by_row, len(step.metadata))
        for sequence in parked:  # the scheduler then drops the token that this step draws for it
            self.scheduler.finish(sequence.request.id, "abort")
        if step.drafted is None:
            return masks
        return self.masks.with_drafts(masks, by_row, step.drafts(), step.drafted.bucket.tokens)

    def _resume_parked(self) -> None:
        """Queue again the sequences whose late masks have come, and end those that are overdue."""
        unfinished = self.outputs.sequences
        ready, overdue = self.masks.unpark(engine_is_idle=len(self.masks.parked) >= len(unfinished))
        if ready:  # a step in flight may hold their prompts' logprobs, under the old ids
            self._commit(self.in_flight)
        for sequence in ready:
            parked = sequence.request
            self._queue(sequence, parked.reorderable)
            del unfinished[parked.id]
        for sequence in overdue:
            self.outputs.end(sequence, "error")
        self.masks.close_lanes(unfinished)
