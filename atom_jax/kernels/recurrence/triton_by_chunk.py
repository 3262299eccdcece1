"""The delta rule on the tensor cores, for prompts, in two kernels.

A chunk's corrections are `fresh - probes @ memory`, and neither `fresh` nor `probes` depends on the
memory. So the first kernel solves for them in all chunks at once. The second takes each memory
through its sequence's chunks, at four matmuls each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from atom_jax.kernels.backends import is_roomy, multiprocessors
from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_head import FIRST_VALUE, Head, Memory, Step
from atom_jax.kernels.triton_call import Ref, load, triton_call


class Tiles(NamedTuple):
    """Settings that change the speed, and the result only by rounding."""

    chunk: int = 64  # tokens; a power of two from 16
    solving_warps: int = 8
    scanning_warps: int = 8
    stages: int = 2  # of the second kernel, if shared memory allows


class _Solved(NamedTuple):
    """What the first kernel leaves for the second."""

    queries: Float[Array, "tokens heads dim"]
    keys: Float[Array, "tokens heads dim"]
    probes: Float[Array, "tokens value_heads dim"]
    fresh: Float[Array, "tokens value_heads dim"]  # the corrections of an empty memory
    scores: Float[Array, "tokens value_heads chunk"]  # of queries with their chunk's keys, decayed
    elapsed: Float[Array, "value_heads tokens"]  # the log decay since the chunk began


def advance(step: Step, lines: Lines, out: Outputs, tiles: Tiles) -> tuple[Outputs, Lines]:
    """Put the outputs of the step's runs into `out`, and store their states."""
    return _scan(step, _solve(step, lines, tiles), lines, out, tiles)


def _dot(left: Array, right: Array) -> Array:
    """A matmul in the dtype of `left`. For float32, that is TF32."""
    return jnp.dot(left, right.astype(left.dtype), preferred_element_type=jnp.float32)


def _unit_lower_inverse(matrix: Float[Array, "chunk chunk"]) -> Float[Array, "chunk chunk"]:
    """The inverse of the identity plus what lies below the matrix's diagonal.

    Inverted diagonal blocks are joined in pairs. A series in the matrix's powers would take as many
    matmuls, but its terms grow huge when keys repeat.
    """
    row, column = jnp.arange(len(matrix))[:, None], jnp.arange(len(matrix))[None]

    def corners(level: Array | int) -> Array:
        """What joins the pairs of diagonal blocks of size `2 ** level`."""
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0.0)

    def join(level: Array, inverse: Array) -> Array:
        return inverse - _dot(_dot(inverse, corners(level)), inverse)

    of_pairs = (row == column).astype(jnp.float32) - corners(0)
    return lax.fori_loop(1, len(matrix).bit_length() - 1, join, of_pairs)


def _solve(step: Step, lines: Lines, tiles: Tiles) -> _Solved:
    (tokens, heads, group, dim), chunk, dtype = step.sizes, tiles.chunk, step.projections.dtype
    # Each chunk's sequence, and its place in that. The spare chunks lie past the last one's end.
    needed = -(-jnp.maximum(step.runs.counts, 0) // chunk)
    ends, chunks = jnp.cumsum(needed), jnp.arange(tokens // chunk + min(len(needed), tokens // 2))
    seqs = jnp.minimum((ends <= chunks[:, None]).sum(1), len(needed) - 1)
    firsts = (chunks - (ends - needed)[seqs]) * chunk

    def kernel(step: Step, lines: Ref, seqs: Ref, firsts: Ref, *outputs: Ref) -> None:
        solved, first = _Solved(*outputs), firsts[pl.program_id(1)]
        head, within = (
            Head(step, lines, seqs[pl.program_id(1)], pl.program_id(0)),
            jnp.arange(chunk),
        )
        offsets, is_causal = first + within, within[:, None] >= within[None]

        def store(ref: Ref, index: Array, block: Array) -> None:
            place = ref.at[head.start + offsets[:, None], index, jnp.arange(block.shape[1])[None]]
            plt.store(place, block.astype(dtype), mask=head.has(offsets)[:, None])

        @pl.when(first < head.count)
        def _() -> None:
            q, k = (block.astype(dtype) for block in head.queries_and_keys(offsets[:, None]))
            store(solved.queries, head.head, q)
            store(solved.keys, head.head, k)

            def solve(value_head: Array, _: None) -> None:
                index, (beta, log_decay) = (
                    head.head * group + value_head,
                    head.rates(value_head, offsets),
                )
                elapsed = jnp.cumsum(log_decay)
                place = solved.elapsed.at[index, head.start + offsets]
                plt.store(place, elapsed, mask=head.has(offsets))
                between = jnp.exp(jnp.where(is_causal, elapsed[:, None] - elapsed[None], -jnp.inf))
                store(solved.scores, index, _dot(q, k.T) * between)

                solution = _unit_lower_inverse(beta[:, None] * _dot(k, k.T) * between) * beta[None]
                store(
                    solved.probes, index, _dot((solution * jnp.exp(elapsed)[None]).astype(dtype), k)
                )
                v = head.mixed(FIRST_VALUE + value_head, offsets[:, None])
                store(solved.fresh, index, _dot(solution.astype(dtype), v))

            lax.fori_loop(0, group, solve, None)

    shapes = *[(heads, dim)] * 2, *[(heads * group, dim)] * 2, (heads * group, chunk)
    out_type = [jax.ShapeDtypeStruct((tokens, *shape), dtype) for shape in shapes]
    out_type.append(jax.ShapeDtypeStruct((heads * group, tokens), jnp.float32))
    grid, warps = (heads, len(chunks)), tiles.solving_warps
    call = triton_call(kernel, out_type, name="delta_rule_solve", grid=grid, warps=warps)
    return _Solved(*call(step, lines, seqs, firsts))


def _scan(
    step: Step, solved: _Solved, lines: Lines, out: Outputs, tiles: Tiles
) -> tuple[Outputs, Lines]:
    (_, heads, group, _), chunk = step.sizes, tiles.chunk
    # The sequences that have tokens, which a few lanes of programs take in turn.
    ranks = jnp.cumsum(step.runs.counts > 0, dtype=jnp.int32)
    seqs = jnp.minimum((ranks <= jnp.arange(len(ranks))[:, None]).sum(1), len(ranks) - 1)
    lanes = min(max(2 * multiprocessors() // (heads * group), 1), len(seqs))

    def kernel(_out: Ref, _lines: Ref, step: Step, solved: _Solved, *rest: Ref) -> None:
        seqs, ranks, out, lines = rest
        index, lane = pl.program_id(0), pl.program_id(1)
        key_head, value_head = lax.div(index, group), lax.rem(index, group)

        def take_sequence(turn: Array, _: None) -> None:
            head = Head(step, lines, seqs[turn * lanes + lane], key_head)

            def take_chunk(number: Array, memory: Memory) -> Memory:
                offsets = (number * chunk + jnp.arange(chunk))[:, None]

                def block(ref: Ref, which: Array) -> Array:
                    place = ref.at[head.start + offsets, which, jnp.arange(ref.shape[2])[None]]
                    return load(place, head.has(offsets))

                last = jnp.minimum((number + 1) * chunk, head.count) - 1
                elapsed = solved.elapsed[index, head.start + jnp.minimum(offsets, last)]
                total = solved.elapsed[index, head.start + last]
                corrections = block(solved.fresh, index) - _dot(block(solved.probes, index), memory)
                read = jnp.exp(elapsed) * _dot(block(solved.queries, key_head), memory)
                read += _dot(block(solved.scores, index), corrections)
                head.store_outputs(out, value_head, offsets, read)
                kept = jnp.exp(total - elapsed) * corrections
                return jnp.exp(total) * memory + _dot(block(solved.keys, key_head).T, kept)

            chunks = lax.div(head.count + chunk - 1, chunk)
            memory = lax.fori_loop(0, chunks, take_chunk, head.memory(value_head))
            head.store_memory(value_head, memory)
            pl.when(value_head == 0)(head.store_recent)

        turns = lax.div(ranks[ranks.shape[0] - 1] - lane + lanes - 1, lanes)
        lax.fori_loop(0, turns, take_sequence, None)

    return triton_call(
        kernel,
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (out, lines)],
        name="delta_rule_scan",
        grid=(heads * group, lanes),
        warps=tiles.scanning_warps,
        stages=tiles.stages if is_roomy() else 1,
        aliases={0: 0, 1: 1},
    )(out, lines, step, solved, seqs, ranks)
