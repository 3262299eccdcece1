"""The draw itself, and the logprobs that go with it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from atom_jax.sampling.controls import Logits, Packed, unpack
from atom_jax.sampling.filters import sampleable, tempered


@functools.partial(jax.jit, static_argnames=("num_tokens", "all_greedy"))
def draw(
    logits: Logits,
    finite: Bool[Array, " rows"],
    last_tokens: Int[Array, " slots"],
    packed: Packed,
    *,
    num_tokens: int,
    all_greedy: bool,
) -> Int[Array, " slots"]:
    """Put each row's token in its slot, or -1 if the model's logits were not `finite`.

    The noise depends on the row's key and position alone, so batching cannot change a draw.
    """
    rows, logits = unpack(packed), sampleable(logits, num_tokens)

    def noise(key_data: UInt32[Array, " 2"], position: Int[Array, ""]) -> Float[Array, " vocab"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    if not all_greedy:
        gumbel = jax.vmap(noise)(jnp.stack([rows.key_high, rows.key_low], axis=1), rows.position)
        logits = tempered(logits, rows.temperature) + (rows.temperature > 0)[:, None] * gumbel
    tokens = jnp.where(finite, lax.argmax(logits, 1, jnp.int32), -1)
    return last_tokens.at[rows.slot].set(tokens, mode="drop")


class Logprobs(NamedTuple):
    chosen: Float[Array, " rows"]
    rank: Int[Array, " rows"]
    top_ids: Int[Array, "rows top"]
    top: Float[Array, "rows top"]


@functools.partial(jax.jit, static_argnames="top")
def logprobs(
    logits: Logits, tokens: Int[Array, " any"], index: Int[Array, " rows"], *, top: int
) -> Logprobs:
    """The logprob and rank of `tokens[index]` in each row, and the `top` likeliest tokens."""
    chosen = jnp.take_along_axis(logits, tokens[index][:, None], axis=1, mode="clip")
    best, ids = lax.top_k(logits, top)
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return Logprobs((chosen - total)[:, 0], (logits > chosen).sum(-1) + 1, ids, best - total)
