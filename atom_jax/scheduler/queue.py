"""The waiting queue as a value: a leftist heap for the order, and a map for removal by id."""

from __future__ import annotations

import hashlib
import heapq
from typing import Any, NamedTuple

from rpds import HashTrieMap

from atom_jax.requests import Request


def salt_of(request: Request, length: int, epoch: int, rope_switch: int | None) -> bytes:
    """What decides a page's contents beside its tokens: weights, adapter, RoPE, interventions."""
    long_rope = rope_switch is not None and length > rope_switch
    facts = b"%d:%d:%d:%b" % (epoch, request.adapter_id, long_rope, request.cache_salt)
    return hashlib.blake2b(facts, digest_size=16).digest()


class Sequence(NamedTuple):
    """A request, and the tokens from which it starts or, after preemption, starts again."""

    request: Request
    rank: tuple[Any, int]  # the policy's value, then the id; the lowest goes first
    tokens: tuple[int, ...]
    hashes: tuple[bytes, ...]  # of the whole pages of `tokens`; empty without prefix caching
    salt: bytes  # of the hashes

    @property
    def awaits_scores(self) -> bool:
        """Whether its prompt is yet to be scored. That is done once a token has been committed."""
        return self.request.scores_prompt and len(self.tokens) == len(self.request.prompt)

    def reusable_pages(self, page_size: int) -> int:
        """How many pages may come from the cache. The last token's logits are always needed."""
        request, length = self.request, len(self.tokens)
        if request.captures_prompt and length == len(request.prompt):
            return 0
        first_needed = min(request.scores_from, length - 1) if self.awaits_scores else length - 1
        return min(first_needed // page_size, len(self.hashes))


class _Heap(NamedTuple):
    rank: tuple[Any, int]
    depth: int  # of the right spine, which is the short one
    left: _Heap | None
    right: _Heap | None


def _merge(a: _Heap | None, b: _Heap | None) -> _Heap | None:
    if a is None or b is None:
        return a or b
    if b.rank < a.rank:
        a, b = b, a
    left, right = a.left, _merge(a.right, b)
    if left is None or (right is not None and left.depth < right.depth):
        left, right = right, left
    return _Heap(a.rank, 1 + (right.depth if right else 0), left, right)


class WaitingQueue(NamedTuple):
    """The waiting sequences. A removed one stays in the heap until it comes to the top."""

    by_id: HashTrieMap[int, Sequence] = HashTrieMap()
    heap: _Heap | None = None

    def first(self) -> Sequence | None:
        return None if self.heap is None else self.by_id[self.heap.rank[1]]

    def front(self, places: int) -> list[Sequence]:
        """The sequences in the first places, of which removed ones may still take some."""
        found: dict[int, None] = {}
        frontier = [] if self.heap is None else [(self.heap.rank, 0, self.heap)]
        while frontier and len(found) < places:
            rank, number, node = heapq.heappop(frontier)
            found[rank[1]] = None
            for side, child in enumerate((node.left, node.right), 1):
                if child is not None:  # the number settles ties: a preempted one may stand twice
                    heapq.heappush(frontier, (child.rank, 2 * number + side, child))
        return [sequence for i in found if (sequence := self.by_id.get(i))]

    def replace(self, sequence: Sequence) -> WaitingQueue:
        """The queue with `sequence` in place of the one of its id, whose rank is the same."""
        return WaitingQueue(self.by_id.insert(sequence.request.id, sequence), self.heap)

    def push(self, sequence: Sequence) -> WaitingQueue:
        return WaitingQueue(
            self.by_id.insert(sequence.request.id, sequence),
            _merge(self.heap, _Heap(sequence.rank, 1, None, None)),
        )

    def remove(self, request_id: int) -> WaitingQueue:
        by_id = self.by_id.remove(request_id)
        heap = self.heap if by_id else None
        while heap is not None and heap.rank[1] not in by_id:
            heap = _merge(heap.left, heap.right)
        return WaitingQueue(by_id, heap)
