"""Attention to a few blocks of tokens, which an indexer picks for each query, as in Qwen4.

It is plain JAX. The functions take some tokens at a time, and gather each one's own keys.

An indexer's pages hold a key for each token. The last token of a block holds the whole block's
instead, so a rejected draft or a shared prefix needs no other state.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import (
    Pages,
    Queries,
    RaggedBatch,
    as_computed,
    write_pages,
)

TOKENS_AT_ONCE = 32
_BLOCKS_AT_ONCE = 256


class Indexer(NamedTuple):
    """What blocks are chosen by. A block's score is the sum over heads of `relu(query @ key)`."""

    queries: Float[Array, "tokens heads dim"]
    keys: Float[Array, "tokens dim"]
    # A block's key, from the mean of its tokens' keys and from its first position.
    finish: Callable[[Float[Array, "blocks dim"], Int[Array, " blocks"]], Array]
    block_size: int
    num_chosen: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChosenBlocks:
    """The whole blocks that each token sees, beside the tokens of its own unfinished one."""

    blocks: Int[Array, "tokens chosen"]  # -1 for none
    size: int = dataclasses.field(metadata={"static": True})

    @property
    def longest_whole(self) -> int:
        """The longest sequence in which every token sees all that are before it."""
        return (self.blocks.shape[1] + 1) * self.size - 1

    def positions(self, own: Int[Array, " tokens"]) -> Int[Array, "tokens seen"]:
        """The positions that tokens at these positions see; -1 for none."""
        offsets = jnp.arange(self.size)
        whole = jnp.where(
            self.blocks[..., None] < 0, -1, self.blocks[..., None] * self.size + offsets
        )
        rest = (own[:, None] + 1) // self.size * self.size + offsets[:-1]
        rest = jnp.where(rest <= own[:, None], rest, -1)
        return jnp.concatenate([whole.reshape(len(own), -1), rest], axis=1)

    def include(
        self, own: Int[Array, " tokens"], others: Int[Array, " keys"], longest: int
    ) -> Bool[Array, "tokens keys"]:
        """Whether the tokens at these positions see their sequences' tokens at those."""
        is_chosen = jnp.zeros((len(own), longest // self.size + 1), bool)
        places = is_chosen.at[jnp.arange(len(own))[:, None], self.blocks]
        is_chosen = places.set(True, mode="drop", wrap_negative_indices=False)
        return is_chosen[:, others // self.size] | (
            others >= (own[:, None] + 1) // self.size * self.size
        )


def _einsum(spec: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def _block_keys(indexer: Indexer, members: Float[Array, "blocks size dim"], first: Array) -> Array:
    return indexer.finish(members.astype(jnp.float32).mean(1).astype(members.dtype), first)


class _Tokens(NamedTuple):
    """A step's tokens, each with its own sequence's pages."""

    ragged: RaggedBatch
    positions: Int[Array, " tokens"]
    page_starts: Int[Array, " tokens"]

    @classmethod
    def of(cls, ragged: RaggedBatch, count: int, pages: Pages) -> "_Tokens":
        positions, _ = ragged.locate(count, pages.shape[3])
        return cls(ragged, positions, ragged.page_starts[ragged.sequence_of(jnp.arange(count))])

    def read(
        self, pages: Pages, tokens: Array, positions: Int[Array, "some count"], dtype: jnp.dtype
    ) -> Float[Array, "some count kv_heads halves dim"]:
        """What these tokens' sequences hold at those positions; zeros at a negative one."""
        _, kv_heads, halves, page_size, _ = pages.shape
        at = jnp.maximum(positions, 0)[..., None, None]
        ids = self.ragged.page_ids[self.page_starts[tokens, None, None, None] + at // page_size]
        stored = pages[ids, jnp.arange(kv_heads)[:, None], jnp.arange(halves), at % page_size]
        return jnp.where(positions[..., None, None, None] < 0, 0, as_computed(stored, dtype))

    def fill(self, result: Array, compute: Callable[[Int[Array, " some"]], Array]) -> Array:
        """`result`, with `compute(tokens)` in the rows of the tokens that are no padding."""
        some = min(TOKENS_AT_ONCE, len(result))

        def next_tokens(index: Array, result: Array) -> Array:
            tokens = jnp.minimum(index * some + jnp.arange(some), len(result) - 1)
            return result.at[tokens].set(compute(tokens).astype(result.dtype))

        return lax.fori_loop(0, -(-self.ragged.query_lens.sum() // some), next_tokens, result)


def choose_in_pages(
    indexer: Indexer, pages: Pages, ragged: RaggedBatch, slots: Int[Array, " tokens"]
) -> tuple[ChosenBlocks, Pages]:
    """Store the step's keys, and then choose each token's blocks among all of its sequence's."""
    size, count, dtype = indexer.block_size, len(slots), indexer.keys.dtype
    step = _Tokens.of(ragged, count, pages)

    pages = write_pages(pages, indexer.keys[:, None, None], slots)
    first = step.positions - size + 1
    members = step.read(pages, jnp.arange(count), first[:, None] + jnp.arange(size), dtype)
    keys = _block_keys(indexer, members[:, :, 0, 0], first)
    pages = write_pages(pages, keys[:, None, None], jnp.where(first % size == 0, slots, -1))

    def choose(tokens: Int[Array, " some"]) -> Int[Array, "some chosen"]:
        whole = (step.positions[tokens, None] + 1) // size

        def next_blocks(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            blocks = index * _BLOCKS_AT_ONCE + jnp.arange(_BLOCKS_AT_ONCE)
            blocks = jnp.where(blocks < whole, blocks, -1)
            keys = step.read(pages, tokens, (blocks + 1) * size - 1, dtype)[:, :, 0, 0]
            scores = jax.nn.relu(_einsum("thd,tkd->thk", indexer.queries[tokens], keys)).sum(1)
            scores = jnp.concatenate([so_far[0], jnp.where(blocks < 0, -jnp.inf, scores)], axis=1)
            best, which = lax.top_k(scores, indexer.num_chosen)
            return best, jnp.take_along_axis(jnp.concatenate([so_far[1], blocks], 1), which, 1)

        shape = len(tokens), indexer.num_chosen
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1)
        return lax.fori_loop(0, -(-whole.max() // _BLOCKS_AT_ONCE), next_blocks, none)[1]

    return ChosenBlocks(step.fill(jnp.full((count, indexer.num_chosen), -1), choose), size), pages


def attend_in_pages(
    queries: Queries, pages: Pages, ragged: RaggedBatch, chosen: ChosenBlocks, scale: float
) -> Queries:
    """Attend each query to what was chosen for it. The pages hold the step's own keys already."""
    step = _Tokens.of(ragged, len(queries), pages)

    def attend(tokens: Int[Array, " some"]) -> Array:
        seen = ChosenBlocks(chosen.blocks[tokens], chosen.size).positions(step.positions[tokens])
        keys, values = jnp.unstack(step.read(pages, tokens, seen, queries.dtype), axis=3)
        scores = _einsum("thgd,tkhd->thgk", queries[tokens], keys) * scale
        weights = jax.nn.softmax(scores, where=seen[:, None, None] >= 0)
        return _einsum("thgk,tkhd->thgd", weights.astype(values.dtype), values)

    return step.fill(jnp.zeros_like(queries), attend)
