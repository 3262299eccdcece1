"""The delta rule as it is written, for sequences of few tokens: all of the layer in one kernel.

A program takes one key head of one sequence. It holds one memory at a time, in registers.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool

from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_head import FIRST_VALUE, Head, Memory, Step
from atom_jax.kernels.triton_call import Ref, load, own_rows, triton_call

_BLANKS_AT_ONCE = 32


def advance(
    step: Step, lines: Lines, is_blank: Bool[Array, " tokens"], commit: bool, warps: int
) -> tuple[Outputs, Lines]:
    """The outputs of the step's runs, and zeros for blank tokens. Only `commit` changes a state."""
    (tokens, heads, group, dim), seqs = step.sizes, len(step.runs.starts)
    blanks = min(pl.next_power_of_2(pl.cdiv(tokens, seqs)), _BLANKS_AT_ONCE)

    def kernel(_lines: Ref, step: Step, is_blank: Ref, out: Ref, lines: Ref) -> None:
        seq, head = own_rows(1, axis=1).sum(), Head(step, lines, pl.program_id(1), pl.program_id(0))

        def take_value_head(value_head: Array, _: None) -> None:
            def take_token(offset: Array, memory: Memory) -> Memory:
                offsets = jnp.full((1, 1), offset)
                q, k = (row.reshape(dim)[:, None] for row in head.queries_and_keys(offsets))
                v = head.mixed(FIRST_VALUE + value_head, offsets)
                beta, log_decay = head.rates(value_head, offsets)
                memory *= jnp.exp(log_decay)
                memory += k * (beta * (v - (k * memory).sum(0)[None]))
                head.store_outputs(out, value_head, offsets, (q * memory).sum(0)[None])
                return memory

            memory = lax.fori_loop(0, head.count, take_token, head.memory(value_head))
            if commit:
                head.store_memory(value_head, memory)

        def clear_blanks(turn: Array, _: None) -> None:
            token = ((turn * seqs + seq) * blanks + jnp.arange(blanks))[:, None]
            wanted = load(is_blank.at[token], token < tokens) > 0
            for value_head in range(group):
                place = out.at[token, head.head, value_head * dim + head.columns]
                plt.store(place, jnp.zeros((blanks, dim), out.dtype), mask=wanted)

        @pl.when(head.count >= 0)
        def _() -> None:
            lax.fori_loop(0, group, take_value_head, None)
            if commit:
                head.store_recent()

        lax.fori_loop(0, pl.cdiv(tokens, seqs * blanks), clear_blanks, None)

    outputs = jax.ShapeDtypeStruct((tokens, heads, group * dim), step.projections.dtype)
    return triton_call(
        kernel,
        [outputs, jax.ShapeDtypeStruct(lines.shape, lines.dtype)],
        name="delta_rule",
        grid=(heads, seqs),
        warps=warps,
        aliases={0: 1},
    )(lines, step, is_blank.astype(jnp.int32))
