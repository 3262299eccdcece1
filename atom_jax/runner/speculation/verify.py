"""Accepting drafts, so that the output is the very one that the target would give alone.

The target draws a token after each row's last token and after each of its drafts. A draw depends
only on the logits, the request's key and the position, so it is the draw of a step without drafts,
as long as every draft before it was the token drawn. A row keeps its draws that far.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from atom_jax.kernels.paged_attention.layout import sum_before
from atom_jax.runner.speculation.proposer import NO_DRAFT, Drafts
from atom_jax.runner.state import Lengths
from atom_jax.sampling.draw import LastTokens
from atom_jax.sampling.metadata import SamplingMetadata
from atom_jax.scheduler import FAILED

Result = Int[Array, "drafts_plus_2 rows"]  # each row's tokens, and after them how many are real


class TokenLayout(NamedTuple):
    """Where each row's last token and drafts lie among a step's tokens."""

    counts: Int[Array, " rows"]  # of tokens
    starts: Int[Array, " rows"]
    row: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]  # within its row; 0 for the last token, and then the drafts

    @classmethod
    def of(cls, counts: Int[Array, " rows"], num_tokens: int) -> "TokenLayout":
        rows, tokens = jnp.arange(len(counts)), jnp.arange(num_tokens)
        starts = sum_before(counts, rows, rows)
        row = jnp.minimum((starts + counts <= tokens[:, None]).sum(1), len(counts) - 1)
        return cls(counts, starts, row, tokens - starts[row])

    @property
    def is_real(self) -> Bool[Array, " tokens"]:
        return self.offset < self.counts[self.row]

    def by_row(self, by_token: Array, width: int) -> Array:
        """A value for each token, as `[rows, width]`. Past a row's end they mean nothing."""
        return by_token.at[self.starts[:, None] + jnp.arange(width)].get(mode="clip")

    def input_tokens(self, last_tokens: Int[Array, " rows"], drafts: Drafts) -> Array:
        """The tokens that the target is to read."""
        table = jnp.concatenate([last_tokens[:, None], drafts], axis=1)
        return table.at[self.row, self.offset].get(mode="clip")

    def earlier_drafts(self, drafts: Drafts) -> Int[Array, "tokens drafts"]:
        """For each token, the drafts of its row up to itself."""
        so_far = jnp.arange(drafts.shape[1]) < self.offset[:, None]
        return jnp.where(so_far, drafts[self.row], NO_DRAFT)

    def metadata(self, by_row: SamplingMetadata) -> SamplingMetadata:
        """The options of the draw after each token. A row's own position is that of its last."""
        each = jax.tree.map(lambda column: column[self.row], by_row)
        position = each.position - self.counts[self.row] + 1 + self.offset
        return each._replace(position=jnp.where(self.is_real & (each.position > 0), position, 0))


def accept(
    drawn: Int[Array, " tokens"],
    drafts: Drafts,
    layout: TokenLayout,
    metadata: SamplingMetadata,
    lengths: Lengths,
    last_tokens: LastTokens,
    *,
    has_mask: Bool[Array, " tokens"] | None = None,
    forced_length: float | None = None,
) -> tuple[Result, Lengths, LastTokens]:
    """Keep each row's draws up to its first wrong draft, and take back the rest of its length.

    A draw without `has_mask` lacked its grammar's mask, so the row must stop before it.
    """
    index = jnp.arange(drafts.shape[1])
    tokens = layout.by_row(drawn, len(index) + 1)
    agrees = tokens[:, :-1] == drafts
    if forced_length is not None:
        agrees = index < _forced_drafts(forced_length, metadata)[:, None]
    agrees &= (index < layout.counts[:, None] - 1) & (tokens[:, :-1] != FAILED)
    if has_mask is not None:
        agrees &= layout.by_row(has_mask, len(index) + 1)[:, 1:]
    accepted = jnp.where(agrees, len(index), index).min(1)

    rejected = jnp.maximum(layout.counts - 1 - accepted, 0)
    lengths = lengths.at[metadata.slot].set(jnp.maximum(metadata.position - rejected, 0))
    newest = jnp.take_along_axis(tokens, accepted[:, None], axis=1)[:, 0]
    result = jnp.concatenate([tokens.T, accepted[None] + 1])
    return result, lengths, last_tokens.at[metadata.slot].set(newest)


@functools.partial(jax.vmap, in_axes=(None, 0))
def _forced_drafts(mean_length: float, metadata: SamplingMetadata) -> Array:
    """For timing only: a count of accepted drafts, one of the two nearest to the mean."""
    key = jax.random.fold_in(jax.random.key(metadata.key_low), metadata.position)
    return jnp.floor(mean_length - 1 + jax.random.uniform(key))
