"""The page pool as a value: free pages, the prefix index, and least-recently-used eviction.

A page is in exactly one condition:

- free: in `free`, or at `untouched` and above;
- private: held by one sequence, and unknown to the pool;
- shared: published under the hash of its contents, and has one holder plus any `sharers`;
- evictable: published, held by none, and linked in `lru`.

A holder is a sequence, or a loan: all who borrowed the same list of pages. So only the first and
the last user of a long prefix pay for each of its pages.
"""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from rpds import HashTrieMap, List

_ENDS = -1  # the node that joins the two ends of the circular LRU list


def common_length(a: tuple[Hashable, ...], b: tuple[Hashable, ...]) -> int:
    """The length of the prefix that both have. Halving leaves the comparing to fast slices."""
    same, most = 0, min(len(a), len(b))
    while same < most:
        middle = (same + most + 1) // 2
        same, most = (middle, most) if a[same:middle] == b[same:middle] else (same, middle - 1)
    return same


def extend_hashes(
    hashes: Sequence[bytes], tokens: Sequence[int], page_size: int, salt: bytes
) -> tuple[bytes, ...]:
    """The hash of every whole page of `tokens`, given those of the first pages.

    A hash covers the one before it, and so names the whole prefix and the salt.
    """
    chain = list(hashes)
    digest, rest = chain[-1] if chain else salt, array("i", tokens[len(chain) * page_size :])
    contents, size = rest.tobytes(), page_size * rest.itemsize
    for end in range(size, len(contents) + 1, size):
        digest = hashlib.blake2b(digest + contents[end - size : end], digest_size=16).digest()
        chain.append(digest)
    return tuple(chain)


# Each page maps to its older and its newer neighbour.
Lru: TypeAlias = "HashTrieMap[int, tuple[int, int]]"


def _unlink(lru: Lru, page: int) -> Lru:
    older, newer = lru[page]
    lru = lru.remove(page).insert(older, (lru[older][0], newer))
    return lru.insert(newer, (older, lru[newer][1]))


def _append(lru: Lru, pages: list[int]) -> Lru:
    chain = [lru[_ENDS][0], *pages, _ENDS]
    lru = lru.insert(chain[0], (lru[chain[0]][0], chain[1]))
    lru = lru.update(dict(zip(pages, zip(chain, chain[2:], strict=False), strict=True)))
    return lru.insert(_ENDS, (chain[-2], lru[_ENDS][1]))


class PagePool(NamedTuple):
    """The pool. An operation costs time in proportion to the pages it names, not to its size."""

    size: int
    untouched: int = 0
    free: List[int] = List()
    page_of: HashTrieMap[bytes, int] = HashTrieMap()
    hash_of: HashTrieMap[int, bytes] = HashTrieMap()
    sharers: HashTrieMap[int, int] = HashTrieMap()
    lru: Lru = HashTrieMap({_ENDS: (_ENDS, _ENDS)})
    loans: HashTrieMap[tuple[int, ...], int] = HashTrieMap()

    @property
    def evictable(self) -> int:
        return len(self.lru) - 1

    @property
    def available(self) -> int:
        """Pages that are free or evictable."""
        return self.size - self.untouched + len(self.free) + len(self.lru) - 1

    def allocate(self, count: int) -> tuple[PagePool, tuple[int, ...]]:
        """Take private pages, evicting only when none is free. `count` must be available."""
        size, untouched, free, page_of, hash_of, sharers, lru, loans = self
        pages = []
        for _ in range(count):
            if free:
                page, free = next(iter(free)), free.drop_first()
            elif untouched < size:
                page, untouched = untouched, untouched + 1
            else:
                page = lru[_ENDS][1]
                lru = _unlink(lru, page)
                page_of, hash_of = page_of.remove(hash_of[page]), hash_of.remove(page)
            pages.append(page)
        return PagePool(size, untouched, free, page_of, hash_of, sharers, lru, loans), tuple(pages)

    def publish(self, hashed_pages: Iterable[tuple[bytes, int]]) -> PagePool:
        """Offer full private pages to other sequences. A duplicate stays private."""
        new = {digest: page for digest, page in hashed_pages if digest not in self.page_of}
        hash_of = self.hash_of.update({page: digest for digest, page in new.items()})
        return self._replace(page_of=self.page_of.update(new), hash_of=hash_of)

    def lookup(self, hashes: Iterable[bytes]) -> tuple[int, ...]:
        """The pages of the longest published prefix."""
        pages = []
        for digest in hashes:
            if (page := self.page_of.get(digest)) is None:
                break
            pages.append(page)
        return tuple(pages)

    def evictable_among(self, pages: tuple[int, ...]) -> int:
        return 0 if pages in self.loans else sum(page in self.lru for page in pages)

    def share(self, pages: tuple[int, ...]) -> PagePool:
        """Add a holder to each of these published pages."""
        sharers, lru = {}, self.lru
        for page in pages:
            if page in lru:
                lru = _unlink(lru, page)
            else:
                sharers[page] = self.sharers.get(page, 0) + 1
        return self._replace(sharers=self.sharers.update(sharers), lru=lru)

    def lend(self, pages: tuple[int, ...]) -> PagePool:
        """Add a user to the loan of these published pages."""
        if not pages:
            return self
        users = self.loans.get(pages) or 0
        pool = self if users else self.share(pages)
        return pool._replace(loans=self.loans.insert(pages, users + 1))

    def release(self, pages: tuple[int, ...], borrowed: int = 0, published: int = 0) -> PagePool:
        """Give up a sequence's pages. Its tail will be evicted first.

        The first `borrowed` are a loan, and at least the first `published` are in the index.
        """
        loans, loan, kept = self.loans, pages[:borrowed], 0
        if loan and loans[loan] > 1:
            loans, kept = loans.insert(loan, loans[loan] - 1), borrowed
        else:
            loans = loans.discard(loan)
        free, sharers, unused = self.free, {}, []
        for page in reversed(pages[published:]):
            if page in self.hash_of:
                unused.append(page)
            else:
                free = free.push_front(page)
        unused += reversed(pages[kept:published])
        if self.sharers:
            sharers = {page: count - 1 for page in unused if (count := self.sharers.get(page))}
            unused = [page for page in unused if page not in sharers]
        lru = _append(self.lru, unused)
        return self._replace(free=free, sharers=self.sharers.update(sharers), lru=lru, loans=loans)
