"""Prefix caching for recurrent layers: copies of a sequence's state, in evictable pages.

A prefix can be skipped only up to a position whose state was kept. States are large, so a prefill
stops to keep one at two places at most:

- after its last whole page, for the same prompt again and for a chat's next turn;
- where it parts from an earlier prompt, whose keys and values are cached that far.

The copies are made at the start of a step, in the order of `Plan.copies`. So a snapshot's pages
need no holder: whoever takes them next writes them later.
"""

from collections.abc import Sequence as Hashes

import numpy as np

from atom_jax.scheduler.builder import StateBuilder
from atom_jax.scheduler.pages import PagePool
from atom_jax.scheduler.plan import PageCopy
from atom_jax.scheduler.queue import Sequence


def _keys(digest: bytes, count: int) -> list[bytes]:
    """The names in the prefix index of a snapshot's pages, from the hash of the tokens before."""
    return [b"%b:%d" % (digest, index) for index in range(count)]


def find(pool: PagePool, state_pages: int, hashes: Hashes[bytes]) -> tuple[int, tuple[int, ...]]:
    """The longest prefix that has a whole snapshot, in pages; and that snapshot's pages."""
    for end in range(len(hashes), 0, -1):
        if _keys(hashes[end - 1], 1)[0] in pool.page_of:
            pages = pool.lookup(_keys(hashes[end - 1], state_pages))
            if len(pages) == state_pages:
                return end, pages
    return 0, ()


def stops_of(
    builder: StateBuilder, sequence: Sequence, start: int, parting: int
) -> tuple[int, ...]:
    """The positions after `start` at which a sequence's prefill is to keep its state."""
    config = builder.config
    if not (config.state_pages and config.enable_chunked_prefill and sequence.hashes):
        return ()
    last = (len(sequence.tokens) - 1) // config.page_size * config.page_size
    return tuple(sorted(stop for stop in {parting, last} if stop > start))


def is_coming(builder: StateBuilder, sequence: Sequence, start: int) -> bool:
    """Whether a running sequence is about to keep a state from which this one could start later."""
    lengths, size = builder.lengths, builder.config.page_size
    reusable = sequence.reusable_pages(size) * size
    for slot in np.flatnonzero(lengths.scheduled < lengths.given).tolist():
        running = builder.at(slot)
        stop = int(lengths.scheduled[slot])
        if stop in running.stops and start < stop <= reusable:
            page = stop // size - 1
            if running.sequence.hashes[page] == sequence.hashes[page]:
                return True
    return False


def keep(builder: StateBuilder, slot: int, position: int) -> None:
    """Copy the state of a slot that has come to `position`, if there is room."""
    running, count = builder.at(slot), builder.config.state_pages
    keys = _keys(running.sequence.hashes[position // builder.config.page_size - 1], count)
    if builder.pool.available < count or len(builder.pool.lookup(keys)) == count:
        return
    pool, pages = builder.pool.allocate(count)
    builder.pool = pool.publish(zip(keys, pages, strict=True)).release(pages)
    builder.copies.append(PageCopy(running.state_pages, pages))
