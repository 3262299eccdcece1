"""The Triton kernels that take the delta rule's memories through tokens, in place in the pages.

A program holds some columns of one value head's memory in registers, since columns do not interact.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.recurrence.lines import StateLines
from atom_jax.kernels.triton_call import Ref, load, triton_call

Memory = Float[Array, "key_dim columns"]
Read = Float[Array, "tokens value_heads value_dim"]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Settings that change the speed, and the result only by rounding."""

    block: int  # tokens at a time: 1, or a power of two from 16
    columns: int = 64
    warps: int = 4
    lanes: int | None = None  # sequences side by side; `None` for all


BY_TOKEN = Tiles(block=1)
BY_CHUNK = Tiles(block=32, warps=8, lanes=4)


class Tokens(NamedTuple):
    """What the memories take in: the convolved inputs, and the gates."""

    queries: Float[Array, "tokens heads key_dim"]
    keys: Float[Array, "tokens heads key_dim"]
    values: Float[Array, "tokens value_heads value_dim"]
    beta: Float[Array, "tokens value_heads"]
    log_decay: Float[Array, "tokens value_heads"]


class Runs(NamedTuple):
    """Each sequence's run of `Tokens`."""

    starts: Int[Array, " seqs"]
    counts: Int[Array, " seqs"]
    is_new: Bool[Array, " seqs"]  # its memory begins as zeros, whatever its pages hold


class _Program(NamedTuple):
    """What one program reads and writes."""

    tokens: Tokens  # of refs
    out: Ref
    head: Array
    value_head: Array
    columns: Int[Array, " columns"]


def _by_token(program: _Program, memory: Memory, token: Array, left: Array, block: int) -> Memory:
    """The rule as it is written, for one token."""
    tokens, out, head, value_head, columns = program
    q, k = (ref[token, head, :].astype(jnp.float32)[:, None] for ref in tokens[:2])
    v = tokens.values[token, value_head, columns].astype(jnp.float32)
    memory *= jnp.exp(tokens.log_decay[token, value_head])
    correction = tokens.beta[token, value_head] * (v - (k * memory).sum(0))
    memory += k * correction[None]
    out[token, value_head, columns] = (q * memory).sum(0).astype(out.dtype)
    return memory


def _by_chunk(program: _Program, memory: Memory, first: Array, left: Array, block: int) -> Memory:
    """`delta_rule._delta_rule`, on the tensor cores. Tokens past `left` are read as zeros."""
    tokens, out, head, value_head, columns = program
    offsets, dims = jnp.arange(block), jnp.arange(len(memory))[None]
    token, real = (first + offsets)[:, None], (offsets < left)[:, None]
    q, k = (load(ref.at[token, head, dims], real) for ref in tokens[:2])
    v = load(tokens.values.at[token, value_head, columns[None]], real)
    beta, log_decay = (
        load(ref.at[first + offsets, value_head], offsets < left) for ref in tokens[3:]
    )

    elapsed, total = jnp.cumsum(log_decay), log_decay.sum()
    from_start, is_causal = jnp.exp(elapsed)[:, None], offsets[:, None] >= offsets[None]
    between = jnp.exp(jnp.where(is_causal, elapsed[:, None] - elapsed[None], -jnp.inf))
    inverse = _unit_lower_inverse(beta[:, None] * _dot(k, k.T) * between)
    corrections = _dot(inverse, beta[:, None] * (v - from_start * _dot(k, memory)))

    read = from_start * _dot(q, memory) + _dot(_dot(q, k.T) * between, corrections)
    plt.store(out.at[token, value_head, columns[None]], read.astype(out.dtype), mask=real)
    return jnp.exp(total) * memory + _dot(k.T, jnp.exp(total - elapsed)[:, None] * corrections)


def _dot(left: Array, right: Array) -> Array:
    """A matmul in 16 bits if both operands are, and otherwise in TF32."""
    dtype = jnp.promote_types(left.dtype, right.dtype)
    return jnp.dot(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def _unit_lower_inverse(matrix: Float[Array, "block block"]) -> Float[Array, "block block"]:
    """The inverse of the identity plus what lies below the matrix's diagonal.

    Inverted diagonal blocks are joined in pairs. A series in the matrix's powers would take as many
    matmuls, but its terms grow huge when keys repeat.
    """
    row, column = jnp.arange(len(matrix))[:, None], jnp.arange(len(matrix))[None]

    def corners(level: int) -> Array:
        """What joins the pairs of diagonal blocks of size `2 ** level`."""
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0.0)

    inverse = (row == column).astype(jnp.float32) - corners(0)
    for level in range(1, len(matrix).bit_length() - 1):
        inverse -= _dot(_dot(inverse, corners(level)), inverse)
    return inverse


def advance(
    tokens: Tokens,
    runs: Runs,
    chosen: Bool[Array, " seqs"],
    states: StateLines,
    read: Read,
    tiles: Tiles,
    commit: bool,
) -> tuple[Read, StateLines]:
    """Put the `chosen` sequences' outputs into `read`; with `commit`, store their memories too."""
    (_, heads, key_dim), (_, value_heads, value_dim) = tokens.keys.shape, tokens.values.shape
    group, width = value_heads // heads, min(tiles.columns, value_dim)
    lanes = min(tiles.lanes or len(chosen), len(chosen))
    take_block: Callable[..., Memory] = _by_token if tiles.block == 1 else _by_chunk
    lines_a_page, lines_a_head = states.lines.shape[1], states.lines_a_head

    def kernel(_read: Ref, _lines: Ref, tokens: Tokens, page_ids: Ref, *rest: Ref) -> None:
        table, num_chosen, out, lines = rest
        value_head, lane = pl.program_id(1), pl.program_id(2)
        head, columns = lax.div(value_head, group), pl.program_id(0) * width + jnp.arange(width)
        program = _Program(tokens, out, head, value_head, columns)
        line = head * lines_a_head + lax.rem(value_head, group) * key_dim + jnp.arange(key_dim)

        def take_sequence(index: Array, _: None) -> None:
            seq, start, count, is_new = (table[lane + index * lanes, at] for at in range(4))
            page = page_ids[seq, lax.div(line, lines_a_page)]
            place = page[:, None], lax.rem(line, lines_a_page)[:, None], columns[None]

            def next_block(number: Array, memory: Memory) -> Memory:
                done = number * tiles.block
                return take_block(program, memory, start + done, count - done, tiles.block)

            memory = jnp.where(is_new > 0, 0.0, lines[place])
            memory = lax.fori_loop(0, pl.cdiv(count, tiles.block), next_block, memory)
            if commit:
                lines[place] = memory

        lax.fori_loop(0, pl.cdiv(num_chosen[0] - lane, lanes), take_sequence, None)

    # The chosen sequences come first in the table.
    ranks = jnp.cumsum(chosen, dtype=jnp.int32)
    seqs = jnp.minimum((ranks <= jnp.arange(len(chosen))[:, None]).sum(1), len(chosen) - 1)
    table = jnp.stack([seqs, *(each[seqs] for each in runs)], axis=1, dtype=jnp.int32)
    read, lines = triton_call(
        kernel,
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (read, states.lines)],
        name="delta_rule" if tiles.block == 1 else "chunked_delta_rule",
        grid=(value_dim // width, value_heads, lanes),
        warps=tiles.warps,
        aliases={0: 0, 1: 1},
    )(read, states.lines, tokens, states.page_ids, table, ranks[-1:])
    return read, states._replace(lines=lines)
