"""The programs of a step with drafts. On a GPU, draft, verify and accept are one launch."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Wrapped
from jaxtyping import Array, Float, Int

from atom_jax.kernels.draw import Logits
from atom_jax.models import transformer
from atom_jax.models.graph import Weights
from atom_jax.runner import forward, inputs, programs
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.speculation import draft_model
from atom_jax.runner.speculation.proposer import DraftRows, Drafts, Launch, ProposerState
from atom_jax.runner.speculation.verify import Result, TokenLayout, accept
from atom_jax.runner.state import DeviceState, Lengths, PageTable, StageModel
from atom_jax.sampling import draw, penalties
from atom_jax.sampling.draw import LastTokens, Logprobs
from atom_jax.sampling.metadata import SamplingMetadata, unpack
from atom_jax.sampling.penalties import PenaltyState

Packed = Int[Array, " packed"]  # a step with its sampling metadata
AllLogits = Float[Array, "most_tokens vocab"]  # one array for all buckets; each fills the top of it


class Verified(NamedTuple):
    """What a step with drafts leaves for the host, and for the sampling stages that may follow."""

    result: Result
    drafts: Drafts
    drawn: Int[Array, " tokens"]


def draft_and_verify(
    weights: Weights,
    state: DeviceState,
    logits: AllLogits,
    last_tokens: LastTokens,
    packed: Packed,
    *,
    model: StageModel,
    bucket: Bucket,
    launch: Launch | None = None,
) -> tuple[DeviceState, AllLogits, LastTokens, Verified]:
    """A whole step. With `launch`, as on a CPU, each part is a program of its own."""
    assert model.proposer is not None
    assert state.proposer is not None
    call, static = launch or operator.call, {"model": model, "bucket": bucket}
    ends = {"embed": weights["embed"], "head": weights["head"]}
    propose = model.proposer.propose
    if launch is not None:
        propose = functools.partial(model.proposer.launch_propose, launch)

    tables, rows = call(_rows, state.page_tables, state.lengths, last_tokens, packed, **static)
    with jax.named_scope("propose"):
        drafts, own = propose(ends | {"drafter": weights["drafter"]}, state.proposer, rows)
    step = call(_with_drafts, packed, rows.last_tokens, drafts, **static)
    state = state._replace(page_tables=tables, proposer=own)
    state, _, _ = forward.forward(
        weights, state, last_tokens, None, step, model=model, bucket=bucket, call=call
    )
    logits, lengths, last_tokens, verified = call(
        _verify, ends, state.hidden, logits, state.lengths, last_tokens, drafts, packed, **static
    )
    return state._replace(lengths=lengths), logits, last_tokens, verified


@functools.partial(jax.jit, static_argnames=("model", "bucket"), donate_argnames="page_tables")
def _rows(
    page_tables: tuple[PageTable, ...],
    lengths: Lengths,
    last_tokens: LastTokens,
    packed: Packed,
    *,
    model: StageModel,
    bucket: Bucket,
) -> tuple[tuple[PageTable, ...], DraftRows]:
    """The page tables with the step's new pages, and the rows as a proposer sees them."""
    packed, packed_metadata = programs.split_packed(packed, model, bucket)
    step = inputs.unpack(packed, bucket)
    page_tables = forward.write_pages(page_tables, step.page_writes)
    return page_tables, DraftRows(
        target=model.target,
        num_drafts=bucket.drafts,
        slots=step.slots,
        last_tokens=last_tokens[step.slots],
        positions=lengths[step.slots],
        counts=step.counts - 1,
        page_ids=page_tables[0],
        page_starts=step.slots * (len(page_tables[0]) // (len(lengths) - 1)),
        sampling=unpack(packed_metadata, lengths),
    )


@functools.partial(jax.jit, static_argnames=("model", "bucket"))
def _with_drafts(
    packed: Packed, last: Int[Array, " rows"], drafts: Drafts, *, model: StageModel, bucket: Bucket
) -> Int[Array, " step"]:
    """The packed step with its tokens filled in. A draft that is no token is read as some token."""
    packed, _ = programs.split_packed(packed, model, bucket)
    layout = TokenLayout.of(inputs.unpack(packed, bucket).counts, bucket.tokens)
    tokens = layout.input_tokens(last, drafts).clip(0, model.graph.config.vocab_size - 1)
    return packed.at[-bucket.tokens :].set(tokens)


def _unpack(
    packed: Packed, lengths: Lengths, model: StageModel, bucket: Bucket
) -> tuple[TokenLayout, SamplingMetadata]:
    packed, packed_metadata = programs.split_packed(packed, model, bucket)
    layout = TokenLayout.of(inputs.unpack(packed, bucket).counts, bucket.tokens)
    return layout, unpack(packed_metadata, lengths)


def _draw(logits: Logits, by_token: SamplingMetadata, model: StageModel) -> Int[Array, " tokens"]:
    on_one_device = functools.partial(
        draw.draw_tokens, vocab_size=model.sampled_vocab_size, kernels=model.ops.kernels
    )
    return model.ops.split.on_shards(on_one_device)(logits, by_token)


@functools.partial(jax.jit, static_argnames=("model", "bucket"), donate_argnames="all_logits")
def _verify(
    weights: Weights,
    hidden: programs.AllHidden,
    all_logits: AllLogits,
    lengths: Lengths,
    last_tokens: LastTokens,
    drafts: Drafts,
    packed: Packed,
    *,
    model: StageModel,
    bucket: Bucket,
) -> tuple[AllLogits, Lengths, LastTokens, Verified]:
    """The head, the draws and their acceptance, unless those are left to `adjust_and_verify`."""
    logits = transformer.head(model.graph, weights, hidden[: bucket.tokens], model.ops)
    layout, metadata = _unpack(packed, lengths, model, bucket)
    is_deferred = metadata.adjusts_logits.any()
    metadata = metadata._replace(
        slot=jnp.where(is_deferred, len(lengths) - 1, metadata.slot),
        position=jnp.where(is_deferred, 0, metadata.position),
    )
    drawn = _draw(logits, layout.metadata(metadata), model)
    result, lengths, last_tokens = accept(
        drawn, drafts, layout, metadata, lengths, last_tokens, forced_length=model.forced_length
    )
    all_logits = lax.dynamic_update_slice(all_logits, logits, (0, 0))
    drafts = model.ops.split.constrain(drafts)  # whole: the host reads one device's, for its masks
    return all_logits, lengths, last_tokens, Verified(result, drafts, drawn)


@functools.partial(jax.jit, static_argnames=("model", "bucket"), donate_argnames="seen")
def adjust_and_verify(
    all_logits: AllLogits,
    masks: Int[Array, "tokens words"],
    seen: PenaltyState,
    lengths: Lengths,
    last_tokens: LastTokens,
    drafts: Drafts,
    packed: Packed,
    *,
    model: StageModel,
    bucket: Bucket,
) -> tuple[PenaltyState, Lengths, LastTokens, Verified]:
    """The draws of a step in which some row has a grammar or a penalty.

    Each draw is penalised for the drafts before it. An empty mask after a draft rejects that draft.
    """
    layout, metadata = _unpack(packed, lengths, model, bucket)
    by_token = layout.metadata(metadata)
    logits = draw.constrain(all_logits[: bucket.tokens], masks, by_token)
    logits = penalties.adjust(logits, seen, by_token, layout.earlier_drafts(drafts))
    drawn = _draw(logits, by_token, model)
    result, lengths, last_tokens = accept(
        drawn,
        drafts,
        layout,
        metadata,
        lengths,
        last_tokens,
        has_mask=(by_token.has_grammar == 0) | masks.any(1),
        forced_length=model.forced_length,
    )
    seen = penalties.count_several(seen, metadata.slot, result[:-1].T, result[-1])
    return seen, lengths, last_tokens, Verified(result, drafts, drawn)


@functools.partial(jax.jit, static_argnames="top")
def verified_logprobs(all_logits: AllLogits, drawn: Int[Array, " tokens"], *, top: int) -> Logprobs:
    """The logprobs of the draw after each of the step's tokens."""
    return draw.logprobs(all_logits[: len(drawn)], drawn, jnp.arange(len(drawn)), top=top)


def catch_up(
    weights: Weights,
    state: ProposerState,
    page_ids: PageTable,
    runs: Int[Array, "3 rows"],
    *,
    model: StageModel,
    bucket: Bucket,
    launch: Launch = operator.call,
) -> ProposerState:
    """Have a draft model read runs of known tokens. `weights` are its own."""
    assert isinstance(model.proposer, draft_model.DraftModel)
    return model.proposer.catch_up(
        launch, weights, state, page_ids, runs, model.target, bucket.tokens
    )


class FusedPrograms(NamedTuple):
    """The programs that hold every layer of a model."""

    step: Wrapped
    catch_up: Wrapped


@functools.cache
def fused(command_buffers: bool) -> FusedPrograms:
    options = programs.compiler_options(command_buffers)
    jit = functools.partial(jax.jit, static_argnames=("model", "bucket"), compiler_options=options)
    return FusedPrograms(
        step=jit(draft_and_verify, donate_argnames=("state", "logits"), keep_unused=True),
        catch_up=jit(catch_up, donate_argnames="state"),
    )
