"""The prefill kernel's inner loop: one consumer warpgroup's queries against one sequence.

As in FlashAttention-3, a tile's softmax runs while the tensor cores weigh the tile before's values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import ROWS, WGMMA, Ref, Scalar, iota, rem
from atom_jax.kernels.paged_attention.alibi import alibi_bias
from atom_jax.kernels.paged_attention.mosaic_parts import LiveRows, Softmax
from atom_jax.kernels.paged_attention.partials import sink_score
from atom_jax.kernels.paged_attention.variant import AttentionVariant

_Carry = tuple[Softmax, Array | None]  # with the weights that the last tile's values must get


class Pipeline(NamedTuple):
    """Keys or values on their way through shared memory. Each field has an entry for each stage."""

    tiles: Ref
    ready: Ref  # the producer's signal that a tile has arrived
    used: Ref  # the consumers' signal that it may be overwritten


class Segment(NamedTuple):
    """The part of a sequence that lies in a work item. Rows count from the item's first token."""

    first_row: Scalar  # of the sequence's first query, which may lie in an earlier item
    end_row: Scalar
    position: Scalar  # of row 0, were it in this sequence
    first_tile: Scalar
    end_tile: Scalar
    page_start: Scalar
    length: Scalar


class Flash(NamedTuple):
    """Flash attention of one warpgroup's 64 queries, all of one head, over a segment's tiles."""

    queries: Ref
    keys: Pipeline
    values: Pipeline
    cleared: Ref  # a barrier for all the consumers
    warpgroup: Scalar
    first_row: Scalar  # of its queries, in the work item
    columns: pl.Slice  # of the values that it weighs
    segment: Segment
    tile_offset: Scalar  # from a tile's index to its place among all that the worker fetches
    variant: AttentionVariant  # with this head's slope and sink, as scalars

    def run(self) -> Float[Array, "rows head_dim"]:
        first, end = self.segment.first_tile, self.segment.end_tile
        sink = None if self.variant.sinks is None else sink_score(self.variant.sinks)
        carry = self._attend_tile(first, (Softmax.initial(self.columns.size, sink), None))
        if self.variant.window:
            first_values = self.values.tiles.at[self._stage(first)]
            self._clear_stale(first_values, first, is_first=True)
        state, probs = lax.fori_loop(first + 1, end, self._attend_tile, carry)

        stage = self._stage(end - 1)
        values = self.values.tiles.at[stage]
        self._clear_stale(values, end - 1, is_first=False)
        weigh = pl.run_state(lambda acc: plgpu.wgmma(acc, probs, values.at[:, self.columns]))
        state = state._replace(acc=weigh(plgpu.ACC.init(state.acc)))
        plgpu.barrier_arrive(self.values.used.at[stage])
        return state.result()

    def _stage(self, index: Scalar) -> Scalar:
        return rem(index + self.tile_offset, self.keys.tiles.shape[0])

    def _clear_stale(self, tile: Ref, index: Scalar, is_first: bool) -> None:
        """Zero a tile's rows past the context and, in the first tile, those behind every window."""
        segment, window, start = self.segment, self.variant.window, index * tile.shape[0]
        live = LiveRows(end=segment.length - start)
        if window and is_first:
            live = live._replace(first=segment.position + segment.first_row - window + 1 - start)

        @pl.when(live.leave_out_some(tile.shape[0]))
        def _() -> None:
            pl.when(self.warpgroup == 0)(lambda: live.zero_the_rest(tile))
            plgpu.barrier_arrive(self.cleared)
            plgpu.barrier_wait(self.cleared)

    def _mask(self, index: Scalar) -> Float[Array, "rows tile"]:
        """The mask and ALiBi's bias, which the scores start from. Adding them later would spill."""
        tile, window, slope = self.keys.tiles.shape[1], self.variant.window, self.variant.slopes
        # How far the warpgroup's first query is ahead of the tile's first key.
        lead = self.segment.position + self.first_row - index * tile

        def masked() -> Array:
            distance = iota((ROWS, tile), 0) + lead - iota((ROWS, tile), 1)
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            return jnp.where(visible, 0.0 if slope is None else unmasked(), -jnp.inf)

        def unmasked() -> Array:
            if slope is not None:
                positions = index * tile + iota((ROWS, tile), 1)
                return alibi_bias(jnp.full(positions.shape, slope), positions)
            return plgpu.layout_cast(jnp.zeros((ROWS, tile), jnp.float32), WGMMA)

        at_edge = (lead < tile - 1) | (lead + ROWS > window) if window else lead < tile - 1
        return lax.cond(at_edge, masked, unmasked)

    def _attend_tile(self, index: Scalar, carry: _Carry) -> _Carry:
        """Score tile `index`, and meanwhile add the values of the tile before, if there is one."""
        state, earlier_probs = carry
        stage, earlier_stage = self._stage(index), self._stage(index - 1)
        keys, is_first = self.keys.tiles.at[stage], earlier_probs is None

        def multiply(refs: tuple[Ref, Ref, tuple[Ref, ...]]) -> None:
            products, acc, results = refs
            plgpu.wgmma(products, self.queries, keys.transpose((1, 0)))
            if not is_first:
                plgpu.wgmma(
                    acc, earlier_probs, self.values.tiles.at[earlier_stage, :, self.columns]
                )
            scores = plgpu.wgmma_accumulator_load(products, wait_n=0 if is_first else 1)
            plgpu.barrier_arrive(self.keys.used.at[stage])
            if self.variant.soft_cap:  # the mask is in the scores already, and tanh would undo it
                scores = jnp.where(scores == -jnp.inf, scores, self.variant.capped(scores))
            counted, probs = state.update(scores, self.variant.multiplier)
            done = lax.optimization_barrier((counted.row_max, counted.row_sum, probs))
            for ref, value in zip(results, done, strict=True):
                ref[...] = value
            # Here, it keeps the compiler from waiting for `acc` before the softmax.
            plgpu.barrier_wait(self.values.ready.at[stage])

        plgpu.barrier_wait(self.keys.ready.at[stage])
        self._clear_stale(keys, index, is_first)
        mask = self._mask(index)
        acc = None if is_first else plgpu.ACC.init(state.acc)
        _, acc, (row_max, row_sum, probs) = pl.run_state(multiply)(
            (plgpu.ACC.init(mask), acc, (state.row_max, state.row_sum, mask))
        )
        after = Softmax(state.acc, row_max, row_sum)
        if not is_first:
            plgpu.barrier_arrive(self.values.used.at[earlier_stage])
            after = after.rescaled(acc, state.row_max)
        return after, probs.astype(keys.dtype)
