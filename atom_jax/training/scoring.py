"""`score`: the logprobs of given completions, as a differentiable function of the weights."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.checks import check_counts
from atom_jax.hooks import Intervention, Layers
from atom_jax.kernels import fixed_order
from atom_jax.models import Params
from atom_jax.models.adapter import Adapter
from atom_jax.models.differentiable import Flat, Pass, final_hidden, in_parts
from atom_jax.models.graph import Weights
from atom_jax.models.hooks import PassHooks
from atom_jax.models.layers import Hidden
from atom_jax.training import arguments
from atom_jax.training.arguments import PassOptions
from atom_jax.training.hooks import CallHooks, by_row, cut_to
from atom_jax.training.packed import Packed, pack, rounded
from atom_jax.training.sharing import Room, Sharing, room_for

_CHUNK = 512

ByToken = Float[Array, "batch width"]


class Scores(NamedTuple):
    """What `score` returns. In both arrays, column `i` is the completion's token `i`.

    Attributes:
        logprobs: Float32, `[batch, width]`. It is zero at padding.
        mask: False at padding.
    """

    logprobs: ByToken  # zero at padding
    mask: Bool[Array, "batch width"]


class ScoresWithEntropies(NamedTuple):
    """`Scores`, and the entropy of the distribution that each token was scored under."""

    logprobs: ByToken
    mask: Bool[Array, "batch width"]
    entropies: ByToken


def score(
    params: Params,
    prompts: Any,
    completions: Any,
    *,
    temperature: float = 1.0,
    remat: bool = False,
    chunk_size: int = _CHUNK,
    adapter: Adapter | None = None,
    entropies: bool = False,
    dtype: Any = None,
    kernel_backends: Mapping[str, str] | None = None,
    batch_invariant: bool | None = None,
    capture: Mapping[str, Layers] | None = None,
    interventions: Sequence[Intervention] | None = None,
) -> Any:
    """The logprob of each token of each completion, after its prompt. It is differentiable.

    Padding is not computed, and a prompt that several completions share is computed once.

    Args:
        params: From `atom_jax.load`, on one device or on a mesh without a pipeline.
        prompts: Texts or token ids.
        completions: Texts or token ids, one for each prompt.
        temperature: Divides the logits.
        remat: Gradient checkpointing: keep only each layer's input, and recompute the rest.
        chunk_size: How many tokens' logits exist at a time.
        adapter: A LoRA adapter to apply. To train only it, take the gradient for it alone.
        entropies: Return `ScoresWithEntropies` in place of `Scores`.
        dtype: The type to compute in, such as "bfloat16" for float32 master weights.
        kernel_backends: The backend of "flash_attention", "experts" or "linear". `jax.jvp` needs
            "xla" for the first two.
        batch_invariant: Give logprobs that are bit-identical to an engine's with this option.
        capture: From hook point to layers. The result is then `(scores, activations)`.
        interventions: Edits of the activations. With these or `capture`, rows are computed whole.

    Example:
        logprobs, mask = atom_jax.score(params, ["Rivers flow"], [" to the sea."])
        loss = -logprobs.sum() / mask.sum()
    """
    tokens, starts, mask = map(np.asarray, pack(params, prompts, completions))
    width = mask.shape[1]
    padded = np.pad(mask, ((0, 0), (0, rounded(width, tokens.shape[1]) - width)))
    result = score_packed(
        params,
        Packed(tokens, starts, padded),
        temperature=temperature,
        remat=remat,
        chunk_size=chunk_size,
        adapter=adapter,
        entropies=entropies,
        dtype=dtype,
        kernel_backends=kernel_backends,
        batch_invariant=batch_invariant,
        capture=capture,
        interventions=interventions,
    )
    scores = result if capture is None else result[0]
    scores = jax.tree.map(lambda each: each[:, :width], scores)._replace(mask=jnp.asarray(mask))
    return scores if capture is None else (scores, cut_to(max(starts + mask.sum(1)), result[1]))


def score_packed(
    params: Params,
    packed: Packed,
    *,
    temperature: float | Float[Array, ""] = 1.0,
    remat: bool = False,
    chunk_size: int = _CHUNK,
    adapter: Adapter | None = None,
    entropies: bool = False,
    dtype: Any = None,
    kernel_backends: Mapping[str, str] | None = None,
    batch_invariant: bool | None = None,
    capture: Mapping[str, Layers] | None = None,
    interventions: Sequence[Intervention] | None = None,
) -> Any:
    """`score` on arrays, for use under `jax.jit`. The keywords are those of `score`.

    Args:
        params: The model.
        packed: From `pack` or `pack_rollouts`, or any triple of `tokens`, `starts` and `mask`.

    Example:
        packed = atom_jax.pack(params, prompts, completions, length=256, width=64)
        logprobs, mask = jax.jit(atom_jax.score_packed)(params, packed)
    """
    arguments.check_one_program(params)
    check_counts(chunk_size=chunk_size)
    if isinstance(temperature, numbers.Real) and not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be above 0; got {temperature}. The sampler's use 1.")
    options = PassOptions(remat, dtype, kernel_backends, batch_invariant)
    arrays = _checked(packed, params)
    values = jax.device_get(arrays) if all(map(arguments.is_readable, arrays)) else None
    call = CallHooks.of(params, capture, interventions, dtype, arrays[0].shape[1])

    def run(
        params: Params,
        adapter: Adapter | None,
        tokens: Array,
        starts: Array,
        mask: Array,
        temperature: Array,
        hooks: PassHooks | None,
    ) -> Any:
        how = options.pass_for(params, tokens)
        room = _room(how, Packed(tokens, starts, mask), getattr(packed, "room", None), values)
        if whole := hooks is not None:
            room = room._replace(tokens=how.divisible(math.prod(room.shape[1:])))
        # These are three programs, so that a new size compiles only those that it changes.
        flat, wanted = _lay_out(tokens, starts, mask, how=how, room=room, whole=whole)
        hidden, captured = final_hidden(params, adapter, flat, hooks, how=how)
        ends = {name: params.weights[name] for name in ("embed", "head")}
        static: dict[str, Any] = {"chunk_size": chunk_size, "entropies": bool(entropies)}
        found = _score_tokens(ends, hidden, wanted, temperature, how=how, **static)
        result = ScoresWithEntropies if entropies else Scores
        return result(found[0], jnp.asarray(mask), *found[1:]), by_row(captured, how, *tokens.shape)

    given = *arrays, temperature, call.hooks
    return call.beside(*arguments.run_on_mesh(run, params, adapter, *given))


def _checked(packed: Packed, params: Params) -> tuple[Array, Array, Array]:
    tokens, starts, mask = (x if isinstance(x, jax.Array) else np.asarray(x) for x in packed)
    if (tokens.ndim, mask.ndim) != (2, 2) or not starts.shape == mask.shape[:1] == tokens.shape[:1]:
        raise ValueError(
            "packed must be tokens [batch, length], starts [batch] and mask [batch, width]; got "
            f"{tokens.shape}, {starts.shape} and {mask.shape}. atom_jax.pack makes them."
        )
    tokens, mask = arguments.as_token_ids(tokens, params), mask.astype(bool)
    if arguments.is_readable(starts) and arguments.is_readable(mask):
        ends = (np.asarray(mask) * np.arange(1, mask.shape[1] + 1)).max(axis=1, initial=0)
        before_padding = np.arange(tokens.shape[1]) < (np.asarray(starts) + ends)[:, None]
        arguments.check_in_vocabulary(tokens, params, before_padding)
    return tokens, starts, mask  # type: ignore[return-value]


def _room(how: Pass, packed: Packed, stated: Room | None, values: Any) -> Room:
    """The room for a batch: what `pack` stated, what its values need, or else all of it."""
    (batch, length), width = np.shape(packed.tokens), np.shape(packed.mask)[1]
    rows = -(-batch // how.parts)
    room = Room(rows * length, rows * width, (how.parts, rows, length))
    known = stated if stated is not None and stated.holds_for(room.shape) else room
    if values is not None:
        needed = room_for(how.graph, values, how.parts)
        is_enough = (
            known is stated and known.tokens >= needed.tokens and known.scored >= needed.scored
        )
        known = known if is_enough else needed.rounded()
    tokens, scored = min(known.tokens, room.tokens), min(known.scored, room.scored)
    return room._replace(tokens=how.divisible(tokens), scored=max(scored, 1))


class _Wanted(NamedTuple):
    """The tokens that are scored, in each part of the batch."""

    sources: Int[Array, "parts scored"]  # the flat index of the token before
    targets: Int[Array, "parts scored"]
    places: Int[Array, "batch width"]  # where among those each result lies, or 0
    factors: ByToken  # 1; 0 for padding; NaN for what cannot be scored


@functools.partial(jax.jit, static_argnames=("how", "room", "whole"))
def _lay_out(
    tokens: Int[Array, "batch length"],
    starts: Int[Array, " batch"],
    mask: Bool[Array, "batch width"],
    *,
    how: Pass,
    room: Room,
    whole: bool,
) -> tuple[Flat, _Wanted]:
    (batch, length), width = tokens.shape, mask.shape[1]
    tokens, starts, mask = (in_parts(each, how.parts) for each in (tokens, starts, mask))
    sharing = Sharing.of(how.graph, tokens, starts, mask)
    sharing = sharing.whole(length) if whole else sharing
    is_invalid = (tokens < 0) | (tokens >= how.graph.config.vocab_size)
    flat, origins = Flat.of(jnp.where(is_invalid, 0, tokens), *sharing, size=room.tokens)

    at = starts[..., None] + jnp.arange(width)
    targets, spoiled = (
        jnp.take_along_axis(each, at, axis=2, mode="clip")
        for each in (tokens, is_invalid.cumsum(2))
    )
    ranks = mask.reshape(how.parts, -1).cumsum(1)
    fits = (sharing.ends - sharing.skipped).sum(1) <= room.tokens
    fits &= ranks[:, -1:].sum(1) <= room.scored
    exists = (at > 0) & (at < length) & (spoiled == 0) & fits[:, None, None]

    def of_the_scored(each: Array) -> Array:
        places = jnp.where(mask.reshape(ranks.shape), ranks - 1, room.scored)
        compact = jnp.zeros((how.parts, room.scored), jnp.int32)
        values = jnp.where(exists, each, 0).reshape(ranks.shape).astype(jnp.int32)
        return compact.at[jnp.arange(how.parts)[:, None], places].set(values, mode="drop")

    places = (ranks - 1).clip(0, room.scored - 1) + jnp.arange(how.parts)[:, None] * room.scored
    factors = jnp.where(mask, jnp.where(exists, 1.0, jnp.nan), 0.0)
    of_rows = (
        each.reshape(mask.shape[0] * mask.shape[1], width)[:batch] for each in (places, factors)
    )
    return flat, _Wanted(
        of_the_scored(origins[..., None] + at - 1), of_the_scored(targets), *of_rows
    )


@functools.partial(jax.jit, static_argnames=("how", "chunk_size", "entropies"))
def _score_tokens(
    weights: Weights,
    hidden: Hidden,
    wanted: _Wanted,
    temperature: Float[Array, ""],
    *,
    how: Pass,
    chunk_size: int,
    entropies: bool,
) -> list[ByToken]:
    """The logprobs, and then the entropies if they are asked for."""
    ends, (parts, scored) = how.ends(weights), wanted.sources.shape
    count = -(-scored // chunk_size)
    size = -(-scored // count)

    def in_chunks(x: Array) -> Array:
        """Each chunk has an equal share of each part."""
        padded = jnp.pad(x, [(0, 0), (0, count * size - scored)] + [(0, 0)] * (x.ndim - 2))
        by_chunk = padded.reshape(parts, count, size, *x.shape[2:]).swapaxes(0, 1)
        return how.ops.split.constrain(by_chunk.reshape(count, -1, *x.shape[2:]), None, "batch")

    @jax.checkpoint  # or the gradient would keep every chunk's logits
    def score_chunk(chunk: tuple[Hidden, Array]) -> list[Float[Array, " chunk"]]:
        with fixed_order.tracing(how.ops.kernels.batch_invariant):
            logits = fixed_order.tempered(how.logits(ends, chunk[0]), temperature)
            logprobs = logits - fixed_order.log_total(logits)
        # A sum, since a gather's gradient would be one more array of that size.
        chosen = jnp.where(jnp.arange(logits.shape[1]) == chunk[1][:, None], logprobs, 0).sum(1)
        return [chosen, -(jnp.exp(logprobs) * logprobs).sum(1)] if entropies else [chosen]

    def by_token(found: Float[Array, "chunks chunk"]) -> ByToken:
        by_part = found.reshape(count, parts, size).swapaxes(0, 1).reshape(parts, -1)
        flat = by_part[:, :scored].ravel()
        return jnp.where(wanted.factors == 0, 0, flat[wanted.places]) * wanted.factors

    by_part = hidden.reshape(parts, -1, hidden.shape[-1])
    sources = jnp.take_along_axis(by_part, wanted.sources[..., None], axis=1, mode="clip")
    results = lax.map(score_chunk, (in_chunks(sources), in_chunks(wanted.targets)))
    return list(map(by_token, results))
