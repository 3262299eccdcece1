"""Gated DeltaNet's convolution, SiLU and unit norm, for all of a step's tokens in one kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from atom_jax.kernels.recurrence.delta_rule import unit
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_head import FIRST_VALUE, QUERY, Block, Head, Step
from atom_jax.kernels.triton_call import Ref, barrier, load, multiply_add, own_rows, triton_call


class Convolved(NamedTuple):
    """The delta rule's inputs. Tokens that belong to no run have zeros."""

    queries_and_keys: Float[Array, "tokens heads twice_dim"]
    values: Float[Array, "tokens heads group_times_dim"]  # later kernels put the outputs in place


def convolve(step: Step, lines: Lines, rows: int, commit_decodes: bool) -> tuple[Convolved, Lines]:
    """A program takes one part of `rows` tokens, whatever their sequences.

    So only for a sequence of one token can it also store the convolution's next state.
    """
    tokens, heads, group, dim = step.sizes
    parts, rows = FIRST_VALUE + group, min(rows, pl.next_power_of_2(tokens))
    padded = jnp.arange(pl.cdiv(tokens, rows) * rows)
    seqs = (step.runs.starts <= padded[:, None]).sum(1) - 1

    def kernel(_lines: Ref, step: Step, seqs: Ref, *outputs: Ref) -> None:
        queries_and_keys, values, lines = outputs
        token, part = own_rows(rows, axis=1)[:, None], lax.rem(pl.program_id(0), parts)
        head = Head(step, lines, seqs[token], lax.div(pl.program_id(0), parts))
        offsets = token - head.start

        # One load for all taps. After strided ones, Triton would give a thread one column only.
        tap = jnp.arange(pl.next_power_of_2(head.reach + 1))[None]
        channels = part * dim + jnp.arange(dim)[:, None]
        taps = load(step.rule.conv.at[head.head, channels, tap], tap <= head.reach)

        def weight(back: int) -> Array:
            return jnp.where(tap == head.reach - back, taps.astype(jnp.float32), 0.0).sum(1)[None]

        def add_earlier_steps(total: Block) -> Block:
            earlier = [head.earlier(part, offsets - back) for back in range(1, head.reach + 1)]
            for back, inputs in enumerate(earlier, 1):
                total = multiply_add(inputs, weight(back), total)
            if commit_decodes:
                latest = head.part(step.projections, part, offsets).astype(jnp.float32)
                barrier()  # other warps may still be reading the old state
                is_decode = head.has(offsets) & (head.count == 1)
                head.store_earlier(part, [latest, *earlier][:-1][::-1], is_decode)
            return total

        def store(ref: Ref, part: Array, block: Block) -> None:
            place = ref.at[token, head.head, part * dim + head.columns]
            plt.store(place, block.astype(ref.dtype), mask=token < tokens)

        total = jnp.zeros((rows, dim), jnp.float32)
        for back in range(head.reach + 1):
            inputs = head.part(step.projections, part, offsets - back).astype(jnp.float32)
            total = multiply_add(inputs, weight(back), total)
        total = lax.cond(offsets.min() < head.reach, add_earlier_steps, lambda x: x, total)
        mixed = jnp.where(head.has(offsets), jax.nn.silu(total), 0.0)

        @pl.when(part < FIRST_VALUE)
        def _() -> None:
            scale = lax.select(part == QUERY, jnp.float32(dim**-0.5), jnp.float32(1))
            store(queries_and_keys, part, unit(mixed) * scale)

        @pl.when(part >= FIRST_VALUE)
        def _() -> None:
            store(values, part - FIRST_VALUE, mixed)

    dtype = step.projections.dtype
    out_type = [jax.ShapeDtypeStruct((tokens, heads, n * dim), dtype) for n in (FIRST_VALUE, group)]
    grid = heads * parts, pl.cdiv(tokens, rows)
    out_type.append(jax.ShapeDtypeStruct(lines.shape, lines.dtype))
    call = triton_call(kernel, out_type, name="delta_rule_convolution", grid=grid, aliases={0: 2})
    queries_and_keys, values, lines = call(lines, step, seqs)
    return Convolved(queries_and_keys, values), lines
