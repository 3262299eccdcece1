"""Many decode steps at once, for a simulation: most of its steps change nothing but lengths."""

import numpy as np

from atom_jax.scheduler.state import BLOCK, Draft, State


def uneventful_steps(state: State) -> int:
    """How many steps can follow in which all decode, and none ends or is preempted.

    Every plan must have been committed. Whether a waiting request would enter is not considered.
    """
    ticket, _, _, scheduled, given, limit = state.table[:, state.table[0] > 0]
    if not len(ticket) or (scheduled < given).any():
        return 0
    size = state.config.page_size
    rounds, spare = divmod(state.pool.available, len(ticket))
    out_of_pages = rounds * size + np.partition(-scheduled % size, spare)[spare]
    return int(min((limit - scheduled).min() - 2, out_of_pages))


def leap(state: State, steps: int, token: int) -> State:
    """The state after that many uneventful steps, each of which draws `token` in every row."""
    draft, size = Draft(state), state.config.page_size
    lengths, slots = draft.lengths, np.flatnonzero(state.table[0])
    first_edges = (-lengths.scheduled[slots] % size).tolist()
    edges = sorted(
        (step, slot)
        for slot, first in zip(slots.tolist(), first_edges, strict=True)
        for step in range(first, steps, size)
    )
    draft.open_pages([slot for _, slot in edges])

    done = lengths.generated[slots] % BLOCK
    written = (np.arange(BLOCK) - done[:, None]) % BLOCK < steps
    for row in np.flatnonzero(done + steps >= BLOCK).tolist():
        slot, kept = int(slots[row]), int(done[row])
        seat = draft.seat(slot)
        blocks = seat.blocks.push_front(
            draft.recent[slot, :kept].tolist() + [token] * (BLOCK - kept)
        )
        for _ in range((kept + steps) // BLOCK - 1):
            blocks = blocks.push_front([token] * BLOCK)
        draft.seats[slot] = seat._replace(blocks=blocks)
    draft.recent[slots] = np.where(written, token, draft.recent[slots])
    lengths.generated[slots] += steps
    lengths.scheduled[slots] += steps
    return draft.freeze()
