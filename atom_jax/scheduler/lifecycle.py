"""How a state begins, and how requests enter and leave it between steps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from atom_jax.outputs import FinishReason
from atom_jax.requests import Request
from atom_jax.scheduler.commit import Events
from atom_jax.scheduler.pages import PagePool, common_length, extend_hashes, salt_of
from atom_jax.scheduler.queue import Sequence, WaitingQueue
from atom_jax.scheduler.state import BLOCK, Draft, Lengths, SchedulerConfig, State


def new_state(config: SchedulerConfig) -> State:
    slots = config.max_num_seqs
    table = np.zeros((len(Lengths._fields), slots), np.int64)
    recent = np.zeros((slots, BLOCK), np.int32)
    table.flags.writeable = recent.flags.writeable = False
    pool = PagePool(config.num_pages)
    return State(config, pool, WaitingQueue(), table, (None,) * slots, recent)


def _known_hashes(state: State, tokens: tuple[int, ...], salt: bytes) -> tuple[bytes, ...]:
    """Those in common with the last arrival. Comparing tokens is much faster than hashing them."""
    last, size = state.waiting.by_id.get(state.last_id), state.config.page_size
    if last is None or last.salt != salt:
        return ()
    return last.hashes[: common_length(last.tokens, tokens) // size]


def add(state: State, request: Request, generated: Iterable[int] = ()) -> State:
    """Queue a request. With `generated`, it resumes after those tokens."""
    config = state.config
    if request.id <= state.last_id:
        raise ValueError(f"Request ids must increase: {request.id} follows {state.last_id}.")
    if not request.prompt:
        raise ValueError(f"Request {request.id} has an empty prompt.")
    longest = len(request.prompt) + max(request.max_tokens - 1, 0)
    if longest > config.num_pages * config.page_size:
        raise ValueError(
            f"Request {request.id} needs room for {longest} tokens, but the pool holds "
            f"{config.num_pages * config.page_size}. Shorten it or enlarge the pool."
        )
    if not config.enable_chunked_prefill and longest > config.max_num_batched_tokens:
        raise ValueError(
            f"Request {request.id} may need {longest} tokens in one step, but a step takes "
            f"{config.max_num_batched_tokens}. Raise max_num_batched_tokens or enable chunking."
        )
    tokens, salt = (
        tuple(request.prompt) + tuple(generated),
        salt_of(state.epoch, request.cache_salt),
    )
    hashes: tuple[bytes, ...] = ()
    if config.enable_prefix_caching:
        hashes = extend_hashes(_known_hashes(state, tokens, salt), tokens, config.page_size, salt)
    policy: Any = config.policy
    rank = policy(request, 0) if config.policy_reads_cache else policy(request)
    sequence = Sequence(request, (rank, request.id), tokens, hashes, salt)
    return dataclasses.replace(state, waiting=state.waiting.push(sequence), last_id=request.id)


def finish(state: State, request_id: int, reason: FinishReason) -> tuple[State, Events]:
    """End a request from outside, for a stop string or an abort. An ended one is left alone."""
    events = Events([], [], [], [(request_id, reason)])
    if request_id in state.waiting.by_id:
        return dataclasses.replace(state, waiting=state.waiting.remove(request_id)), events
    for slot, seat in enumerate(state.seats):
        if seat is not None and seat.sequence.request.id == request_id:
            draft = Draft(state)
            draft.vacate(slot)
            return draft.freeze(), events
    return state, Events([], [], [], [])


def new_epoch(state: State, recompute: bool) -> State:
    """For new weights: no page written so far is found again, nor any that the running write.

    With `recompute`, the running are preempted, and so start again from their tokens.
    """
    draft = Draft(state)
    for slot in np.flatnonzero(state.lengths.ticket).tolist() if recompute else ():
        draft.waiting = draft.waiting.push(draft.vacate(slot))
    if not draft.lengths.ticket.any():
        draft.pool = PagePool(state.config.num_pages)
    draft.epoch += 1
    return draft.freeze()


def reset_prefix_cache(state: State) -> State:
    """Forget every cached page. Nothing may be running."""
    if state.num_running:
        raise ValueError("The prefix cache is in use: finish the running requests first.")
    return dataclasses.replace(state, pool=PagePool(state.config.num_pages))
