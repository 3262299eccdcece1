"""The delta rule for one token a sequence, which reads each memory and seldom writes it.

A decode is bound by the memories' bytes. So a token's update, a key and a correction, is
*deferred*: it is kept beside the memory, in the slot for its position, and later tokens add its
effect themselves. The token that fills the last slot applies them all.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from atom_jax.kernels.recurrence.delta_rule import SLOTS
from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_convolution import Convolved
from atom_jax.kernels.recurrence.triton_deferred import Deferred
from atom_jax.kernels.recurrence.triton_head import KEY, QUERY, Head, Step, Tiles
from atom_jax.kernels.recurrence.triton_launch import for_each_value_head
from atom_jax.kernels.triton_call import Ref, barrier

Row = Float[Array, "1 dim"]


def advance(step: Step, convolved: Convolved, lines: Lines, tiles: Tiles) -> tuple[Outputs, Lines]:
    """The values, with outputs in place of the runs' own; and the runs' new states."""
    dim = step.rule.key_dim
    rows, warps = tiles.rows_and_warps(len(step.runs.starts), dim)
    turns = dim // rows

    def kernel(head: Head, value_head: Array, queries_and_keys: Ref, values: Ref) -> None:
        deferred, only = Deferred(head, value_head), jnp.zeros((1, 1), jnp.int32)
        slot = deferred.count

        def times_memory(*vectors: Row) -> list[Row]:
            """Each one's product with the stored memory."""

            def take_rows(turn: Array, products: list[Array]) -> list[Array]:
                memory = head.memory(value_head * dim + turn * rows + jnp.arange(rows)[:, None])
                is_ours = jnp.arange(turns)[:, None] == turn
                pairs = zip(vectors, products, strict=True)
                return [jnp.where(is_ours, (memory * x).sum(1)[None], rest) for x, rest in pairs]

            empty = [jnp.zeros((turns, rows), jnp.float32) for _ in vectors]
            return [each.reshape(1, dim) for each in lax.fori_loop(0, turns, take_rows, empty)]

        def apply_updates(turn: Array, _: None) -> None:
            in_head = turn * rows + jnp.arange(rows)
            memory = deferred.memory(in_head, slot + 1)
            head.store_memory(value_head * dim + in_head[:, None], memory)

        @pl.when(head.count > 0)
        def _() -> None:
            q, k = (head.part(queries_and_keys, part, only) for part in (QUERY, KEY))
            q, k = q.astype(jnp.float32), k.astype(jnp.float32)
            v = head.part(values, value_head, only)
            beta, log_decay = head.rates(value_head, jnp.int32(0))
            gates = head.gates(value_head, only)
            keys, corrections, since = deferred.updates()
            elapsed = deferred.elapsed(slot - 1) + log_decay

            def with_updates(x: Row, stored: Row) -> Row:
                """The product of `x` with the memory as it is after this token's decay."""
                weights = jnp.exp(elapsed - since) * (keys * x).sum(1)[:, None]
                return jnp.exp(elapsed) * stored + (weights * corrections).sum(0)[None]

            by_query, by_key = times_memory(q, k)
            correction = beta * (v - with_updates(k, by_key))
            read = with_updates(q, by_query) + (q * k).sum() * correction
            head.store_outputs(values, value_head, only, read, gates)
            deferred.add(k, correction, elapsed)

            @pl.when((slot == SLOTS - 1) | ~head.has_state)
            def _() -> None:
                barrier()  # so that all warps see this token's update
                lax.fori_loop(0, turns, apply_updates, None)
                deferred.clear()

    return for_each_value_head(kernel, "delta_rule_decode", step, convolved, lines, warps)
