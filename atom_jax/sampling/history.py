"""Penalties, biases and bans. They need a row of the vocabulary for each slot, kept on the device
because the host has not yet seen the latest token."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atom_jax.kernels.draw import Logits
from atom_jax.requests import Request
from atom_jax.sampling.controls import Packed, unpack

# The low bits of a mark are flags; the rest counts the token's appearances in the output.
_IS_STOP, _IN_PROMPT, _ONCE = 1, 2, 4
_LARGEST = float(np.finfo(np.float32).max)


class History(NamedTuple):
    marks: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]  # minus infinity where a token is not allowed


def history_types(num_slots: int, vocab_size: int) -> list[tuple[tuple[int, int], type]]:
    return [((num_slots, vocab_size), np.int32), ((num_slots, vocab_size), np.float32)]


def history_row(
    request: Request, tokens: Sequence[int], vocab_size: int
) -> tuple[Int[np.ndarray, " vocab"], Float[np.ndarray, " vocab"]]:
    """A slot's marks and biases when it starts from `tokens`."""
    options = request.sampling
    output = np.array(tokens[len(request.prompt) :], np.int32)
    marks = np.bincount(output, minlength=vocab_size).astype(np.int32) * _ONCE
    marks[list(request.prompt)] |= _IN_PROMPT
    marks[list(request.stop_token_ids)] |= _IS_STOP
    bias = np.zeros(vocab_size, np.float32)
    if options.allowed_token_ids:
        bias[:] = -np.inf
        bias[list(options.allowed_token_ids)] = 0
    if options.logit_bias:
        bias[list(options.logit_bias)] += list(options.logit_bias.values())
    return marks, bias


@functools.partial(jax.jit, donate_argnums=0)
def set_row(
    history: History,
    slot: Int[Array, ""],
    marks: Int[Array, " vocab"],
    bias: Float[Array, " vocab"],
) -> History:
    return History(history.marks.at[slot].set(marks), history.bias.at[slot].set(bias))


def count(history: History, last_tokens: Int[Array, " slots_plus_1"], packed: Packed) -> History:
    """Note the tokens that these rows have just drawn."""
    slots = unpack(packed).slot
    marks = history.marks.at[slots, last_tokens[slots]].add(_ONCE, mode="drop")
    return history._replace(marks=marks)


def adjust(logits: Logits, history: History, packed: Packed) -> Logits:
    """Allowed ids, bias and `min_tokens`; then repetition; then frequency and presence."""
    rows = unpack(packed)
    marks, x = history.marks[rows.slot], logits + history.bias[rows.slot]
    too_early = (rows.position < rows.stops_from)[:, None] & (marks & _IS_STOP > 0)
    banned = too_early | (x == -jnp.inf)
    repetition = rows.repetition_penalty[:, None]
    x = jnp.where(marks >= _IN_PROMPT, jnp.where(x > 0, x / repetition, x * repetition), x)
    counts = marks // _ONCE
    x -= rows.frequency_penalty[:, None] * counts + rows.presence_penalty[:, None] * (counts > 0)
    x = jnp.where(banned, -jnp.inf, jnp.clip(x, -_LARGEST, _LARGEST))
    # Logits that overflowed stay as they are, for the draw to report.
    return jnp.where((rows.has_history[:, None] > 0) & (logits < jnp.inf), x, logits)
