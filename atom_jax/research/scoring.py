"""`score`: the logprobs of given completions, as a differentiable function of the weights."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atom_jax.checks import check_counts
from atom_jax.models import Params, dense
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.runner.buckets import ladder
from atom_jax.text.prompts import parse_completion, parse_prompt, split_prompts

_CHUNK = 512


class Packed(NamedTuple):
    """Prompts and their completions as arrays."""

    tokens: Int[ArrayLike, "batch length"]  # each prompt, its completion, then padding
    starts: Int[ArrayLike, " batch"]  # where the completion begins; at least 1
    mask: Bool[ArrayLike, "batch width"]  # which tokens from there on are scored


class Scores(NamedTuple):
    """Column `i` is the completion's token `i`."""

    logprobs: Float[Array, "batch width"]  # zero at padding
    mask: Bool[Array, "batch width"]


def pack(
    params: Params,
    prompts: Any,
    completions: Any,
    *,
    length: int | None = None,
    width: int | None = None,
) -> Packed:
    """Tokenise and pad prompts and completions into the arrays that `score_packed` takes.

    Args:
        length: The padded length of a prompt with its completion.
        width: The padded length of a completion. With both fixed, scoring compiles only once.
    """
    check_counts(length=length, width=width)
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
        total = len(prompt.token_ids) + len(ids)
        limits = (
            (total, context, "with its prompt, but the model's context is"),
            (total, length, "with its prompt, but length is"),
            (len(ids), width, "of its own, but width is"),
        )
        for size, limit, reason in limits:
            if limit is not None and size > limit:
                raise ValueError(f"Completion {index} has {size} tokens {reason} {limit}.")
        pairs.append((prompt.token_ids, ids))
    starts, counts = np.array([list(map(len, pair)) for pair in pairs], np.int32).T
    tokens = np.zeros((len(pairs), length or _rounded(max(starts + counts), context)), np.int32)
    for row, (first, second) in zip(tokens, pairs, strict=True):
        row[: len(first) + len(second)] = first + second
    return Packed(tokens, starts, np.arange(width or max(counts)) < counts[:, None])


def _rounded(size: int, most: int) -> int:
    """Round `size` up to one of a few sizes, since each is compiled."""
    return next(step for step in ladder(16, most, halves_from=64) if step >= size)


def score(
    params: Params,
    prompts: Any,
    completions: Any,
    *,
    temperature: float = 1.0,
    remat: bool = False,
    chunk_size: int = _CHUNK,
) -> Scores:
    """The logprob of each token of each completion, after its prompt. It is differentiable.

    Args:
        prompts: Texts or token ids.
        completions: Texts or token ids, one for each prompt.
        remat: A gradient recomputes each layer, and keeps only its input.
        chunk_size: How many tokens' logits exist at a time.

    Example:
        logprobs, mask = atom_jax.score(params, ["Rivers flow"], [" to the sea."])
        loss = -logprobs.sum() / mask.sum()
    """
    tokens, starts, mask = map(np.asarray, pack(params, prompts, completions))
    width = mask.shape[1]
    padded = np.pad(mask, ((0, 0), (0, _rounded(width, tokens.shape[1]) - width)))
    options: dict[str, Any] = {"temperature": temperature, "remat": remat, "chunk_size": chunk_size}
    logprobs, _ = score_packed(params, Packed(tokens, starts, padded), **options)
    return Scores(logprobs[:, :width], jnp.asarray(mask))


def score_packed(
    params: Params,
    packed: Packed,
    *,
    temperature: float | Float[Array, ""] = 1.0,
    remat: bool = False,
    chunk_size: int = _CHUNK,
) -> Scores:
    """`score` on arrays, for use under `jax.jit`. `packed` is from `pack`, or any such triple.

    Example:
        packed = atom_jax.pack(params, prompts, completions, length=256, width=64)
        logprobs, mask = jax.jit(atom_jax.score_packed)(params, packed)
    """
    dense.check_one_program(params)
    check_counts(chunk_size=chunk_size)
    if isinstance(temperature, numbers.Real) and not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be above 0; got {temperature}. The sampler's use 1.")
    tokens, starts, mask = (x if isinstance(x, jax.Array) else np.asarray(x) for x in packed)
    if (tokens.ndim, mask.ndim) != (2, 2) or not starts.shape == mask.shape[:1] == tokens.shape[:1]:
        raise ValueError(
            "packed must be tokens [batch, length], starts [batch] and mask [batch, width]; got "
            f"{tokens.shape}, {starts.shape} and {mask.shape}. atom_jax.pack makes them."
        )
    tokens, mask = dense.as_token_ids(tokens, params), mask.astype(bool)
    if dense.is_readable(starts) and dense.is_readable(mask):
        lengths = _lengths(*jax.device_get((starts, mask)))
        before_padding = np.arange(tokens.shape[1]) < np.asarray(lengths)[:, None]
        dense.check_in_vocabulary(tokens, params, before_padding)
    score = functools.partial(
        _score, graph=graph_of(params.config), remat=remat, chunk_size=chunk_size
    )
    return dense.run_on_mesh(score, params, tokens, starts, mask, temperature)


def _lengths(
    starts: Int[Array, " batch"], mask: Bool[Array, "batch width"]
) -> Int[Array, " batch"]:
    """Each sequence's length: up to the last token that is scored."""
    return starts + (mask * np.arange(1, mask.shape[1] + 1)).max(axis=1, initial=0)


@functools.partial(jax.jit, static_argnames=("graph", "remat", "chunk_size"))
def _score(
    params: Params,
    tokens: Int[Array, "batch length"],
    starts: Int[Array, " batch"],
    mask: Bool[Array, "batch width"],
    temperature: Float[Array, ""],
    *,
    graph: ModelGraph,
    remat: bool,
    chunk_size: int,
) -> Scores:
    at = starts[:, None] + jnp.arange(mask.shape[1])
    exists = (at > 0) & (at < tokens.shape[1])
    rows, at = jnp.arange(len(tokens))[:, None], jnp.where(mask & exists, at, 1)
    hidden = dense.final_hidden(params, tokens, _lengths(starts, mask), graph=graph, remat=remat)
    hidden, targets = hidden[rows, at - 1], tokens[rows, at]
    # Padding may hold any id, and its NaN would reach the gradient even through the mask.
    hidden = jnp.where(mask[..., None], hidden, 0)
    exists &= (targets >= 0) & (targets < params.config.vocab_size)

    @jax.checkpoint  # or the gradient would keep every chunk's logits
    def logprobs(chunk: tuple[Array, Array]) -> Float[Array, " chunk"]:
        x, ids = chunk
        logits = dense.logits_of(params, x, graph=graph) / temperature
        chosen = jnp.take_along_axis(logits, ids[:, None], 1, mode="clip")[:, 0]
        return chosen - jax.nn.logsumexp(logits, 1)

    count = -(-mask.size // chunk_size)
    size = -(-mask.size // max(count, 1))

    def in_chunks(x: Array) -> Array:
        flat = x.reshape(mask.size, *x.shape[2:])
        padding = [(0, count * size - mask.size)] + [(0, 0)] * (flat.ndim - 1)
        return jnp.pad(flat, padding).reshape(count, size, *x.shape[2:])

    found = lax.map(logprobs, (in_chunks(hidden), in_chunks(targets)))
    found = jnp.where(exists, found.ravel()[: mask.size].reshape(mask.shape), jnp.nan)
    return Scores(jnp.where(mask, found, 0), mask)
