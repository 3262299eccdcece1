"""How a state begins, and how requests enter and leave it between steps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from atom_jax.outputs import FinishReason
from atom_jax.requests import Request
from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.commit import Events
from atom_jax.scheduler.config import SchedulerConfig
from atom_jax.scheduler.pages import PagePool, common_length, extend_hashes
from atom_jax.scheduler.queue import Sequence, WaitingQueue, salt_of
from atom_jax.scheduler.state import BLOCK, Lengths, State
from atom_jax.scheduler.step_size import demand_of


def new_state(config: SchedulerConfig) -> State:
    """An idle scheduler with an empty pool."""
    slots = config.max_num_seqs
    table = np.zeros((len(Lengths._fields), slots), np.int64)
    recent = np.zeros((slots, BLOCK), np.int32)
    table.flags.writeable = recent.flags.writeable = False
    pool = PagePool(config.pool_pages)
    return State(config, pool, WaitingQueue(), (None,) * slots, table, recent)


def add(state: State, request: Request, generated: Iterable[int] = ()) -> State:
    """Queue a request. With `generated`, it resumes after those tokens."""
    config = state.config
    if request.id <= state.last_id:
        raise ValueError(f"Request ids must increase: {request.id} follows {state.last_id}.")
    _check_can_run(request, config)
    tokens = tuple(request.prompt) + tuple(generated)
    salt = salt_of(request, len(tokens), state.epoch, config.rope_switch)
    hashes: tuple[bytes, ...] = ()
    if config.enable_prefix_caching:
        hashes = extend_hashes(_known_hashes(state, tokens, salt), tokens, config.page_size, salt)
    policy: Any = config.policy
    rank = policy(request, 0) if config.policy_reads_cache else policy(request)
    return dataclasses.replace(
        state,
        waiting=state.waiting.push(Sequence(request, (rank, request.id), tokens, hashes, salt)),
        last_id=request.id,
        demand=state.demand + demand_of(request, config),
    )


def _check_can_run(request: Request, config: SchedulerConfig) -> None:
    if not request.prompt:
        raise ValueError(f"Request {request.id} has an empty prompt.")
    longest = len(request.prompt) + max(request.max_tokens - 1, 0)
    if config.peak_pages(longest) > config.pool_pages:
        raise ValueError(
            f"Request {request.id} needs room for {longest} tokens, but the pool holds "
            f"{config.longest_sequence(longest)}. Shorten it or enlarge the pool."
        )
    if not config.enable_chunked_prefill and longest > config.max_num_batched_tokens:
        raise ValueError(
            f"Request {request.id} may need {longest} tokens in one step, but a step takes "
            f"{config.max_num_batched_tokens}. Raise max_num_batched_tokens or enable chunking."
        )


def _known_hashes(state: State, tokens: tuple[int, ...], salt: bytes) -> tuple[bytes, ...]:
    """The hashes in common with the last arrival. Comparing tokens is much faster than hashing."""
    last, size = state.waiting.by_id.get(state.last_id), state.config.page_size
    if last is None or last.salt != salt:
        return ()
    return last.hashes[: common_length(last.tokens, tokens) // size]


def finish(state: State, request_id: int, reason: FinishReason) -> tuple[State, Events]:
    """End a request from outside, for a stop string or an abort. An ended one is left alone."""
    events = Events(rows=[], request_ids=[], tokens=[], finished={request_id: reason})
    if (sequence := state.waiting.by_id.get(request_id)) is not None:
        waiting = state.waiting.remove(request_id)
        demand = state.demand - demand_of(sequence.request, state.config)
        return dataclasses.replace(state, waiting=waiting, demand=demand), events
    lengths = state.lengths
    for slot in np.flatnonzero((lengths.request_id == request_id) & (lengths.ticket > 0)).tolist():
        builder = StateBuilder(state)
        builder.end(slot)
        return builder.build(), events
    return state, events._replace(finished={})


def new_epoch(state: State, recompute: bool) -> State:
    """For new weights: no page written so far is found again, nor any that the running write.

    With `recompute`, the running are preempted, and so start again from their tokens.
    """
    builder = StateBuilder(state)
    for slot in np.flatnonzero(state.lengths.ticket).tolist() if recompute else ():
        builder.preempt(slot)
    if not builder.lengths.ticket.any():
        builder.pool = PagePool(state.config.pool_pages)
    builder.epoch += 1
    return builder.build()


def reset_prefix_cache(state: State) -> State:
    """Forget every cached page. Nothing may be running."""
    if state.num_running:
        raise ValueError("The prefix cache is in use: finish the running requests first.")
    return dataclasses.replace(state, pool=PagePool(state.config.pool_pages))
