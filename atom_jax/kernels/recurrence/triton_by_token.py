"""The delta rule as it is written, for the few tokens a sequence of speculative decoding.

A program takes one value head of one sequence. A memory has a row for each value channel, and rows
do not affect each other. So a program holds few at a time, which leaves room for other programs.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_convolution import Convolved
from atom_jax.kernels.recurrence.triton_head import KEY, QUERY, Head, Memory, Step, Tiles
from atom_jax.kernels.recurrence.triton_launch import for_each_value_head
from atom_jax.kernels.triton_call import Ref, barrier, multiply_add


def advance(
    step: Step, convolved: Convolved, lines: Lines, commit: bool, tiles: Tiles
) -> tuple[Outputs, Lines]:
    """The values, with outputs in place of the runs' own. Only `commit` changes a state."""
    dim = step.rule.key_dim
    rows, warps = tiles.rows_and_warps(len(step.runs.starts), dim)

    def kernel(head: Head, value_head: Array, queries_and_keys: Ref, values: Ref) -> None:
        def take_rows(turn: Array, _: None) -> None:
            channels = value_head * dim + turn * rows + jnp.arange(rows)[:, None]

            def take_token(offset: Array, memory: Memory) -> Memory:
                offsets = jnp.full((1, 1), offset)
                q, k = (head.part(queries_and_keys, part, offsets) for part in (QUERY, KEY))
                beta, log_decay = head.rates(value_head, offset)
                value = values.at[head.start + offset, head.head, channels]
                memory *= jnp.exp(log_decay)
                correction = beta * (value[...] - (memory * k).sum(1)[:, None])
                memory = multiply_add(correction, k.astype(jnp.float32), memory)
                value[...] = (memory * q).sum(1)[:, None].astype(values.dtype)
                return memory

            memory = lax.fori_loop(0, head.count, take_token, head.memory(channels))
            if commit:
                head.store_memory(channels, memory)

        def gate_token(offset: Array, _: None) -> None:
            offsets = jnp.full((1, 1), offset)
            read = head.part(values, value_head, offsets).astype(jnp.float32)
            head.store_outputs(values, value_head, offsets, read, head.gates(value_head, offsets))

        @pl.when(head.count >= 0)
        def _() -> None:
            lax.fori_loop(0, dim // rows, take_rows, None)
            barrier()  # the norm reads what other warps have stored
            lax.fori_loop(0, head.count, gate_token, None)
            if commit:
                pl.when(value_head == 0)(head.store_recent)

    return for_each_value_head(kernel, "delta_rule", step, convolved, lines, warps)
