"""Planning a step: decodes first, then unfinished prefill, then new sequences."""

import numpy as np
from jaxtyping import Int

from atom_jax.scheduler import drafting, page_groups, snapshots, step_size
from atom_jax.scheduler.admission import admit
from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.plan import Admission, Chunk, Plan
from atom_jax.scheduler.state import Lengths, State

Slots = Int[np.ndarray, " decodes"]

_NO_PREFILL = 1  # as `max_tokens`, which never holds decodes back


def schedule(state: State, max_tokens: int | None = None) -> tuple[State, Plan]:
    """Plan the next step. It may be called again before the last plan is committed.

    `max_tokens` holds this step's prefill to fewer tokens than the config allows, or to none.
    """
    choice = _choose_drafts(state)
    max_tokens = max_tokens or _throttled_size(state, choice)
    after, plan = _plan_step(state, max_tokens, choice)
    if max_tokens is None and (smaller := step_size.fitted_size(plan, state.config)):
        return _plan_step(state, smaller, choice)  # the state is a value, so it can plan again
    return after, plan


def _choose_drafts(state: State) -> drafting.Choice | None:
    if (config := state.config.drafting) is None:
        return None
    lengths = state.lengths
    decodes = _decoding_slots(lengths)
    if lengths.has_hooks[decodes].any():
        return None
    return drafting.choose(config, state.acceptance, lengths.scheduled[decodes])


def _throttled_size(state: State, choice: drafting.Choice | None) -> int | None:
    """A step with prefill has no drafts, so prompts are not spread out while drafts pay."""
    if choice is not None and not choice.is_probe:
        return None
    size = step_size.throttled_size(state)
    return _NO_PREFILL if size and choice else size


def _plan_step(
    state: State, max_tokens: int | None, choice: drafting.Choice | None
) -> tuple[State, Plan]:
    builder = StateBuilder(state)
    config, lengths = builder.config, builder.lengths

    _free_behind_windows(builder)
    decodes, preempted = _make_room(builder)
    decode_starts = lengths.scheduled[decodes]
    _reserve(builder, decodes, np.ones_like(decodes))

    limit = min(max_tokens or config.max_num_batched_tokens, config.max_num_batched_tokens)
    chunks, admitted = _plan_prefill(builder, limit - len(decodes), may_admit=not preempted)
    only_decodes = not (chunks or preempted)
    drafts = _reserve_drafts(builder, decodes, choice) if only_decodes and choice else 0
    steps = _reserve_more_steps(builder, decodes) if only_decodes and not drafts else 1
    if config.drafting and not drafts:
        builder.acceptance = drafting.save_for_probe(
            config.drafting, builder.acceptance, decode_starts, steps
        )

    rows = np.empty((4, len(decodes) + len(chunks)), np.int64)
    slots, starts, counts, reserved = rows
    slots[: len(decodes)] = decodes
    starts[: len(decodes)] = decode_starts
    reserved[: len(decodes)] = lengths.scheduled[decodes] - decode_starts
    counts[: len(decodes)] = reserved if drafts else 1
    for row, chunk in enumerate(chunks, len(decodes)):
        draws = chunk.samples and chunk.request.max_tokens > 0  # with 0 it is only scored
        rows[:, row] = chunk.slot, chunk.start, len(chunk.tokens), draws
    plan = Plan(
        slots=slots,
        request_ids=lengths.request_id[slots],
        tickets=lengths.ticket[slots],
        starts=starts,
        counts=counts,
        reserved=reserved,
        chunks=tuple(chunks),
        admitted=tuple(admitted),
        new_pages=tuple(builder.new_pages),
        preempted=preempted,
        steps=steps,
        drafts=drafts,
        copies=tuple(builder.copies),
    )
    return builder.build(), plan


def _decoding_slots(lengths: Lengths) -> Slots:
    prefilled = lengths.scheduled >= lengths.given
    return np.flatnonzero(prefilled & (lengths.scheduled < lengths.decode_until))


def _free_behind_windows(builder: StateBuilder) -> None:
    """Look at the sequences that are in prefill, have just left it, or will soon need a page."""
    if builder.config.num_windowed_groups:
        lengths, steps = builder.lengths, builder.config.most_reserved
        moved = (lengths.scheduled <= lengths.given) | (
            lengths.scheduled + steps > lengths.capacity
        )
        for slot in np.flatnonzero(moved & (lengths.ticket > 0)).tolist():
            builder.free_behind_windows(slot)


def _pages_to_reserve(builder: StateBuilder, slots: Slots, tokens: Slots | int) -> int:
    """The pages that these slots lack for that many more tokens each."""
    lengths, config = builder.lengths, builder.config
    lacking = np.maximum(lengths.scheduled[slots] + tokens - lengths.capacity[slots], 0)
    return int((-(-lacking // config.page_size)).sum()) * len(config.windows)


def _make_room(builder: StateBuilder) -> tuple[Slots, tuple[int, ...]]:
    """Preempt the worst-ranked sequences until every decode can have its page.

    Returns the slots that decode, and the ids of the preempted requests.
    """
    preempted: list[int] = []
    decodes = _decoding_slots(builder.lengths)
    while _pages_to_reserve(builder, decodes, 1) > builder.pool.available:
        taken = np.flatnonzero(builder.lengths.ticket).tolist()
        if len(taken) == 1:  # alone it fits, once a commit has moved its windows on
            return decodes[:0], tuple(preempted)
        worst = max(taken, key=lambda slot: builder.at(slot).sequence.rank)
        preempted.append(builder.preempt(worst))
        decodes = _decoding_slots(builder.lengths)
    return decodes, tuple(preempted)


def _reserve(builder: StateBuilder, slots: Slots, tokens: Slots) -> None:
    """Schedule that many more tokens for each slot, with pages for them."""
    lengths = builder.lengths
    lengths.scheduled[slots] += tokens
    for slot in slots[lengths.scheduled[slots] > lengths.capacity[slots]].tolist():
        builder.grow(slot, int(lengths.scheduled[slot]))


def _reserve_drafts(builder: StateBuilder, decodes: Slots, choice: drafting.Choice) -> int:
    """Give the decodes room for drafts, if there are pages for them. Returns `Plan.drafts`."""
    lengths = builder.lengths
    drafts = drafting.share_out(choice, lengths.decode_until[decodes] - lengths.scheduled[decodes])
    if not drafts.any() or _pages_to_reserve(builder, decodes, drafts) > builder.pool.available:
        return 0
    _reserve(builder, decodes, drafts)
    builder.acceptance = builder.acceptance._replace(probe_seconds=0.0)
    return choice.shape.drafts


def _reserve_more_steps(builder: StateBuilder, decodes: Slots) -> int:
    """Make a launch of decodes several steps long, if it may be. Returns its steps."""
    config, lengths = builder.config, builder.lengths
    steps = config.num_scheduler_steps
    if steps == 1 or len(decodes) > (config.multi_step_rows or config.max_num_seqs):
        return 1
    more = np.minimum(lengths.decode_until[decodes] - lengths.scheduled[decodes], steps - 1)
    if more.max(initial=0) < steps - 1 or lengths.single_step[decodes].any():
        return 1
    if _pages_to_reserve(builder, decodes, more) > builder.pool.available:
        return 1
    _reserve(builder, decodes, more)
    return steps


def _plan_prefill(
    builder: StateBuilder, budget: int, may_admit: bool
) -> tuple[list[Chunk], list[Admission]]:
    """Spend the step's other tokens on prompts.

    A sequence is admitted only once the one before it has all its tokens scheduled. So at most one
    is part-way through its prefill, apart from those that have stopped for a snapshot.
    """
    lengths, chunks, admitted = builder.lengths, [], []
    left = lengths.given - lengths.scheduled
    unfinished = sorted(np.flatnonzero(left > 0).tolist(), key=lambda slot: -left[slot])
    while budget > 0:
        if unfinished:
            slot = unfinished.pop()
        elif may_admit and (admission := admit(builder, budget)):
            admitted.append(admission)
            slot = admission.slot
        else:
            break
        if chunk := _next_chunk(builder, slot, budget):
            chunks.append(chunk)
            budget -= len(chunk.tokens)
        if not (chunk and (chunk.samples or _others_may_pass(builder, slot))):
            break
    return chunks, admitted


def _others_may_pass(builder: StateBuilder, slot: int) -> bool:
    """Whether a prefill has only stopped for a snapshot, and has all the pages that it needs."""
    has_stopped = builder.lengths.scheduled[slot] in builder.at(slot).stops
    return has_stopped and not builder.config.num_windowed_groups


def _next_chunk(builder: StateBuilder, slot: int, budget: int) -> Chunk | None:
    """As much of a sequence's known tokens as the budget and the pool allow."""
    config, lengths, sequence = builder.config, builder.lengths, builder.at(slot).sequence
    tokens, start = sequence.tokens, int(lengths.scheduled[slot])
    stops = builder.at(slot).stops
    end = min(len(tokens), start + budget, *(stop for stop in stops if stop > start))
    if config.num_windowed_groups:  # the other groups got all their pages at admission
        affordable = builder.pool.available // config.num_windowed_groups * config.page_size
        end = min(end, int(lengths.capacity[slot]) + affordable)
        if end == start:
            return None
        builder.grow(slot, end)
    if start in stops:
        snapshots.keep(builder, slot, start)
    lengths.scheduled[slot] = end
    _publish(builder, slot, start // config.page_size, end // config.page_size)
    is_scored = sequence.awaits_scores and end > sequence.request.scores_from
    targets = tokens[start + 1 : end + 1] if is_scored else ()
    return Chunk(slot, sequence.request, start, tokens[start:end], targets, len(tokens))


def _publish(builder: StateBuilder, slot: int, start: int, stop: int) -> None:
    """Offer the pages that a chunk fills.

    Each layer writes the whole step's keys before it attends, so later rows of this same step can
    already share them.
    """
    running, updated = builder.at(slot), []
    if start == stop or not running.sequence.hashes:
        return
    for group, held in enumerate(running.held):
        before = len(builder.pool.page_of)
        hashes = running.sequence.hashes
        builder.pool = page_groups.publish(builder.pool, held, group, hashes, start, stop)
        # So that a long sequence's end, for which the device may wait, need not look at each page.
        all_new = len(builder.pool.page_of) == before + stop - start
        if all_new and held.published == start and builder.config.windows[group] is None:
            held = held._replace(published=stop)
        updated.append(held)
    builder.running[slot] = running._replace(held=tuple(updated))
