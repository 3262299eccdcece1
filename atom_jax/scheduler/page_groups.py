"""A sequence's pages in each page group, and finding a cached prefix that serves all groups.

A group with no window needs every page of a sequence. A group with a window needs only the pages
that a later query can still see, so a prefix hit needs only those before the hit's end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from atom_jax.scheduler.config import SchedulerConfig
from atom_jax.scheduler.pages import PagePool


class HeldPages(NamedTuple):
    """One sequence's pages in one group."""

    pages: tuple[int, ...]
    first: int = 0  # the place of `pages[0]` in the sequence; earlier pages have left the window
    borrowed: int = 0  # how many of the first pages are one loan; none in a group with a window
    published: int = 0  # how many of the first are known to be in the prefix index; likewise

    @property
    def end(self) -> int:
        """The place of the next page."""
        return self.first + len(self.pages)


def keys_of(hashes: Sequence[bytes], group: int) -> Sequence[bytes]:
    """The names in the prefix index of a group's pages, from the hashes of their tokens."""
    return [b"%b%d" % (digest, group) for digest in hashes] if group else hashes


def first_page_needed(position: int, window: int | None, page_size: int) -> int:
    """The first page that is read by a query at `position`, or at the start of its page.

    The second keeps what a prefix hit that ends with the last whole page will need.
    """
    if window is None:
        return 0
    page_start = position - position % page_size
    return max(page_start - window + 1, 0) // page_size


def find_cached(
    pool: PagePool, config: SchedulerConfig, hashes: Sequence[bytes]
) -> tuple[HeldPages, ...]:
    """Each group's pages for the longest prefix that all groups can go on from."""
    end = len(hashes)
    while True:
        found = []
        for group, window in enumerate(config.windows):
            first = first_page_needed(end * config.page_size, window, config.page_size)
            pages = pool.lookup(keys_of(hashes[first:end], group))
            if first + len(pages) < end:
                end = first + len(pages)  # any longer prefix would need the missing page too
                if group or window is not None:  # what was found so far does not fit that end
                    break
            found.append(HeldPages(pages, first))
        else:
            return tuple(found)


def borrow(pool: PagePool, cached: HeldPages, window: int | None) -> tuple[PagePool, HeldPages]:
    """Take a share of cached pages: as one loan, or singly if they will be given up singly."""
    if window is not None:
        return pool.share(cached.pages), cached
    count = len(cached.pages)
    return pool.lend(cached.pages), cached._replace(borrowed=count, published=count)


def publish(
    pool: PagePool, held: HeldPages, group: int, hashes: Sequence[bytes], start: int, stop: int
) -> PagePool:
    """Offer the sequence's pages from place `start` to `stop`, as far as it holds them."""
    start = max(start, held.first)
    keys = keys_of(hashes[start:stop], group)
    return pool.publish(zip(keys, held.pages[start - held.first :], strict=False))
