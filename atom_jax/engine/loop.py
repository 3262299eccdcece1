"""The engine loop: schedule, run, commit, with the host one step ahead of the device."""

import contextlib
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from atom_jax import scheduler
from atom_jax.config import EngineOptions
from atom_jax.engine import hosts, setup
from atom_jax.engine.activations import Captured
from atom_jax.engine.job import Job, Sample
from atom_jax.engine.masks import GrammarMasks
from atom_jax.engine.replicas import Masks, Replicas
from atom_jax.engine.routing import Router
from atom_jax.models import placing
from atom_jax.models.transformer import Weights
from atom_jax.outputs import FinishReason
from atom_jax.runner import Runner, RunnerSpec, memory, warmup
from atom_jax.runner.runner import Compiled
from atom_jax.startup import enable_compile_cache, quick_garbage_collection

logger = logging.getLogger("atom_jax")

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


UPDATED = "the weights were updated"  # what the first host then tells the others


class WeightsDonatedError(RuntimeError):
    """The engine goes on once it is given other weights."""


def reclaim_idle_pools() -> None:
    """Have every engine with nothing to do give up its pool. It builds another when next used."""
    for engine in list(_engines):
        if engine.lock.acquire(blocking=False):
            try:
                if not engine.busy and engine.channel is None:
                    engine.drop_pool()
            finally:
                engine.lock.release()


class Engine:
    """Runs jobs on a model's devices. Any thread may call it.

    The samples are the record; the pools and the scheduler's states can be rebuilt from them. That
    is how the engine recovers from a call that was cut short, wherever that happened.
    """

    def __init__(self, spec: RunnerSpec, options: EngineOptions, weights: Weights) -> None:
        enable_compile_cache()
        self.spec, self.options, self.lock = spec, options, threading.RLock()
        self.channel = None
        if len(spec.layout.hosts) > 1:
            setup.check_hosts_agree(spec, options, weights)
            self.channel = hosts.Channel()
        self.num_pages, self.max_model_len = setup.size_pool(spec, options, weights)
        self.policy = scheduler.policy_of(options.scheduling_policy)
        self.reorders = options.reorder_offline and self.policy is scheduler.first_come
        self.replicas = Replicas(spec, self._scheduler_config(), self.channel)
        self.weights = weights
        self._router = Router(spec.layout.replicas)
        self._samples: dict[int, Sample] = {}  # the unfinished ones, by request id
        self._grammar_masks = GrammarMasks()
        self._compiled: list[Compiled] = []
        self._compiled_for = 0  # pages
        self.totals: Counter[str] = Counter()  # tokens: prompt, cached, generated; and preempted
        self._last_id = -1
        self._cut_short = False
        _engines.add(self)

    @property
    def weights(self) -> Weights:
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        config, layout, self._weights = self.spec.config, self.spec.layout, weights
        self.replicas.weights = [
            placing.stage_weights(weights, config, layout, index)
            for index in range(layout.replicas)
        ]

    @property
    def busy(self) -> bool:
        return bool(self._samples)

    @property
    def follows(self) -> bool:
        """Whether another host takes the requests."""
        return self.channel is not None and not self.channel.leads

    @quick_garbage_collection()
    def warm_up(self, load_weights: Callable[[], Weights] | None = None) -> None:
        """Compile every program. `load_weights` runs meanwhile, and replaces their shapes."""
        replicas = self.replicas
        with self.lock:
            while not replicas.runners or self._compiled_for != self.num_pages:  # it may shrink
                self._compiled_for, self._compiled = self.num_pages, []
                with warmup.compiling(self.spec, self.num_pages, replicas.weights) as finish:
                    if load_weights is not None:
                        self.weights, load_weights = load_weights(), None
                    self.ready()
                    self._compiled = finish()
            for runner, compiled in zip(replicas.runners, self._compiled, strict=True):
                runner.compiled = compiled
                warmup.rehearse(runner, replicas.weights[runner.replica])  # loads each program

    def drop_pool(self) -> None:
        with self.lock:
            runners, self.replicas.runners = self.replicas.runners, []
            for runner in runners:
                runner.free()

    def close(self) -> None:
        """Free the pools for good, and let the other hosts go."""
        with self.lock:
            if self.channel is not None and self.channel.leads:
                with contextlib.suppress(hosts.HostLostError):
                    self.replicas.share(hosts.HostLostError("The first host closed this engine."))
            self.drop_pool()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """If this is cut short, one host rebuilds its state. Several can no longer agree on it."""
        with self.channel.in_step() if self.channel else contextlib.nullcontext():
            self.ready()
            self._cut_short = True
            yield
            self._cut_short = False

    def ready(self) -> None:
        """Build the pools if they are missing or cannot be trusted, and queue the samples again."""
        with self.lock:
            if self.channel is not None and self._cut_short:
                self.channel.link.check()  # the others cannot rebuild with it
            if self.replicas.runners and not self._cut_short:
                return
            self._cut_short = True
            self.drop_pool()
            runners = self._allocate()
            for runner, compiled in zip(runners, self._compiled, strict=False):
                runner.compiled = compiled if self._compiled_for == self.num_pages else {}
            self.replicas.clear(self._scheduler_config())
            self._router = Router(len(runners))
            self._grammar_masks = GrammarMasks()
            unfinished = (sample for sample in self._samples.values() if not sample.finish_reason)
            by_id = {sample.request.id: sample for sample in unfinished}  # `_unpark` renumbers
            self._samples = dict(sorted(by_id.items()))
            for sample in self._samples.values():
                sample.roll_back()
                self._queue(sample)
            self.replicas.runners, self._cut_short = runners, False

    def _allocate(self) -> list[Runner]:
        """Keep the pool's size if it still fits, since another size means compiling again."""
        spec = self.spec

        def fits() -> bool:
            room = setup.budget(spec, self.options, self.weights)
            return room is None or room.pages >= self.num_pages

        if not fits():
            reclaim_idle_pools()
        if not fits():
            self._resize()
        while True:
            try:
                for device, stage in setup.local_stages(spec):
                    memory.claim_in_one_piece(
                        device, self.num_pages * memory.page_bytes(spec, stage)
                    )
                return [Runner(spec, self.num_pages, i) for i in range(spec.layout.replicas)]
            except jax.errors.JaxRuntimeError as error:
                settled = self.options.num_gpu_blocks_override or self.channel is not None
                if "RESOURCE_EXHAUSTED" not in str(error) or settled:
                    raise
            logger.warning("Free memory is too fragmented for the KV pool; trying a smaller one.")
            self._resize(at_most=self.num_pages * 4 // 5)

    def _resize(self, at_most: int | None = None) -> None:
        sizes = setup.size_pool(self.spec, self.options, self.weights, at_most)
        self.num_pages, self.max_model_len = sizes

    def _scheduler_config(self) -> scheduler.SchedulerConfig:
        return scheduler.SchedulerConfig(
            num_pages=self.num_pages,
            page_size=self.spec.page_size,
            max_num_seqs=self.spec.max_num_seqs,
            max_num_batched_tokens=self.spec.max_num_batched_tokens,
            enable_prefix_caching=self.options.enable_prefix_caching,
            enable_chunked_prefill=self.options.enable_chunked_prefill,
            policy=self.policy,
        )

    def _queue(self, sample: Sample) -> None:
        index = self._router.assign(sample.request, self.replicas.states)
        self.replicas.add(index, sample.request, sample.token_ids)

    def _forget(self, request_id: int) -> int:
        """Returns its replica."""
        del self._samples[request_id]
        return self._router.release(request_id)

    def add(self, jobs: Iterable[Job]) -> None:
        with self.lock, self._changing():
            for sample in (sample for job in jobs for sample in job.samples):
                self._enter(sample)

    def _enter(self, sample: Sample) -> None:
        """Queue a sample under a new request id."""
        self._last_id += 1
        sample.request = sample.request._replace(id=self._last_id)
        self._queue(sample)
        self._samples[self._last_id] = sample

    def abort(self, jobs: Iterable[Job]) -> None:
        with self.lock:
            damaged, self._cut_short = self._cut_short, True
            for sample in (sample for job in jobs for sample in job.samples):
                if not sample.finish_reason:
                    if damaged:
                        sample.roll_back()
                    sample.job.touch(time.perf_counter(), has_token=False)
                    sample.end("abort")
                if self._samples.get(number := sample.request.id) is sample:  # or it was not added
                    index = self._forget(number)
                    if not damaged:
                        self.replicas.finish(index, number, "abort")
            self._cut_short = damaged

    def reset_prefix_cache(self) -> bool:
        with self.lock:
            if not self.busy and not self.follows:
                self.replicas.reset()
            return not self.busy

    def update_weights(self, weights: Weights, recompute: bool) -> None:
        """Every token that is taken in after this was drawn with them. Every host must call it."""

        def leave_the_old() -> str:
            with self._changing():
                for index in range(len(self.replicas.runners)):
                    self._take_in(index, leaving=0)
                self.replicas.new_epoch(recompute)
            return UPDATED

        with self.lock:
            if self.channel is not None or (self.replicas.runners and not self._cut_short):
                self.together(leave_the_old)  # otherwise the pool is yet to be built, empty
            self.weights = weights

    def together(self, work: Callable[[], Any]) -> Any:
        """The first host does `work`. The others run its steps, and get its result or its error."""
        if self.channel is None:
            return work()
        if self.follows:
            if isinstance(result := self.follow(), Exception):
                raise result
            return result
        with self.lock:  # another thread's steps would make the others' calls end in another order
            try:
                return self.replicas.share(work())
            except BaseException as error:
                kind = type(error) if type(error) in (ValueError, TypeError) else RuntimeError
                with contextlib.suppress(hosts.HostLostError):
                    self.replicas.share(kind(f"On the first host: {error!r}"))
                raise

    @quick_garbage_collection()
    def follow(self) -> Any:
        """Run the first host's steps until it shares a result, or an error that says it is gone."""
        with self.lock, self._changing():
            try:
                return self.replicas.follow()
            except hosts.HostLostError as ended:
                return ended

    def step(self, on_compile: Callable[[], object] = lambda: None, paced: bool = False) -> None:
        """Launch on each replica, then take in the launch before while the devices are busy."""
        replicas = self.replicas
        with self.lock, self._changing():
            with jax.profiler.TraceAnnotation("schedule and launch"):
                latest = [self._launch(i, on_compile, paced) for i in range(len(replicas.runners))]
            with jax.profiler.TraceAnnotation("wait and commit"):
                for index, count in enumerate(latest):
                    self._take_in(index, leaving=count if self.options.async_scheduling else 0)
            self._unpark()
            if not self.busy:
                replicas.forget_in_flight()  # they ran only for requests that have ended

    def _launch(self, index: int, on_compile: Callable[[], object], paced: bool) -> int:
        self.replicas.runners[index].on_new_bucket = on_compile
        try:
            return self.replicas.launch(index, paced, masks=self._masks)
        except (RuntimeError, ValueError) as error:
            for path, leaf in jax.tree.leaves_with_path(self.weights):
                if leaf.is_deleted():
                    raise WeightsDonatedError(
                        f"The engine shares its weights with the Params that it was given, and "
                        f"weights{jax.tree_util.keystr(path)} has since been donated or deleted. "
                        "Call update_params with the new ones: with copy=True, if they too will be."
                    ) from error
            raise

    def _masks(
        self, index: int, plan: scheduler.Plan, has_grammar: Int[np.ndarray, " rows"]
    ) -> Masks:
        """A mask needs the token before it, so the last step is taken in while this one runs."""
        self._take_in(index, leaving=0)
        lengths, slots = self.replicas.states[index].lengths, plan.slots
        live = (has_grammar[: len(slots)] > 0) & (lengths.ticket[slots] == plan.tickets)
        ids = lengths.request_id[slots].tolist()
        samples = {row: self._samples[ids[row]] for row in np.flatnonzero(live).tolist()}
        if not samples:
            return None
        masks, late = self._grammar_masks.compute(samples, len(has_grammar))
        for sample in late:  # parked: the scheduler drops the token that this step draws for it
            self.replicas.finish(index, sample.request.id, "abort")
        return masks

    def _unpark(self) -> None:
        """Queue again the samples whose late masks have come, and end those that are overdue."""
        masks = self._grammar_masks
        ready, overdue = masks.unpark(engine_is_idle=len(masks.parked) >= len(self._samples))
        if ready:  # a step in flight may hold their prompts' logprobs, under the old ids
            for index in range(len(self.replicas.runners)):
                self._take_in(index, leaving=0)
        for sample in ready:
            parked_id = sample.request.id
            self._enter(sample)
            self._forget(parked_id)
        for sample in overdue:
            self._end(sample, "error", time.perf_counter())
        masks.close_lanes(self._samples)

    def _take_in(self, index: int, leaving: int) -> None:
        while len(self.replicas.in_flight[index]) > leaving:
            self._commit(index)

    def _keep_activations(self, index: int, captured: Captured) -> None:
        plan, lengths = self.replicas.in_flight[index][0].plan, self.replicas.states[index].lengths
        ids, offsets = lengths.request_id[plan.slots], plan.counts.cumsum() - plan.counts
        rows = np.stack([ids, offsets, plan.starts, plan.starts + plan.counts], axis=1)
        for request_id, *span in rows[lengths.ticket[plan.slots] == plan.tickets].tolist():
            if activations := self._samples[request_id].activations:
                activations.write(captured, *span)

    def _commit(self, index: int) -> None:
        tokens, logprobs, prompt_logprobs, captured = self.replicas.read(index)
        if captured:
            self._keep_activations(index, captured)
        plan, events = self.replicas.commit(index, tokens)
        samples, now, totals = self._samples, time.perf_counter(), self.totals
        totals["generated"] += len(events.tokens)
        totals["preempted"] += len(plan.preempted)
        for admission in plan.admitted:
            sample = samples.get(admission.request.id)
            if sample and sample.job.num_cached_tokens is None:
                sample.job.num_cached_tokens = admission.num_cached_tokens
                totals.update(
                    prompt=len(admission.request.prompt), cached=admission.num_cached_tokens
                )
        for request_id, position, rows in prompt_logprobs:
            if request_id in samples:
                samples[request_id].job.score_prompt(position, rows)

        reasons = dict(events.finished)
        for request_id, token, row in zip(*events[:3], strict=True):
            sample = samples[request_id]
            sample.job.touch(now, has_token=True)
            sample.advance(token, logprobs[row] if logprobs else None, reasons.get(request_id))
            if sample.finish_reason:
                self._forget(request_id)
                if reasons.pop(request_id, None) is None:  # by a stop string, or a failure
                    self.replicas.finish(index, request_id, sample.finish_reason)
        for request_id, reason in reasons.items():
            self._end(samples[request_id], reason, now)

    def _end(self, sample: Sample, reason: FinishReason, now: float) -> None:
        """Finish a sample that the scheduler no longer holds."""
        sample.job.touch(now, has_token=False)
        sample.end(reason)
        self._forget(sample.request.id)
