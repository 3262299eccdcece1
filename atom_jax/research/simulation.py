"""`simulate`: the engine's own scheduler on a trace, with a cost model in place of the GPU."""

import collections
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

from atom_jax import scheduler
from atom_jax.checks import refuse_unknown
from atom_jax.config import EngineOptions, parse_options
from atom_jax.requests import Request
from atom_jax.research.costs import CostModel
from atom_jax.research.runs import Run, Tally
from atom_jax.research.timing import Step
from atom_jax.research.traces import BLOCK_TOKENS, TraceRequest, checked, read_trace
from atom_jax.scheduler import SchedulerConfig
from atom_jax.scheduler.cascade import CascadeGroups
from atom_jax.scheduler.step_size import may_throttle
from atom_jax.startup import quick_garbage_collection

logger = logging.getLogger("atom_jax")

OPTIONS = (
    "num_gpu_blocks_override",
    "block_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "reorder_offline",
)
_NO_LIMIT = 2**40  # pages
_DRAWN = 0  # every generated token


def simulate(
    trace: str | os.PathLike[str] | Iterable[Any],
    policy: str | scheduler.Policy,
    cost_model: CostModel | Callable[[Step], float],
    **options: Any,
) -> Run:
    """Run the engine's scheduler over a trace of requests, with no model and no GPU.

    Args:
        trace: A trace file, or a list of `TraceRequest`.
        policy: A scheduling policy, or the name of a built-in one.
        cost_model: Gives each step's seconds.
        options: docs/simulation.md lists them.

    Example:
        print(atom_jax.simulate("trace.jsonl", "fcfs", CostModel(model, "h100")))
    """
    refuse_unknown(options, OPTIONS, "simulation option")
    running = parse_options(options).running
    running = dataclasses.replace(running, reorder_offline=bool(options.get("reorder_offline")))
    if not callable(cost_model):
        raise TypeError(
            "cost_model must be an atom_jax.research.CostModel, or a function from a Step to "
            f"seconds; got {cost_model!r:.60}"
        )
    simulation = _Simulation(scheduler.policy_of(policy), cost_model, running)
    with quick_garbage_collection():
        run = simulation.run(_requests(trace))
    if run.refused:
        index, reason = next(iter(run.refused.items()))
        logger.warning("%d requests were refused. Number %d: %s", len(run.refused), index, reason)
    return run


def _requests(trace: Any) -> list[TraceRequest]:
    if isinstance(trace, str | os.PathLike):
        return read_trace(trace)
    requests = []
    for index, given in enumerate(trace.to_dict("records") if hasattr(trace, "columns") else trace):
        try:
            requests.append(checked(given))
        except (TypeError, ValueError) as error:
            fields = ", ".join(TraceRequest._fields)
            raise ValueError(f"Request {index} of the trace ({fields}): {error}.") from None
    return requests


class _Prompts:
    """Makes up token ids, equal where the trace says so. They are negative, unlike real ones."""

    def __init__(self) -> None:
        self._new = itertools.count(-1, -1).__next__
        self._of_block: dict[int, int] = collections.defaultdict(self._new)

    def __call__(self, request: TraceRequest) -> tuple[int, ...]:
        if np.ndim(request.prompt):
            return tuple(np.asarray(request.prompt).tolist())
        length, tokens = request.prompt_tokens, []
        for block in request.blocks:
            tokens += [self._of_block[block]] * BLOCK_TOKENS
        return tuple(tokens[:length]) + (self._new(),) * (length - len(tokens))


def _config_of_model(
    cost: CostModel, pages: int, options: EngineOptions, policy: scheduler.Policy
) -> SchedulerConfig:
    """The scheduler of the engine that a `CostModel` stands for."""
    if not pages:
        raise ValueError(
            f"{cost!r}: the weights leave no room for a pool. Choose a larger GPU or a "
            "quantization, or pass num_gpu_blocks_override."
        )
    caching = options.enable_prefix_caching
    config = cost.spec.scheduler_config(pages, prefix_caching=caching, policy=policy)
    # The cost model shares a launch's time among its steps.
    return dataclasses.replace(config, num_scheduler_steps=1)


def _config_of_options(options: EngineOptions, policy: scheduler.Policy) -> SchedulerConfig:
    """The scheduler under a plain function of a `Step`, which knows no buckets and no pool."""
    tokens = options.max_num_batched_tokens or SchedulerConfig.max_num_batched_tokens
    return SchedulerConfig(
        num_pages=options.num_gpu_blocks_override or _NO_LIMIT,
        page_size=options.block_size,
        max_num_seqs=min(options.max_num_seqs or SchedulerConfig.max_num_seqs, tokens),
        max_num_batched_tokens=tokens,
        enable_prefix_caching=options.enable_prefix_caching,
        enable_chunked_prefill=options.enable_chunked_prefill,
        policy=policy,
    )


class _Simulation:
    """The real scheduler, run against a cost model's clock.

    As an engine without `async_scheduling`: a step is committed before the next is planned.
    """

    def __init__(self, policy: scheduler.Policy, cost: Any, options: EngineOptions) -> None:
        if options.reorder_offline and policy is not scheduler.first_come:
            raise ValueError("reorder_offline is itself an order. Pass it with the policy 'fcfs'.")
        policy = scheduler.longest_first if options.reorder_offline else policy
        self.longest, pages = options.max_model_len or math.inf, options.num_gpu_blocks_override
        if isinstance(cost, CostModel):
            cost = cost.under(options)
            self.longest = min(self.longest, cost.spec.config.context_length)
            pages = pages or cost.num_pages
            config = _config_of_model(cost, pages, options, policy)
        else:
            config = _config_of_options(options, policy)
        self.cost, self.reorders = cost, options.reorder_offline
        self.capacity = pages and pages * options.block_size
        # A prefix cache keeps every token that is written, until the pool is full.
        self.written = 0
        self.cacheable = (self.capacity if options.enable_prefix_caching else None) or math.inf
        self.state, self.tally, self.now = scheduler.new_state(config), Tally(), -math.inf
        self.prompts = _Prompts()
        self.refused: dict[int, str] = {}
        self.preempted = set[int]()
        self.cascade: CascadeGroups | None = None  # none if no two prompts can share a page
        self.configs = dataclasses.replace(config, enable_prefix_caching=False), config

    def run(self, trace: list[TraceRequest]) -> Run:
        to_come = collections.deque(sorted(enumerate(trace), key=lambda pair: pair[1].arrival))
        if any(request.blocks or np.ndim(request.prompt) for request in trace):
            self.cascade = CascadeGroups(self.state.config.max_num_seqs)
        while to_come or not self.state.idle:
            if self.state.idle:
                self.tally.rest(self.state, self.now)
                self.now = max(self.now, to_come[0][1].arrival)
            while to_come and to_come[0][1].arrival <= self.now:
                self._add(*to_come.popleft())
            if not self.state.idle and self._step():
                self._fast_forward(until=to_come[0][1].arrival if to_come else math.inf)
        self.tally.rest(self.state, self.now)
        return self.tally.run(self.capacity, self.refused)

    def _refusal(self, request: TraceRequest) -> str | None:
        """Why the request could never run, if it could not."""
        config, length = self.state.config, request.prompt_tokens
        total = length + request.output_tokens
        held = max(total - 1, length)  # the last token is never read
        if total > self.longest:
            return f"It has {total} tokens, but max_model_len is {self.longest}."
        if config.peak_pages(held) > config.pool_pages:
            return f"It has {total} tokens, but the pool holds {config.longest_sequence(held)}."
        if not config.enable_chunked_prefill and held > config.max_num_batched_tokens:
            return f"It has {total} tokens, but a step takes {config.max_num_batched_tokens}."
        return None if length else "Its prompt is empty."

    def _add(self, index: int, given: TraceRequest) -> None:
        if reason := self._refusal(given):
            self.refused[index] = reason
            return
        number, prompt = self.state.last_id + 1, self.prompts(given)
        request = Request(
            id=number,
            prompt=prompt,
            max_tokens=int(given.output_tokens),
            priority=int(given.priority),
            reorderable=self.reorders,
        )
        self.state = scheduler.add(self.state, request)
        self.tally.arrive(request, given.arrival, index)
        if isinstance(self.cost, CostModel):
            self.now += self.cost.arrival_seconds(given.prompt_tokens)

    def _seconds(self, step: Step) -> float:
        if isinstance(self.cost, CostModel):
            self.written += step.decodes + step.prefill_tokens
            return self.cost(step, evicts=self.written > self.cacheable)
        seconds = self.cost(step)
        try:
            if 0 <= seconds < math.inf:
                return float(seconds)
        except TypeError:
            pass
        raise ValueError(
            f"The cost model must return seconds, but gave {seconds!r:.60} for {step}."
        )

    def _index_only_what_may_be_found(self) -> None:
        """Turn the prefix cache off while nothing can hit it: indexing is most of the work.

        If all prompts differ, only a preempted request finds any page, and only pages that are
        freed after its own can outlast them.
        """
        state = self.state
        needed = (
            self.cascade
            or self.preempted
            or state.pool.available < state.num_running * len(state.config.windows)
        )
        if (config := self.configs[bool(needed)]) is not state.config:
            self.state = dataclasses.replace(state, config=config)

    def _shared(self, slots: Int[np.ndarray, " decodes"]) -> int:
        """`Step.shared_tokens` for the decodes in these slots."""
        pages = self.cascade.sort(slots)[1].sum() if self.cascade else 0
        return int(pages) * self.state.config.page_size

    def _step(self) -> bool:
        """Run a step, and say whether the queue is stuck until a request arrives or ends."""
        self._index_only_what_may_be_found()
        state, plan = scheduler.schedule(self.state)
        self.tally.plan(state, plan, self.now)
        self.preempted.update(plan.preempted)
        for admission in plan.admitted:
            self.preempted.discard(admission.request.id)
            if self.cascade:
                self.cascade.enter(admission.slot, admission.pages)
        decodes = plan.num_decodes
        if plan.num_rows:
            chunks = tuple((chunk.start, len(chunk.tokens)) for chunk in plan.chunks)
            context = int(plan.starts[:decodes].sum()) + decodes
            self.now += self._seconds(
                Step(decodes, context, chunks, self._shared(plan.slots[:decodes]))
            )
        state, events = scheduler.commit(state, plan, np.full(plan.num_rows, _DRAWN))
        self.state = state
        self.tally.commit(events, self.now)
        if not state.num_waiting or state.num_running == state.config.max_num_seqs:
            return True
        eventful = plan.chunks or plan.preempted or events.finished
        return not (eventful or may_throttle(state) or state.config.policy_reads_cache)

    def _fast_forward(self, until: float) -> None:
        """Pass over steps in which all sequences only decode, without scheduling each."""
        if self.now >= until or (most := scheduler.uneventful_steps(self.state)) < 2:
            return
        decodes, context = self.state.num_running, int(self.state.lengths.scheduled.sum())
        steps, began, shared = 0, self.now, self._shared(np.flatnonzero(self.state.lengths.ticket))
        while steps < most and self.now < until:
            steps, began = steps + 1, self.now
            self.now += self._seconds(Step(decodes, context + steps * decodes, (), shared))
        self.state = scheduler.fast_forward(self.state, steps, _DRAWN)
        self.tally.fast_forward(self.state, steps, began)
