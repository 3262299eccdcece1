"""Many decode steps at once, for a simulation: most of its steps change nothing but lengths."""

import numpy as np

from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.state import BLOCK, State


def uneventful_steps(state: State) -> int:
    """How many steps can follow in which all decode, and none ends or is preempted.

    Every plan must have been committed. Whether a waiting request would enter is not considered.
    """
    lengths, config = state.lengths, state.config
    slots = np.flatnonzero(lengths.ticket)
    scheduled = lengths.scheduled[slots]
    if not len(slots) or (scheduled < lengths.given[slots]).any():
        return 0
    rounds, spare = divmod(state.pool.available // len(config.windows), len(slots))
    room = np.partition(-scheduled % config.page_size, spare)[spare]
    before_an_end = (lengths.decode_until[slots] - scheduled).min() - 1
    return int(min(before_an_end, rounds * config.page_size + room))


def fast_forward(state: State, steps: int, token: int) -> State:
    """The state after that many uneventful steps, each of which draws `token` in every row."""
    builder = StateBuilder(state)
    lengths = builder.lengths
    slots = np.flatnonzero(lengths.ticket)

    done = lengths.generated[slots] % BLOCK
    written = (np.arange(BLOCK) - done[:, None]) % BLOCK < steps
    for row in np.flatnonzero(done + steps >= BLOCK).tolist():
        slot, kept = int(slots[row]), int(done[row])
        running = builder.at(slot)
        first = builder.recent[slot, :kept].tolist() + [token] * (BLOCK - kept)
        blocks = running.blocks.push_front(first)
        for _ in range((kept + steps) // BLOCK - 1):
            blocks = blocks.push_front([token] * BLOCK)
        builder.running[slot] = running._replace(blocks=blocks)
    builder.recent[slots] = np.where(written, token, builder.recent[slots])
    lengths.generated[slots] += steps
    lengths.scheduled[slots] += steps

    for slot in slots[lengths.scheduled[slots] > lengths.capacity[slots]].tolist():
        builder.grow(slot, int(lengths.scheduled[slot]))
        if builder.config.num_windowed_groups:
            builder.free_behind_windows(slot)
    return builder.build()
