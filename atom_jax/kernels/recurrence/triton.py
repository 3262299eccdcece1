"""The delta rule's GPU backend: which kernel takes which sequences, and the pending drafts.

The states stay in the pages, and no loop waits for the host.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.kernels.recurrence import layout, triton_by_chunk, triton_by_token, triton_decode
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.recurrence.layout import InputParts, Outputs, StateRows, joined
from atom_jax.kernels.recurrence.lines import StateLines
from atom_jax.kernels.recurrence.triton_convolution import convolve
from atom_jax.kernels.recurrence.triton_head import Runs, Step, Tiles
from atom_jax.kernels.recurrence.xla import state_size


@functools.partial(jax.jit, static_argnames="tiles")  # so that it is lowered once
def recur(
    rule: GatedDeltaRule,
    inputs: InputParts,
    pages: Pages,
    rows: StateRows,
    *,
    tiles: Tiles = Tiles(),  # noqa: B008
) -> tuple[Outputs, Pages]:
    """`xla.recur`, for the gated delta rule."""
    (projections, logits), ragged, most = inputs, rows.ragged, rows.max_pending
    (tokens, heads, _), lens = projections.shape, ragged.query_lens
    own_size = state_size(rule, heads)
    size = layout.stored_size(own_size, projections.shape[2] + logits.shape[2], most)
    states = StateLines.of(pages, rows, heads, size, width=rule.value_dim)

    positions = ragged.context_lens - lens
    # A bare `arange` would be a kernel in every layer. This, XLA computes once.
    starts = jnp.where(lens < 0, 0, ragged.query_starts)
    is_new = (positions == 0).astype(jnp.int32)
    runs = Runs(starts, lens, is_new, ragged.page_starts, positions * (not most))
    step = Step(
        rule, projections, logits, runs, ragged.page_ids, rows.first_page[None], states.lines_a_head
    )
    lines = states.lines
    if most:
        accepted = _accepted(step, states.read(own_size, size - own_size), rows)
        convolved, lines = convolve(accepted, lines, tiles.convolved_rows, commit_decodes=False)
        _, lines = triton_by_token.advance(accepted, convolved, lines, True, tiles)
        # That pass has cleared the new states.
        step = dataclasses.replace(step, runs=runs._replace(is_new=jnp.zeros_like(lens)))

    active = _only(step, rows.active)
    convolved, lines = convolve(active, lines, tiles.convolved_rows, commit_decodes=not most)
    has_prompts = not (ragged.decode_only or rows.has_drafts or tokens == 1)
    is_prompt = (lens > 1) & has_prompts
    decodes, commit = _only(step, rows.active & ~is_prompt), not rows.has_drafts
    if most:
        outputs, lines = triton_by_token.advance(decodes, convolved, lines, commit, tiles)
    else:
        outputs, lines = triton_decode.advance(decodes, convolved, lines, tiles)
    if has_prompts:
        prompts = _only(step, rows.active & is_prompt)
        convolved = convolved._replace(values=outputs)
        outputs, lines = triton_by_chunk.advance(prompts, convolved, lines, tiles)

    states = states._replace(lines=lines)
    if rows.has_drafts:
        kept = joined(inputs).at[runs.starts[:, None] + jnp.arange(most)].get(mode="clip")
        states = states.write(own_size, layout.pack_pending(kept, positions), rows.active)
    elif most:  # nothing is pending, so the line with the position is enough
        last_line = len(positions), heads, rule.value_dim
        ends = jnp.broadcast_to(ragged.context_lens[:, None, None].astype(jnp.float32), last_line)
        states = states.write(size - rule.value_dim, ends, rows.active)
    return outputs, states.as_pages(pages)


def _only(step: Step, chosen: Bool[Array, " seqs"]) -> Step:
    counts: Int[Array, " seqs"] = jnp.where(chosen, step.runs.counts, -1)
    return dataclasses.replace(step, runs=step.runs._replace(counts=counts))


def _accepted(step: Step, stored: layout.Stored, rows: StateRows) -> Step:
    """The pending tokens that the last step's verification accepted, as a step of their own."""
    (_, heads, size), most = step.projections.shape, rows.max_pending
    inputs, since = layout.unpack_pending(stored, most, size + step.logits.shape[2])
    flat = inputs.reshape(len(stored) * most, heads, -1).astype(step.projections.dtype)
    positions = rows.ragged.context_lens - rows.ragged.query_lens
    counts = jnp.where(positions == 0, 0, positions - since).clip(0, most)
    runs = step.runs._replace(starts=jnp.arange(len(stored)) * most, counts=counts)
    step = dataclasses.replace(
        step, projections=flat[..., :size], logits=flat[..., size:], runs=runs
    )
    return _only(step, rows.active & ((counts > 0) | (positions == 0)))
