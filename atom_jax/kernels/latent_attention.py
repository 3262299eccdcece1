"""Attention to a cache of latents, in which every head's keys and values are linear.

It has two equal forms. *Absorbed*, the keys' matrix is applied to the queries and the values' to
the results, so heads attend to the latents themselves: the fewest bytes, for decodes. *Expanded*,
keys and values are made from the latents first: under half the arithmetic, for prompts.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import (
    Pages,
    Queries,
    RaggedBatch,
    as_computed,
    with_decodes,
)

# A part without RoPE, and then one with it.
LatentQueries = Float[Array, "tokens heads query_dim"]
Results = Float[Array, "tokens heads value_dim"]
Attend = Callable[[Queries, Pages, RaggedBatch, AttentionVariant], Queries]

EXPAND_FROM = 2048  # tokens in a step
_EXPANDED_ROOM = 1.5  # for the prompts' contexts, over the step's tokens


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None  # and not TF32
    return jnp.einsum(subscripts, a, b.astype(a.dtype), precision=precision)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Expansion:
    """Each head's matrices. They take a latent's first `rank` numbers; the rest end every key."""

    to_keys: Float[Array, "heads plain_dim rank"]
    to_values: Float[Array, "heads value_dim rank"]

    def padded(self, queries: LatentQueries) -> Float[Array, "tokens heads 1 head_dim"]:
        """Queries for the keys of `expand`, which are as long as the values."""
        missing = max(self.to_values.shape[1] - queries.shape[-1], 0)
        return jnp.pad(queries, ((0, 0), (0, 0), (0, missing)))[:, :, None]

    def expand(self, latents: Float[Array, "... size"]) -> Float[Array, "... heads 2 head_dim"]:
        """Keys and values, padded to one size. One matmul makes both, so that nothing is copied."""
        (_, plain_dim, rank), size = self.to_keys.shape, latents.shape[-1]
        head_dim = max(plain_dim + size - rank, self.to_values.shape[1])

        def filled(matrix: Array) -> Array:
            return jnp.pad(matrix, ((0, 0), (0, head_dim - matrix.shape[1]), (0, size - rank)))

        passes_on = jnp.eye(size, dtype=self.to_keys.dtype)[rank:]
        to_keys = filled(self.to_keys).at[:, plain_dim : plain_dim + size - rank].set(passes_on)
        return _einsum(
            "...r,hcdr->...hcd", latents, jnp.stack([to_keys, filled(self.to_values)], 1)
        )


def attend_in_pages(
    attend: Attend,
    queries: LatentQueries,
    pages: Pages,
    batch: RaggedBatch,
    variant: AttentionVariant,
    expansion: Expansion,
) -> Results:
    """Attend to pages of latents by way of `attend`, which is `paged_attention`.

    A large step expands its prompts' contexts, if they fit the room that it has for that.
    """
    (_, plain_dim, rank), page_size = expansion.to_keys.shape, pages.shape[3]
    page_size *= variant.stripes.ways if variant.stripes else 1  # on all devices together

    def absorbed(queries: LatentQueries, batch: RaggedBatch) -> Results:
        plain, turned = jnp.split(queries, [plain_dim], axis=-1)
        wide = jnp.concatenate([_einsum("thd,hdr->thr", plain, expansion.to_keys), turned], -1)
        attended = attend(wide[:, None], pages, batch, dataclasses.replace(variant, value_dim=rank))
        return _einsum("thr,hdr->thd", attended[:, 0], expansion.to_values)

    if batch.decode_only or batch.short_queries or len(queries) < EXPAND_FROM:
        return absorbed(queries, batch)

    # The prompts' pages, one prompt's after another's.
    room = jnp.arange(int(_EXPANDED_ROOM * len(queries)) // page_size)
    is_prompt = batch.query_lens > 1
    counts = jnp.where(is_prompt, -(-batch.context_lens // page_size), 0)
    ends = jnp.cumsum(counts)

    def expanded() -> Results:
        seq = jnp.minimum((ends <= room[:, None]).sum(1), len(ends) - 1)
        ids = batch.page_ids.at[room + (batch.page_starts - ends + counts)[seq]].get(mode="clip")
        latents = as_computed(pages[ids][:, 0, 0], queries.dtype)
        prompts = RaggedBatch(
            query_lens=batch.query_lens,
            context_lens=jnp.where(is_prompt, batch.context_lens, batch.query_lens),
            page_starts=jnp.where(is_prompt, ends - counts, 0),  # decodes are replaced below
            page_ids=room,
        )
        keys_values = jnp.moveaxis(expansion.expand(latents), 1, 3)
        attended = attend(expansion.padded(queries), keys_values, prompts, variant)
        return with_decodes(
            attended[:, :, 0, : expansion.to_values.shape[1]], absorbed, queries, batch
        )

    return lax.cond(ends[-1] <= len(room), expanded, lambda: absorbed(queries, batch))
