"""Admitting the next waiting sequence: its turn, its cached prefix, its pages and its slot."""

import bisect
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from atom_jax.scheduler import page_groups, snapshots
from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.page_groups import HeldPages
from atom_jax.scheduler.pages import extend_hashes
from atom_jax.scheduler.plan import Admission, NewPages, PageCopy
from atom_jax.scheduler.policies import LOOKAHEAD
from atom_jax.scheduler.queue import Sequence, salt_of
from atom_jax.scheduler.state import Running


class _Hit(NamedTuple):
    """What the prefix cache has for a sequence."""

    groups: tuple[HeldPages, ...]
    snapshot: tuple[int, ...] = ()  # the pages of the recurrent state at their end
    parting: int = 0  # how many tokens have cached keys and values, with a state or not


def admit(builder: StateBuilder, budget: int) -> Admission | None:
    """Give the next waiting sequence a slot, if there is one and its pages fit."""
    config, lengths = builder.config, builder.lengths
    num_running = int(np.count_nonzero(lengths.ticket))
    most = min(config.max_num_seqs, config.max_num_batched_tokens)  # all may decode in one step
    if num_running == most or (sequence := _next_in_line(builder)) is None:
        return None
    request, known = sequence.request, len(sequence.tokens)

    hit = _look_up(builder, sequence)
    num_cached_tokens = hit.groups[0].end * config.page_size
    if config.state_pages and snapshots.is_coming(builder, sequence, num_cached_tokens):
        return None
    if not config.enable_chunked_prefill and known - num_cached_tokens > budget:
        return None
    # A spare page for each running sequence keeps the newcomer from being preempted at once.
    spare = num_running * len(config.windows)
    if _pages_needed(builder, known, hit) + spare > builder.pool.available:
        return None

    slot = int(np.argmin(lengths.ticket))
    if hit.snapshot:  # it is now the last to be evicted
        builder.pool = builder.pool.share(hit.snapshot).release(hit.snapshot)
    held = _take_pages(builder, slot, known, hit)
    state_pages = _take_state_pages(builder, slot, hit.snapshot) if config.state_pages else ()
    stops = snapshots.stops_of(builder, sequence, num_cached_tokens, hit.parting)
    limit = len(request.prompt) + request.max_tokens
    decode_until = limit - 1
    if config.rope_switch is not None and known <= config.rope_switch:
        decode_until = min(decode_until, config.rope_switch)
    builder.last_ticket += 1
    lengths.ticket[slot] = builder.last_ticket
    lengths.request_id[slot] = request.id
    lengths.given[slot] = known
    lengths.scheduled[slot] = num_cached_tokens
    lengths.capacity[slot] = min(group.end for group in held) * config.page_size
    lengths.limit[slot] = limit
    lengths.decode_until[slot] = decode_until
    lengths.single_step[slot] = request.single_step
    lengths.has_hooks[slot] = request.hooks is not None
    lengths.adapter[slot] = request.adapter_id
    builder.running[slot] = Running(sequence, held, state_pages=state_pages, stops=stops)
    builder.waiting = builder.waiting.remove(request.id)
    unwindowed = held[: len(held) - config.num_windowed_groups]
    return Admission(slot, request, sequence.tokens, _side_by_side(unwindowed), num_cached_tokens)


def _next_in_line(builder: StateBuilder) -> Sequence | None:
    """The policy's first. While its adapter must wait for a slot, a few later ones may pass it."""
    first = _first_by_policy(builder)
    if first is None or first.request.adapter is None:
        return first
    running = set(builder.lengths.adapter.tolist()) - {0}
    if first.request.adapter_id in running or len(running) < builder.config.max_loras:
        return first
    last_to_pass = first.request.id + LOOKAHEAD  # or a steady stream would pass it for ever
    for sequence in builder.waiting.front(LOOKAHEAD):
        if sequence.request.adapter_id in running | {0} and sequence.request.id <= last_to_pass:
            return _with_current_salt(builder, sequence)
    return None


def _first_by_policy(builder: StateBuilder) -> Sequence | None:
    if not builder.config.policy_reads_cache:
        first = builder.waiting.first()
        return first and _with_current_salt(builder, first)
    policy: Any = builder.config.policy

    def rank(sequence: Sequence) -> tuple[Any, int]:
        cached_tokens = _likely_cached_tokens(builder, sequence)
        return policy(sequence.request, cached_tokens), sequence.request.id

    front = [_with_current_salt(builder, sequence) for sequence in builder.waiting.front(LOOKAHEAD)]
    return min(front, key=rank, default=None)


def _with_current_salt(builder: StateBuilder, sequence: Sequence) -> Sequence:
    """The sequence, hashed again if the weights or its RoPE have changed since it was queued."""
    config = builder.config
    if not config.enable_prefix_caching or not (builder.epoch or config.rope_switch):
        return sequence
    salt = salt_of(sequence.request, len(sequence.tokens), builder.epoch, config.rope_switch)
    if salt != sequence.salt:
        hashes = extend_hashes((), sequence.tokens, config.page_size, salt)
        sequence = sequence._replace(hashes=hashes, salt=salt)
        builder.waiting = builder.waiting.replace(sequence)
    return sequence


def _look_up(builder: StateBuilder, sequence: Sequence) -> _Hit:
    """The longest cached prefix that every layer can go on from."""
    pool, config = builder.pool, builder.config
    reusable = sequence.hashes[: sequence.reusable_pages(config.page_size)]
    groups = page_groups.find_cached(pool, config, reusable)
    if not config.state_pages:
        return _Hit(groups)
    parting = groups[0].end * config.page_size
    while True:  # a shorter prefix may lack the pages of its window
        end, snapshot = snapshots.find(pool, config.state_pages, reusable[: groups[0].end])
        if end == groups[0].end:
            return _Hit(groups, snapshot, parting)
        groups = page_groups.find_cached(pool, config, reusable[:end])


def _likely_cached_tokens(builder: StateBuilder, sequence: Sequence) -> int:
    """A quick count for ranking, which many waiting sequences get at each admission."""
    size, indexed = builder.config.page_size, builder.pool.page_of
    if builder.config.windows[0] is not None:
        return _look_up(builder, sequence).groups[0].end * size
    # Tails are evicted first, so halving nearly always finds the first page that is missing.
    most = sequence.reusable_pages(size)
    return size * bisect.bisect(sequence.hashes, False, hi=most, key=lambda key: key not in indexed)


def _pages_needed(builder: StateBuilder, known: int, hit: _Hit) -> int:
    """The available pages that a sequence takes to get through its prefill."""
    config = builder.config
    needed = config.state_pages
    for hits, window in zip(hit.groups, config.windows, strict=True):
        uncached = config.pages_for(known) - hits.end
        needed += min(uncached, config.peak_group_pages(known, window) - len(hits.pages))
        needed += builder.pool.evictable_among(hits.pages)
    return needed


def _take_pages(builder: StateBuilder, slot: int, known: int, hit: _Hit) -> tuple[HeldPages, ...]:
    """Borrow the cached pages. Groups with no window also get pages for all the known tokens."""
    config, held = builder.config, []
    # First, so that none is evicted.
    for hits, window in zip(hit.groups, config.windows, strict=True):
        builder.pool, borrowed = page_groups.borrow(builder.pool, hits, window)
        held.append(borrowed)
    for group, window in enumerate(config.windows):
        if window is None:
            builder.pool, own = builder.pool.allocate(config.pages_for(known) - held[group].end)
            held[group] = held[group]._replace(pages=held[group].pages + own)
        builder.new_pages.append(NewPages(group, slot, held[group].first, held[group].pages))
    return tuple(held)


def _take_state_pages(
    builder: StateBuilder, slot: int, snapshot: tuple[int, ...]
) -> tuple[int, ...]:
    """Pages for a recurrent state, which starts as a copy of the snapshot if there is one.

    The snapshot's own pages may be among them, or have been given out just now. It is still whole,
    since a step's copies come before its writes.
    """
    config = builder.config
    builder.pool, pages = builder.pool.allocate(config.state_pages)
    builder.new_pages.append(NewPages(len(config.windows), slot, 0, pages))
    if snapshot:
        builder.copies.append(PageCopy(snapshot, pages))
    return pages


def _side_by_side(groups: tuple[HeldPages, ...]) -> tuple[Hashable, ...]:
    """`Admission.pages`, from the groups that have no window."""
    if len(groups) == 1:
        return groups[0].pages
    return tuple(zip(*(group.pages for group in groups), strict=True))
