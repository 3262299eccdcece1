"""The delta rule's GPU backend. Its memories stay in the pages, and no loop waits for the host.

XLA convolves all of a step's tokens at once. `triton_memory.py` then takes each memory through its
sequence's tokens: one by one if they are few, and otherwise by chunks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.kernels.recurrence import layout, triton_memory
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.recurrence.layout import Inputs, Outputs, StateRows
from atom_jax.kernels.recurrence.lines import StateLines
from atom_jax.kernels.recurrence.triton_memory import BY_CHUNK, BY_TOKEN, Runs, Tiles, Tokens
from atom_jax.kernels.recurrence.xla import state_size


class _Batch(NamedTuple):
    """Tokens that lie flat, and whose they are."""

    inputs: Inputs
    seq_of_token: Int[Array, " tokens"]
    runs: Runs
    active: Bool[Array, " seqs"]


def recur(
    rule: GatedDeltaRule,
    inputs: Inputs,
    pages: Pages,
    rows: StateRows,
    *,
    by_token: Tiles = BY_TOKEN,
    by_chunk: Tiles = BY_CHUNK,
) -> tuple[Outputs, Pages]:
    """`xla.recur`, for the gated delta rule."""
    (tokens, heads, input_size), ragged, most = inputs.shape, rows.ragged, rows.max_pending
    own_size = state_size(rule, heads)
    size = layout.stored_size(own_size, input_size, most)
    states = StateLines.of(pages, rows, heads, size, width=rule.value_dim)
    positions = ragged.context_lens - ragged.query_lens
    is_new = positions == 0

    if most:
        pending = _accepted(states.read(own_size, size - own_size), inputs, rows)
        _, states = _advance(rule, pending, states, [(pending.active, by_token)], commit=True)
        is_new = jnp.zeros_like(is_new)  # that pass has cleared them

    runs = Runs(ragged.query_starts, ragged.query_lens, is_new)
    batch = _Batch(inputs, ragged.sequence_of(jnp.arange(tokens)), runs, rows.active)
    passes = [(rows.active, by_token)]
    if not (ragged.decode_only or rows.has_drafts):
        is_long = ragged.query_lens > 1
        passes = [(rows.active & ~is_long, by_token), (rows.active & is_long, by_chunk)]
    outputs, states = _advance(rule, batch, states, passes, commit=not rows.has_drafts)

    if rows.has_drafts:
        kept = inputs.at[runs.starts[:, None] + jnp.arange(most)].get(mode="clip")
        states = states.write(own_size, layout.pack_pending(kept, positions), rows.active)
    elif most:  # nothing is pending, so the line with the position is enough
        last_line = len(positions), heads, rule.value_dim
        ends = jnp.broadcast_to(ragged.context_lens[:, None, None].astype(jnp.float32), last_line)
        states = states.write(size - rule.value_dim, ends, rows.active)
    return outputs, states.as_pages(pages)


def _accepted(stored: layout.Stored, like: Inputs, rows: StateRows) -> _Batch:
    """The pending tokens that the last step's verification accepted."""
    seqs, most = len(stored), rows.max_pending
    inputs, since = layout.unpack_pending(stored, most, like.shape[-1])
    positions = rows.ragged.context_lens - rows.ragged.query_lens
    counts = jnp.where(positions == 0, 0, positions - since).clip(0, most)
    return _Batch(
        inputs=inputs.reshape(-1, *like.shape[1:]).astype(like.dtype),
        seq_of_token=jnp.arange(seqs * most) // most,
        runs=Runs(jnp.arange(seqs) * most, counts, is_new=positions == 0),
        active=rows.active & ((counts > 0) | (positions == 0)),
    )


def _advance(
    rule: GatedDeltaRule,
    batch: _Batch,
    states: StateLines,
    passes: list[tuple[Bool[Array, " seqs"], Tiles]],
    commit: bool,
) -> tuple[Outputs, StateLines]:
    """Run the kernel for each pass's sequences. Without `commit`, no state changes."""
    (tokens, heads, _), (_, channels, taps) = batch.inputs.shape, rule.conv.shape
    recent_start = rule.log_rate.shape[-1] * rule.key_dim * rule.value_dim  # after the memories
    recent = states.read(recent_start, (taps - 1) * channels).reshape(-1, heads, taps - 1, channels)
    mixed, recent = _convolve(rule.conv, batch, recent)
    if commit:
        states = states.write(recent_start, recent.reshape(len(recent), heads, -1), batch.active)

    by_head = jax.vmap(GatedDeltaRule.split, in_axes=(0, 1, 1), out_axes=1)
    q, k, v, beta, log_decay = by_head(rule, mixed, batch.inputs[..., channels:])
    q, k, v = (each.astype(batch.inputs.dtype) for each in (q, k, v))
    v = v.reshape(tokens, -1, rule.value_dim)
    given = Tokens(q, k, v, beta.reshape(tokens, -1), log_decay.reshape(tokens, -1))

    read = jnp.zeros_like(given.values)
    for chosen, tiles in passes:
        read, states = triton_memory.advance(given, batch.runs, chosen, states, read, tiles, commit)
    return read.reshape(tokens, heads, -1), states


def _convolve(
    taps: Float[Array, "heads channels taps"],
    batch: _Batch,
    recent: Float[Array, "seqs heads reach channels"],
) -> tuple[Float[Array, "tokens heads channels"], Float[Array, "seqs heads reach channels"]]:
    """`CausalConv` on a ragged batch: each token's output, and each sequence's last inputs."""
    (seqs, _, reach, channels), (starts, counts, is_new) = recent.shape, batch.runs
    recent = jnp.where(is_new[:, None, None, None], 0, recent)

    def input_at(seq: Array, offset: Array) -> Array:
        """A negative offset is of a token before this step's."""
        own = batch.inputs[..., :channels].at[starts[seq] + offset].get(mode="clip")
        earlier = recent.at[seq, :, reach + offset].get(mode="clip")
        return jnp.where(offset[:, None, None] < 0, earlier, own)

    seq = batch.seq_of_token
    offsets = jnp.arange(len(seq)) - starts[seq]
    mixed = sum(input_at(seq, offsets - reach + tap) * taps[..., tap] for tap in range(reach + 1))
    last = [input_at(jnp.arange(seqs), counts - reach + at) for at in range(reach)]
    return jnp.asarray(mixed), jnp.stack(last, axis=2)
