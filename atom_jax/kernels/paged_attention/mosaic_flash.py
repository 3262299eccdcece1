"""The prefill kernel's inner loop: one warpgroup's queries against one sequence.

A tile's softmax runs while the tensor cores weigh the values of the tile before.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import (
    ROWS,
    WGMMA,
    Ref,
    Scalar,
    iota,
    rem,
)
from atom_jax.kernels.paged_attention import mosaic_parts as parts
from atom_jax.kernels.paged_attention.alibi import alibi_bias
from atom_jax.kernels.paged_attention.mosaic_parts import Softmax

_Carry = tuple[Softmax, Array | None]  # with the weights that the last tile's values must get


class Stream(NamedTuple):
    """Keys or values on their way through shared memory. Each field has an entry for each stage."""

    tiles: Ref
    ready: Ref
    used: Ref


class Segment(NamedTuple):
    """The part of a sequence in an item. Rows count from the item's first token."""

    first_row: Scalar
    end_row: Scalar
    position: Scalar  # of row 0, were it in this sequence
    first_tile: Scalar
    end_tile: Scalar
    page_start: Scalar
    length: Scalar


class Flash(NamedTuple):
    queries: Ref
    keys: Stream
    values: Stream
    cleared: Ref  # a barrier for all the warpgroups that attend
    warpgroup: Scalar
    segment: Segment
    offset: Scalar  # from a tile's index to its place among all that the block fetches
    scale: float
    window: int | None
    slope: Float[Array, ""] | None  # ALiBi's

    def run(self) -> Float[Array, "rows head_dim"]:
        first, end = self.segment.first_tile, self.segment.end_tile
        carry = self._visit(first, (Softmax.empty(self.queries.shape[-1]), None))
        state, probs = lax.fori_loop(first + 1, end, self._visit, carry)
        stage = self._stage(end - 1)
        values = self.values.tiles.at[stage]
        self._clear_stale(values, end - 1)
        weigh = pl.run_state(lambda total: plgpu.wgmma(total, probs, values))
        state = state._replace(total=weigh(plgpu.ACC.init(state.total)))
        plgpu.barrier_arrive(self.values.used.at[stage])
        return state.result()

    def _stage(self, index: Scalar) -> Scalar:
        return rem(index + self.offset, self.keys.tiles.shape[0])

    def _clear_stale(self, tile: Ref, index: Scalar) -> None:
        live = self.segment.length - index * tile.shape[0]

        @pl.when(live < tile.shape[0])
        def _() -> None:
            pl.when(self.warpgroup == 0)(lambda: parts.zero_stale(tile, live))
            plgpu.barrier_arrive(self.cleared)
            plgpu.barrier_wait(self.cleared)

    def _mask(self, index: Scalar) -> Float[Array, "rows tile"]:
        """What the scores start from. Masking them afterwards would spill registers."""
        tile, window = self.keys.tiles.shape[1], self.window
        lead = self.segment.position + self.warpgroup * ROWS - index * tile

        def edge() -> Array:
            behind = iota((ROWS, tile), 0) + lead - iota((ROWS, tile), 1)
            visible = (behind >= 0) & (behind < window) if window else behind >= 0
            return jnp.where(visible, 0.0 if self.slope is None else inside(), -jnp.inf)

        def inside() -> Array:
            if self.slope is not None:
                seen = index * tile + iota((ROWS, tile), 1)
                return alibi_bias(jnp.full(seen.shape, self.slope), seen)
            return plgpu.layout_cast(jnp.zeros((ROWS, tile), jnp.float32), WGMMA)

        at_edge = (lead < tile - 1) | (lead + ROWS > window) if window else lead < tile - 1
        return lax.cond(at_edge, edge, inside)

    def _visit(self, index: Scalar, carry: _Carry) -> _Carry:
        (state, probs), stage, before = carry, self._stage(index), self._stage(index - 1)
        keys, weighs = self.keys.tiles.at[stage], probs is not None

        def multiply(refs: tuple) -> None:
            scores, total, results = refs
            plgpu.wgmma(scores, self.queries, keys.transpose((1, 0)))
            if weighs:
                plgpu.wgmma(total, probs, self.values.tiles.at[before])
            scores = plgpu.wgmma_accumulator_load(scores, wait_n=int(weighs))
            plgpu.barrier_arrive(self.keys.used.at[stage])
            counted, weights = state.take(scores, self.scale)
            done = lax.optimization_barrier((counted.peak, counted.weight, weights))
            for ref, value in zip(results, done, strict=True):
                ref[...] = value
            # Here, it keeps the compiler from waiting for `total` before the softmax.
            plgpu.barrier_wait(self.values.ready.at[stage])

        plgpu.barrier_wait(self.keys.ready.at[stage])
        self._clear_stale(keys, index)
        mask, total = self._mask(index), plgpu.ACC.init(state.total) if weighs else None
        _, total, (peak, weight, weights) = pl.run_state(multiply)(
            (plgpu.ACC.init(mask), total, (state.peak, state.weight, mask))
        )
        after = Softmax(state.total, peak, weight)
        if weighs:
            plgpu.barrier_arrive(self.values.used.at[before])
            after = after.rescaled(total, state.peak)
        return after, weights.astype(keys.dtype)
