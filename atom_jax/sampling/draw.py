"""The draw itself, and the logprobs that go with it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels import Kernels, fixed_order
from atom_jax.kernels import draw as op
from atom_jax.kernels.draw import Logits, xla
from atom_jax.sampling.metadata import SamplingMetadata

# The token last drawn in each slot. Rows that sample nothing write to the entry after them.
LastTokens = Int[Array, " slots_plus_1"]

_RUN = 128  # tokens whose best logit stands for them in the search for the likeliest


def mask_words(vocab_size: int) -> int:
    """The length of a grammar's mask, which has a bit for each token."""
    return -(-vocab_size // 32)


def constrain(
    logits: Logits, masks: Int[Array, "rows words"], metadata: SamplingMetadata
) -> Logits:
    """Ban the tokens whose bit is clear, in the rows that have a grammar."""
    bits = (masks[..., None] >> jnp.arange(32) & 1).reshape(len(masks), -1)[:, : logits.shape[1]]
    banned = (metadata.has_grammar[:, None] > 0) & (bits == 0)
    return jnp.where(banned & (logits < jnp.inf), -jnp.inf, logits)  # overflow is still reported


@functools.partial(jax.jit, static_argnames=("vocab_size", "kernels"))  # so it is traced once
def draw_tokens(
    logits: Logits, metadata: SamplingMetadata, vocab_size: int, kernels: Kernels
) -> Int[Array, " rows"]:
    """Each row's token, of the ids below `vocab_size`; -1 if the model's logits were not finite."""
    rows = op.DrawParams(*(getattr(metadata, name) for name in op.DrawParams._fields))
    return op.draw(logits, rows, num_tokens=vocab_size, backend=kernels.draw, device=kernels.device)


def draw(
    logits: Logits,
    last_tokens: LastTokens,
    metadata: SamplingMetadata,
    vocab_size: int,
    kernels: Kernels,
) -> LastTokens:
    """Draw each row's token, and put it in its slot."""
    return last_tokens.at[metadata.slot].set(draw_tokens(logits, metadata, vocab_size, kernels))


def as_drawn(logits: Logits, metadata: SamplingMetadata, vocab_size: int) -> Logits:
    """The logits of the distribution that `draw` samples from. A greedy row's stay as they are.

    Without a filter, the ids that only pad the output layer count too, as they do in `score`.
    """
    rows = op.DrawParams(*(getattr(metadata, name) for name in op.DrawParams._fields))
    kept = xla.filtered(jnp.where(jnp.arange(logits.shape[1]) < vocab_size, logits, -jnp.inf), rows)
    has_filter = (rows.top_k > 0) | (rows.top_p < 1) | (rows.min_p > 0)
    kept = jnp.where(has_filter[:, None], kept, logits)
    return fixed_order.tempered(kept, jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None])


def _likeliest(logits: Logits, count: int) -> tuple[Float[Array, "rows top"], Array]:
    """`lax.top_k`, which on a GPU would sort the row, within the runs that have the best logits."""
    rows, vocab = logits.shape
    if count == 1:
        return logits.max(-1, keepdims=True), logits.argmax(-1, keepdims=True)
    if not 0 < count * _RUN < vocab:
        return lax.top_k(logits, count)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _RUN)), constant_values=-jnp.inf)
    runs = padded.reshape(rows, -1, _RUN)
    _, chosen = lax.top_k(runs.max(-1), count)
    best, at = lax.top_k(jnp.take_along_axis(runs, chosen[..., None], 1).reshape(rows, -1), count)
    return best, jnp.take_along_axis(chosen, at // _RUN, 1) * _RUN + at % _RUN


class Logprobs(NamedTuple):
    """Each row's token's logprob and rank, and the row's likeliest tokens."""

    chosen: Float[Array, " rows"]
    rank: Int[Array, " rows"]
    top_ids: Int[Array, "rows top"]
    top: Float[Array, "rows top"]


@functools.partial(jax.jit, static_argnames=("top", "batch_invariant"))
def logprobs(
    logits: Logits,
    tokens: Int[Array, " any"],
    index: Int[Array, " rows"],
    *,
    top: int,
    batch_invariant: bool = False,
) -> Logprobs:
    """The logprob and rank of `tokens[index]` in each row, and the `top` likeliest tokens."""
    chosen = jnp.take_along_axis(logits, tokens[index][:, None], axis=1, mode="clip")
    best, ids = _likeliest(logits, top)
    with fixed_order.tracing(batch_invariant):
        total = fixed_order.log_total(logits, best[:, :1] if top else None)
    return Logprobs((chosen - total)[:, 0], (logits > chosen).sum(-1) + 1, ids, best - total)
