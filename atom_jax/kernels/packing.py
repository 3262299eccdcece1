"""How whole sequences lie in the differentiable pass: flat, with a shared prompt only once.

A *group* is a *leader*, which has all its tokens, and then its *followers*, which have only those
after the prefix that the group shares. Padding comes last, each token a sequence of its own.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages, RaggedBatch

PAGE_SIZE = 16  # a shared prefix is a multiple of it, so that the engine's kernels can read it
_NO_WINDOW = 1 << 30

ByToken = Int[Array, " tokens"]
BySeq = Int[Array, " seqs"]


class Tokens(NamedTuple):
    """Where each token stands. Indices are flat ones."""

    indices: ByToken
    positions: ByToken  # in its sequence
    seen_until: ByToken  # it is a key for the tokens from itself up to here
    own_starts: ByToken  # of its sequence's own tokens
    prefix_starts: ByToken  # of its group's leader
    prefix_lens: ByToken  # that its group shares

    def at(self, index: object) -> "Tokens":
        """Each field indexed so."""
        return Tokens(*(field[index] for field in self))  # type: ignore[index]

    def index_of(self, positions: Int[Array, "*#shape"]) -> Int[Array, "*shape"]:
        """The index of the token at an earlier position of each token's sequence."""
        in_own = self.indices - (self.positions - positions)
        return jnp.where(positions < self.prefix_lens, self.prefix_starts + positions, in_own)

    def see(self, keys: "Tokens", window: int | None) -> Bool[Array, "queries keys"]:
        """Whether each of these tokens attends to each of the others."""
        ours = self.at(jnp.s_[:, None])
        visible = (keys.indices <= ours.indices) & (ours.indices < keys.seen_until)
        return visible if window is None else visible & (ours.positions - keys.positions < window)

    def padded(self, multiple: int) -> "Tokens":
        """These tokens, and padding up to a multiple."""
        more = len(self.indices) + jnp.arange(-len(self.indices) % multiple)
        alone = Tokens(more, 0 * more, more + 1, more, more, 0 * more)
        return Tokens(*map(jnp.concatenate, zip(self, alone, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """Sequences in the order in which they lie. Those with no tokens come last."""

    counts: BySeq  # of its own tokens
    skipped: BySeq  # the tokens that it takes from its leader; none for that itself
    leaders: BySeq
    tokens: Tokens
    longest: int = dataclasses.field(metadata={"static": True})  # a bound on any sequence

    @classmethod
    def of(
        cls, counts: BySeq, skipped: BySeq, leaders: BySeq, size: int, longest: int
    ) -> "Packing":
        """The packing of these sequences into `size` tokens."""
        ends, index = jnp.cumsum(counts), jnp.arange(size)
        seq = jnp.minimum(jnp.searchsorted(ends, index, side="right"), len(ends) - 1)
        start, leader, is_real = (ends - counts)[seq], leaders[seq], index < ends[-1]
        prefix_len = jnp.zeros_like(skipped).at[leaders].max(skipped)[leader]
        group_end = jnp.zeros_like(ends).at[leaders].max(ends)[leader]
        position = index - start + skipped[seq]
        real = Tokens(
            indices=index,
            positions=position,
            seen_until=jnp.where(position < prefix_len, group_end, ends[seq]),
            own_starts=start,
            prefix_starts=(ends - counts)[leader],
            prefix_lens=prefix_len,
        )
        alone = Tokens(index, 0 * index, index + 1, index, index, 0 * index)
        tokens = Tokens(*(jnp.where(is_real, *both) for both in zip(real, alone, strict=True)))
        return cls(counts, skipped, leaders, tokens, longest)

    @property
    def starts(self) -> BySeq:
        """The index of each sequence's first own token."""
        return jnp.cumsum(self.counts) - self.counts

    def in_pages(
        self, keys_values: Float[Array, "tokens kv_heads halves head_dim"]
    ) -> tuple[Pages, RaggedBatch, ByToken]:
        """The tokens as a step of the engine, with prefix caching: its pages, batch and slots."""
        tokens, seqs = len(keys_values), len(self.counts)
        own_pages = -(-self.counts // PAGE_SIZE)
        first, entry = jnp.cumsum(own_pages) - own_pages, jnp.arange(-(-self.longest // PAGE_SIZE))
        later = entry - self.skipped[:, None] // PAGE_SIZE
        table = jnp.where(later < 0, first[self.leaders, None] + entry, first[:, None] + later)
        num_pages = tokens // PAGE_SIZE + seqs
        batch = RaggedBatch(
            query_lens=self.counts,
            context_lens=self.counts + self.skipped,
            page_starts=jnp.arange(seqs) * len(entry),
            page_ids=jnp.minimum(table.ravel(), num_pages - 1),
        )
        _, slots = batch.locate(tokens, PAGE_SIZE)
        # A gather. For a scatter, XLA would set aside every layer's empty pages at the start.
        empty = jnp.full(num_pages * PAGE_SIZE, tokens)
        held = empty.at[slots].set(jnp.arange(tokens), mode="drop", wrap_negative_indices=False)
        by_slot = keys_values.at[held.reshape(-1, PAGE_SIZE)].get(mode="fill", fill_value=0)
        return jnp.moveaxis(by_slot, 1, 3), batch, slots


class KeyTiles(NamedTuple):
    """The tiles of keys that each block of queries can see: a run in a prefix, and its own."""

    prefix_first: Int[Array, " blocks"]
    prefix_count: Int[Array, " blocks"]
    own_first: Int[Array, " blocks"]
    total: Int[Array, " blocks"]  # of both runs

    @classmethod
    def of(cls, tokens: Tokens, block: int, tile: int, window: int | None) -> "KeyTiles":
        """Only a block's first token can have a sequence, or a leader, that starts before it."""
        first, reach = tokens.at(jnp.s_[::block]), (window or _NO_WINDOW) - 1
        ends = tokens.indices[block - 1 :: block] + 1
        own_first = jnp.maximum(first.own_starts, first.indices - reach) // tile
        prefix_first = (first.prefix_starts + jnp.maximum(first.prefix_lens - reach, 0)) // tile
        prefix_end = jnp.minimum(-(-(first.prefix_starts + first.prefix_lens) // tile), own_first)
        prefix_count = jnp.maximum(prefix_end - prefix_first, 0)
        total = prefix_count + -(-ends // tile) - own_first
        return cls(prefix_first, prefix_count, own_first, total)

    def nth(self, n: Array) -> Array:
        """One block's `n`th tile."""
        in_own = self.own_first + n - self.prefix_count
        return jnp.where(n < self.prefix_count, self.prefix_first + n, in_own)
