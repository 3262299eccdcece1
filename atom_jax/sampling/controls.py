"""Each row's sampling options, packed into one array so that they never cause a compilation."""

import hashlib
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped, UInt32

from atom_jax.requests import Request

Packed = Int[Array, "rows fields"]

GREEDY_BELOW = 1e-5  # colder than this, dividing by the temperature only magnifies rounding


class Controls(NamedTuple):
    source: Int[Array, " rows"]  # where the row's last token lies among the step's
    slot: Int[Array, " rows"]  # one past the last in a row that samples nothing
    position: Int[Array, " rows"]  # of the token being drawn
    key_high: UInt32[Array, " rows"]
    key_low: UInt32[Array, " rows"]
    temperature: Float[Array, " rows"]  # 0: greedy
    top_k: Int[Array, " rows"]  # 0: off
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    has_history: Int[Array, " rows"]
    has_grammar: Int[Array, " rows"]
    repetition_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    stops_from: Int[Array, " rows"]  # the first position at which a stop token may be drawn
    logprobs: Int[Array, " rows"]  # -1: not asked for


_TYPES = {"key_high": "u4", "key_low": "u4"}
_TYPES |= dict.fromkeys(("source", "slot", "position", "top_k", "stops_from", "logprobs"), "i4")
_TYPES |= dict.fromkeys(("has_history", "has_grammar"), "i4")
RECORD = np.dtype([(name, _TYPES.get(name, "f4")) for name in Controls._fields])
Records = Shaped[np.ndarray, " rows"]  # of `RECORD`


def request_key(*address: object) -> tuple[int, int]:
    """64 key bits from every bit of a seed, however large, and whatever else names the sample."""
    digest = hashlib.blake2b(repr(address).encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


def needs_history(request: Request) -> bool:
    options = request.sampling
    return bool(
        options.repetition_penalty != 1
        or options.frequency_penalty
        or options.presence_penalty
        or options.min_tokens
        or options.logit_bias
        or options.allowed_token_ids
        or options.structured_outputs  # these two are applied by the same program
        or options.logits_processors
    )


def blank_records(rows: int, num_slots: int) -> Records:
    """Rows that ask for nothing and store nothing."""
    records = np.zeros(rows, RECORD)
    records["slot"], records["top_p"], records["logprobs"] = num_slots, 1, -1
    return records


def record_of(request: Request, slot: int) -> tuple[float, ...]:
    options = request.sampling
    greedy = options.temperature < GREEDY_BELOW
    # A grammar's mask holds back the stop tokens itself, since it may leave nothing else.
    least = 0 if options.structured_outputs else min(options.min_tokens, request.max_tokens)
    fields = {
        "source": 0,
        "slot": slot,
        "position": len(request.prompt),
        "key_high": request.key[0],
        "key_low": request.key[1],
        "temperature": 0 if greedy else options.temperature,
        "top_k": 0 if greedy else min(max(options.top_k, 0), 2**24),
        "top_p": 1 if greedy else options.top_p,
        "min_p": 0 if greedy else options.min_p,
        "has_history": needs_history(request),
        "has_grammar": options.structured_outputs is not None,
        "repetition_penalty": options.repetition_penalty,
        "frequency_penalty": options.frequency_penalty,
        "presence_penalty": options.presence_penalty,
        "stops_from": len(request.prompt) + least,
        "logprobs": -1 if options.logprobs is None else options.logprobs,
    }
    return tuple(fields[name] for name in Controls._fields)


def pack(records: Records) -> Int[np.ndarray, "*rows fields"]:
    return records.view(np.int32).reshape(*records.shape, -1)


def unpack(packed: Packed) -> Controls:
    columns = enumerate(Controls._fields)
    return Controls(*(lax.bitcast_convert_type(packed[:, i], RECORD[name]) for i, name in columns))
