"""The delta rule on the tensor cores, for prompts, in two kernels.

A chunk's corrections are `solution @ errors`, where a token's error is its value less what the
memory before the chunk predicts. The solution does not depend on that memory, so the first kernel
finds it for all chunks at once. The second takes each memory through its sequence's chunks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from atom_jax.kernels.backends import is_roomy, multiprocessors
from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_convolution import Convolved
from atom_jax.kernels.recurrence.triton_deferred import Deferred
from atom_jax.kernels.recurrence.triton_head import KEY, QUERY, Head, Memory, Step, Tiles
from atom_jax.kernels.triton_call import Ref, load, triton_call

Square = Float[Array, "chunk chunk"]


class _Solved(NamedTuple):
    """What the first kernel leaves for the second."""

    solution: Float[Array, "tokens value_heads chunk"]
    scores: Float[Array, "tokens value_heads chunk"]  # of queries with their chunk's keys, decayed
    elapsed: Float[Array, "value_heads tokens"]  # the log decay since the chunk began


def advance(step: Step, convolved: Convolved, lines: Lines, tiles: Tiles) -> tuple[Outputs, Lines]:
    """The values, with outputs in place of the runs' own; and the runs' new states."""
    solved = _solve(step, convolved.queries_and_keys, tiles)
    return _scan(step, convolved, solved, lines, tiles)


def _dot(left: Array, right: Array) -> Array:
    """A matmul in the dtype of `right`. For float32, that is TF32."""
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _unit_lower_inverse(matrix: Square, dtype: DTypeLike) -> Square:
    """The inverse of the identity plus what lies below the matrix's diagonal, by `dtype` matmuls.

    Inverted diagonal blocks are joined in pairs. A series in the matrix's powers would take as many
    matmuls, but its terms grow huge when keys repeat.
    """
    row, column = jnp.arange(len(matrix))[:, None], jnp.arange(len(matrix))[None]
    below = jnp.where(row > column, matrix, 0.0).astype(dtype)

    def corners(level: Array | int) -> Square:
        """What joins the pairs of diagonal blocks of size `2 ** level`."""
        return jnp.where((row ^ column) >> level == 1, below, 0.0)

    def join(level: Array, inverse: Square) -> Square:
        return inverse - _dot(_dot(inverse, corners(level)), inverse).astype(dtype)

    of_pairs = (row == column).astype(dtype) - corners(0)
    return lax.fori_loop(1, len(matrix).bit_length() - 1, join, of_pairs)


def _solve(step: Step, queries_and_keys: Array, tiles: Tiles) -> _Solved:
    (tokens, heads, group, _), chunk, dtype = step.sizes, tiles.chunk, step.projections.dtype
    # Where tokens repeat, the solution's terms nearly cancel, and bfloat16 has too few digits.
    square_dtype = jnp.float32 if dtype == jnp.float32 else jnp.float16
    # Each chunk's sequence, and its place in that. The spare chunks lie past the last one's end.
    needed = -(-jnp.maximum(step.runs.counts, 0) // chunk)
    ends, chunks = jnp.cumsum(needed), jnp.arange(tokens // chunk + min(len(needed), tokens // 2))
    seqs = jnp.minimum((ends <= chunks[:, None]).sum(1), len(needed) - 1)
    firsts = (chunks - (ends - needed)[seqs]) * chunk

    def kernel(step: Step, queries_and_keys: Ref, seqs: Ref, firsts: Ref, *outputs: Ref) -> None:
        solved, index, first = _Solved(*outputs), pl.program_id(0), firsts[pl.program_id(1)]
        head = Head(step, None, seqs[pl.program_id(1)], lax.div(index, group))
        within = jnp.arange(chunk)
        offsets, is_causal = first + within, within[:, None] >= within[None]

        def store(ref: Ref, block: Square) -> None:
            place = ref.at[head.start + offsets[:, None], index, within[None]]
            plt.store(place, block.astype(ref.dtype), mask=head.has(offsets)[:, None])

        @pl.when(first < head.count)
        def _() -> None:
            q, k = (head.part(queries_and_keys, part, offsets[:, None]) for part in (QUERY, KEY))
            beta, log_decay = head.rates(lax.rem(index, group), offsets)
            elapsed = jnp.cumsum(log_decay)
            plt.store(
                solved.elapsed.at[index, head.start + offsets], elapsed, mask=head.has(offsets)
            )
            between = jnp.exp(jnp.where(is_causal, elapsed[:, None] - elapsed[None], -jnp.inf))
            store(solved.scores, _dot(q, k.T) * between)
            overlap = beta[:, None] * _dot(k, k.T) * between
            store(solved.solution, _unit_lower_inverse(overlap, square_dtype) * beta[None])

    square = jax.ShapeDtypeStruct((tokens, heads * group, chunk), square_dtype)
    out_type = [square, square, jax.ShapeDtypeStruct((heads * group, tokens), jnp.float32)]
    grid, warps = (heads * group, len(chunks)), tiles.solving_warps
    call = triton_call(kernel, out_type, name="delta_rule_solve", grid=grid, warps=warps)
    return _Solved(*call(step, queries_and_keys, seqs, firsts))


def _scan(
    step: Step, convolved: Convolved, solved: _Solved, lines: Lines, tiles: Tiles
) -> tuple[Outputs, Lines]:
    (_, heads, group, dim), chunk = step.sizes, tiles.chunk
    # The sequences that have tokens, which a few lanes of programs take in turn.
    ranks = jnp.cumsum(step.runs.counts > 0, dtype=jnp.int32)
    seqs = jnp.minimum((ranks <= jnp.arange(len(ranks))[:, None]).sum(1), len(ranks) - 1)
    lanes = min(max(2 * multiprocessors() // (heads * group), 1), len(seqs))

    def kernel(_values: Ref, _lines: Ref, step: Step, solved: _Solved, *rest: Ref) -> None:
        queries_and_keys, seqs, ranks, values, lines = rest
        index, lane = pl.program_id(0), pl.program_id(1)
        key_head, value_head = lax.div(index, group), lax.rem(index, group)
        rows = jnp.arange(dim)

        def take_sequence(turn: Array, _: None) -> None:
            head = Head(step, lines, seqs[turn * lanes + lane], key_head)
            deferred = Deferred(head, value_head)

            def take_chunk(number: Array, memory: Memory) -> Memory:
                # With tokens as columns, each matmul's left side is a result, still in registers.
                in_chunk = number * chunk + jnp.arange(chunk)
                offsets = in_chunk[:, None]

                def square(ref: Ref) -> Square:
                    place = ref.at[head.start + offsets, index, jnp.arange(chunk)[None]]
                    return load(place, head.has(offsets))

                q, k = (head.part(queries_and_keys, part, offsets) for part in (QUERY, KEY))
                last = jnp.minimum((number + 1) * chunk, head.count) - 1
                elapsed = solved.elapsed[index, head.start + jnp.minimum(in_chunk, last)][None]
                total = solved.elapsed[index, head.start + last]

                gates = head.gates(value_head, offsets)
                v, decay = head.part(values, value_head, offsets), jnp.exp(elapsed)
                corrections = _dot(v.T - decay * _dot(memory, k.T), square(solved.solution).T)
                read = decay * _dot(memory, q.T) + _dot(corrections, square(solved.scores).T)
                head.store_outputs(values, value_head, offsets, read.T, gates)
                return jnp.exp(total) * memory + _dot(jnp.exp(total - elapsed) * corrections, k)

            chunks = lax.div(head.count + chunk - 1, chunk)
            memory = lax.fori_loop(0, chunks, take_chunk, deferred.memory(rows, deferred.count))
            head.store_memory(value_head * dim + rows[:, None], memory)
            deferred.clear()
            pl.when(value_head == 0)(head.store_recent)

        turns = lax.div(ranks[ranks.shape[0] - 1] - lane + lanes - 1, lanes)
        lax.fori_loop(0, turns, take_sequence, None)

    return triton_call(
        kernel,
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (convolved.values, lines)],
        name="delta_rule_scan",
        grid=(heads * group, lanes),
        warps=tiles.scanning_warps,
        stages=tiles.stages if is_roomy() else 1,
        aliases={0: 0, 1: 1},
    )(convolved.values, lines, step, solved, convolved.queries_and_keys, seqs, ranks)
