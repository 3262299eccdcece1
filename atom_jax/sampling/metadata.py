"""Sampling metadata: each row's options, in one array, so that they never cause a compilation."""

import hashlib
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped, UInt32

from atom_jax.requests import Request, SamplingParams

GREEDY_BELOW = 1e-5  # colder than this, dividing by the temperature only magnifies rounding


class SamplingMetadata(NamedTuple):
    """The rows' sampling options, as the device sees them."""

    source: Int[Array, " rows"]  # where the row's last token lies among the step's
    slot: Int[Array, " rows"]  # one past the last in a row that samples nothing
    key_high: UInt32[Array, " rows"]
    key_low: UInt32[Array, " rows"]
    temperature: Float[Array, " rows"]  # 0: greedy
    top_k: Int[Array, " rows"]  # 0: off
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    adjusts_logits: Int[Array, " rows"]  # see the function of that name
    has_grammar: Int[Array, " rows"]  # or any other mask from the host
    repetition_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    stops_from: Int[Array, " rows"]  # the first position at which a stop token may be drawn
    logprobs: Int[Array, " rows"]  # -1: not asked for
    position: Int[Array, " rows"]  # of the token being drawn. The host does not send it


_KEYS = "key_high", "key_low"
_INTEGERS = "source", "slot", "top_k", "adjusts_logits", "has_grammar", "stops_from", "logprobs"
_SENT = [name for name in SamplingMetadata._fields if name != "position"]
_ROW = np.dtype(
    [(name, "u4" if name in _KEYS else "i4" if name in _INTEGERS else "f4") for name in _SENT]
)

HostMetadata = Shaped[np.ndarray, " rows"]  # a structured array with the fields that are sent
PackedMetadata = Int[Array, "rows fields"]  # the same bits, as the device gets them


def request_key(*address: object) -> tuple[int, int]:
    """64 key bits from every bit of a seed, however large, and whatever else names the sequence."""
    digest = hashlib.blake2b(repr(address).encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


def adjusts_logits(options: SamplingParams) -> bool:
    """Whether a request needs the second sampling program, which changes logits before the draw."""
    return bool(
        options.repetition_penalty != 1
        or options.frequency_penalty
        or options.presence_penalty
        or options.min_tokens
        or options.logit_bias
        or options.allowed_token_ids
        or options.needs_masks
        or options.logits_processors
    )


def blank_metadata(rows: int, num_slots: int) -> HostMetadata:
    """Rows that ask for nothing and store nothing."""
    metadata = np.zeros(rows, _ROW)
    metadata["slot"], metadata["top_p"], metadata["logprobs"] = num_slots, 1, -1
    return metadata


def metadata_of(request: Request, slot: int) -> tuple[float, ...]:
    """One row of `HostMetadata`."""
    options = request.sampling
    greedy = options.temperature < GREEDY_BELOW
    # A grammar's mask holds back the stop tokens itself, since it may leave nothing else.
    least = 0 if options.structured_outputs else min(options.min_tokens, request.max_tokens)
    fields = {
        "source": 0,
        "slot": slot,
        "key_high": request.key[0],
        "key_low": request.key[1],
        "temperature": 0 if greedy else options.temperature,
        "top_k": 0 if greedy else min(max(options.top_k, 0), 2**24),
        "top_p": 1 if greedy else options.top_p,
        "min_p": 0 if greedy else options.min_p,
        "adjusts_logits": adjusts_logits(options),
        "has_grammar": options.needs_masks,
        "repetition_penalty": options.repetition_penalty,
        "frequency_penalty": options.frequency_penalty,
        "presence_penalty": options.presence_penalty,
        "stops_from": len(request.prompt) + least,
        "logprobs": -1 if options.logprobs is None else options.logprobs,
    }
    return tuple(fields[name] for name in _SENT)


def pack(metadata: HostMetadata) -> Int[np.ndarray, "rows fields"]:
    return metadata.view(np.int32).reshape(len(metadata), -1)


def unpack(packed: PackedMetadata, lengths: Int[Array, " slots_plus_1"]) -> SamplingMetadata:
    """Unpack the rows' sampling options.

    On the device, after the forward pass has brought each slot's `lengths` up to date.
    """
    columns = {
        name: lax.bitcast_convert_type(packed[:, index], _ROW[name])
        for index, name in enumerate(_SENT)
    }
    return SamplingMetadata(**columns, position=lengths[columns["slot"]])
