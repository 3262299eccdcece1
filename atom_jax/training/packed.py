"""`Packed`: prompts and their completions as arrays, and the room that their tokens need."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from atom_jax.checks import check_counts
from atom_jax.models import Params
from atom_jax.models.graph import graph_of
from atom_jax.runner.buckets import ladder
from atom_jax.text.prompts import parse_completion, parse_prompt, split_prompts
from atom_jax.training.sharing import Room, room_for


class _Arrays(NamedTuple):
    tokens: Int[ArrayLike, "batch length"]  # each prompt, its completion, then padding
    starts: Int[ArrayLike, " batch"]  # where the completion begins; at least 1
    mask: Bool[ArrayLike, "batch width"]  # which tokens from there on are scored


class Packed(_Arrays):
    """Prompts and their completions as three arrays: `tokens`, `starts` and `mask`.

    One from `pack` also has a `room`, which is static under `jax.jit`. It tells a program that
    cannot see the arrays' values how few tokens it need compute.
    """

    room: Room | None = None

    @classmethod
    def with_room(cls, room: Room | None, arrays: Any) -> "Packed":
        packed = cls(*arrays)
        packed.room = room
        return packed


def _flatten(packed: Packed) -> tuple[list[tuple[Any, Any]], Room | None]:
    keys = map(jax.tree_util.GetAttrKey, packed._fields)
    return list(zip(keys, packed, strict=True)), packed.room


jax.tree_util.register_pytree_with_keys(Packed, _flatten, Packed.with_room)


def pack(
    params: Params,
    prompts: Any,
    completions: Any,
    *,
    length: int | None = None,
    width: int | None = None,
    num_tokens: int | None = None,
) -> Packed:
    """Tokenise and pad prompts and completions into the arrays that `score_packed` takes.

    Args:
        params: The model, for its tokenizer and its mesh.
        prompts, completions: Texts or token lists, in pairs.
        length: The padded length of a prompt with its completion.
        width: The padded length of a completion. With both fixed, scoring compiles only once,
            and so has room for a batch with no padding and no shared prompt.
        num_tokens: Room for only this many tokens, on each device that has a part of the batch.

    Example:
        packed = atom_jax.pack(params, ["Rivers flow"], [" to the sea."], length=16, width=8)
    """
    check_counts(length=length, width=width, num_tokens=num_tokens)
    prompts, completions = split_prompts(prompts), split_prompts(completions)
    if not prompts or len(prompts) != len(completions):
        raise ValueError(
            f"There are {len(prompts)} prompts and {len(completions)} completions. Pass at least "
            "one pair, and repeat a prompt for each of its completions."
        )
    vocabulary, context = (params.tokenizer, params.config.vocab_size), params.config.context_length
    pairs = []
    for index, (given, completion) in enumerate(zip(prompts, completions, strict=True)):
        prompt = parse_prompt(given, *vocabulary, f"Prompt {index}", context)
        ids = parse_completion(completion, prompt, *vocabulary, f"Completion {index}", context)
        pairs.append((prompt.token_ids, ids))
    return packed_pairs(params, pairs, length, width, num_tokens)


def packed_pairs(
    params: Params,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    length: int | None,
    width: int | None,
    num_tokens: int | None,
) -> Packed:
    """`pack`, for token ids that are known to be valid."""
    starts, counts = np.array([list(map(len, pair)) for pair in pairs], np.int32).T
    context = params.config.context_length
    limits = (
        (starts + counts, context, "with its prompt, but the model's context is"),
        (starts + counts, length, "with its prompt, but length is"),
        (counts, width, "of its own, but width is"),
    )
    for sizes, limit, reason in limits:
        if limit is not None and sizes[index := np.argmax(sizes > limit)] > limit:
            raise ValueError(f"Completion {index} has {sizes[index]} tokens {reason} {limit}.")
    tokens = np.zeros((len(pairs), length or rounded(max(starts + counts), context)), np.int32)
    for row, start, (prompt, completion) in zip(tokens, starts, pairs, strict=True):
        row[:start], row[start : start + len(completion)] = prompt, completion
    packed = Packed(tokens, starts, np.arange(width or max(counts)) < counts[:, None])
    return packed if length and width and not num_tokens else _with_room(params, packed, num_tokens)


def _with_room(params: Params, packed: Packed, num_tokens: int | None) -> Packed:
    parts = params.layout.split.for_whole_sequences().ways("batch") if params.layout else 1
    room = room_for(graph_of(params.config), packed, parts)
    if not num_tokens:
        return Packed.with_room(room.rounded(), packed)
    if room.tokens > num_tokens:
        raise ValueError(
            f"These sequences need room for {room.tokens} tokens, but num_tokens is {num_tokens}."
        )
    return Packed.with_room(room._replace(tokens=num_tokens, scored=num_tokens), packed)


def rounded(size: int, most: int) -> int:
    """Round a length up to one of a few, since each is compiled."""
    return next(step for step in ladder(16, most, halves_from=64) if step >= size)
