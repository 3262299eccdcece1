"""Penalties, biases and bans. They need a row of the vocabulary for each slot, kept on the device
because the host has not yet seen the latest token."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atom_jax.kernels.draw import Logits
from atom_jax.requests import Request
from atom_jax.sampling.metadata import SamplingMetadata

# The low bits of a mark are flags; the rest counts the token's appearances in the output.
_IS_STOP, _IN_PROMPT, _ONCE = 1, 2, 4
_KEEP, _ALLOW_ALL, _BAN_ALL = range(3)
_ENTRIES = 8192
_LARGEST = float(np.finfo(np.float32).max)


class PenaltyState(NamedTuple):
    """What each slot's sequence has seen, and what its request biases or bans."""

    marks: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]  # minus infinity where a token is not allowed


def _marks(request: Request, tokens: Sequence[int]) -> dict[int, int]:
    counts = collections.Counter(tokens[len(request.prompt) :])
    marks = collections.Counter({token: count * _ONCE for token, count in counts.items()})
    marks.update(dict.fromkeys(request.prompt, _IN_PROMPT))
    marks.update(dict.fromkeys(request.stop_token_ids, _IS_STOP))
    return marks


def _biases(request: Request) -> dict[int, float]:
    biases, allowed = request.sampling.logit_bias or {}, request.sampling.allowed_token_ids
    return {token: biases.get(token, 0) for token in allowed or biases}


def blank_entries(num_slots: int) -> Int[np.ndarray, " packed"]:
    """An input of `enter` that changes nothing.

    Its parts: what to clear each slot to; where marks go, and their values; the same for biases.
    """
    nowhere = np.full(4 * _ENTRIES, np.iinfo(np.int32).max, np.int32)
    return np.concatenate([np.full(num_slots, _KEEP, np.int32), nowhere])


def pack_entries(
    newcomers: Sequence[tuple[int, Request, Sequence[int]]], num_slots: int, vocab_size: int
) -> Iterator[Int[np.ndarray, " packed"]]:
    """Inputs of `enter`, all of one shape, from each new slot, its request and its tokens."""
    marks = {s * vocab_size + t: m for s, r, ids in newcomers for t, m in _marks(r, ids).items()}
    biases = {s * vocab_size + t: b for s, r, _ in newcomers for t, b in _biases(r).items()}
    bias_bits = np.array(list(biases.values()), np.float32).view(np.int32)
    columns: tuple[Any, ...] = list(marks), list(marks.values()), list(biases), bias_bits
    for start in range(0, max(len(marks), len(biases)), _ENTRIES):
        packed = blank_entries(num_slots)
        for slot, request, _ in newcomers if start == 0 else ():
            packed[slot] = _BAN_ALL if request.sampling.allowed_token_ids else _ALLOW_ALL
        for target, column in zip(packed[num_slots:].reshape(4, -1), columns, strict=True):
            part = column[start : start + _ENTRIES]
            target[: len(part)] = part
        yield packed


@functools.partial(jax.jit, donate_argnums=0)
def enter(state: PenaltyState, packed: Int[Array, " packed"]) -> PenaltyState:
    """Set up the slots of newly admitted sequences."""
    slots = len(state.marks)
    clear = packed[:slots, None]
    mark_at, marks, bias_at, bias_bits = packed[slots:].reshape(4, -1)

    def write(table: Array, cleared: Any, at: Array, values: Array) -> Array:
        flat = jnp.where(clear == _KEEP, table, cleared).ravel()
        return flat.at[at].set(values, mode="drop").reshape(table.shape)

    no_bias = jnp.where(clear == _BAN_ALL, -jnp.inf, 0)
    return PenaltyState(
        write(state.marks, 0, mark_at, marks),
        write(state.bias, no_bias, bias_at, bias_bits.view(jnp.float32)),
    )


def count(
    state: PenaltyState, last_tokens: Int[Array, " slots_plus_1"], metadata: SamplingMetadata
) -> PenaltyState:
    """Note the tokens that these rows have just drawn."""
    slots = metadata.slot
    marks = state.marks.at[slots, last_tokens[slots]].add(_ONCE, mode="drop")
    return state._replace(marks=marks)


def count_several(
    state: PenaltyState,
    slots: Int[Array, " rows"],
    tokens: Int[Array, "rows width"],
    counts: Int[Array, " rows"],
) -> PenaltyState:
    """Note the first `counts` tokens of each row."""
    amounts = _ONCE * (jnp.arange(tokens.shape[1]) < counts[:, None])
    return state._replace(marks=state.marks.at[slots[:, None], tokens].add(amounts, mode="drop"))


def adjust(
    logits: Logits,
    state: PenaltyState,
    metadata: SamplingMetadata,
    drafts: Int[Array, "rows drafts"] | None = None,
) -> Logits:
    """Allowed ids, bias and `min_tokens`; then repetition; then frequency and presence.

    A row's `drafts` count as part of its output, which `state` has not been told of.
    """
    marks, x = state.marks[metadata.slot], logits + state.bias[metadata.slot]
    for column in () if drafts is None else drafts.T:
        marks += _ONCE * (jnp.arange(marks.shape[1]) == column[:, None])
    too_early = (metadata.position < metadata.stops_from)[:, None] & (marks & _IS_STOP > 0)
    banned = too_early | (x == -jnp.inf)
    repetition = metadata.repetition_penalty[:, None]
    x = jnp.where(marks >= _IN_PROMPT, jnp.where(x > 0, x / repetition, x * repetition), x)
    counts = marks // _ONCE
    x -= metadata.frequency_penalty[:, None] * counts + metadata.presence_penalty[:, None] * (
        counts > 0
    )
    x = jnp.where(banned, -jnp.inf, jnp.clip(x, -_LARGEST, _LARGEST))
    # Logits that overflowed stay as they are, for the draw to report.
    return jnp.where((metadata.adjusts_logits[:, None] > 0) & (logits < jnp.inf), x, logits)
