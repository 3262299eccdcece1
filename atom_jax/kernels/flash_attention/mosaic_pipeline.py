"""What the two kernels of the backward pass share: 64 rows that stay, and tiles that pass by.

A producer warpgroup fetches the tiles. Each consumer holds its own rows of two matrices, and
multiplies them by each tile's two: for the scores, and for their gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import ROWS, SHARED_BYTES, Ref, Scalar, rem, shared_tile

T = TypeVar("T")
Products = Float[Array, "64 64"]

_MOST_STAGES = 4


class Pipeline(NamedTuple):
    """A block's shared memory and barriers."""

    own: tuple[Ref, Ref]  # by consumer; afterwards, the results
    own_ready: Ref
    tiles: tuple[Ref, ...]  # by stage: the two matrices, and then any numbers for their rows
    ready: Ref
    used: Ref

    @classmethod
    def buffers(cls, consumers: int, head_dim: int, dtype: DTypeLike, vectors: int) -> "Pipeline":
        stages = min(SHARED_BYTES // (4 * ROWS * head_dim) - consumers, _MOST_STAGES)
        own, tile = (shared_tile((n, ROWS, head_dim), dtype) for n in (consumers, stages))
        return cls(
            own=(own, own),
            own_ready=plgpu.Barrier(num_arrivals=2, num_barriers=consumers),
            tiles=(tile, tile, *[plgpu.SMEM((stages, ROWS), jnp.float32)] * vectors),
            ready=plgpu.Barrier(num_arrivals=2 + vectors, num_barriers=stages),
            used=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def _stages(self) -> int:
        return self.tiles[0].shape[0]

    def run(
        self,
        steps: Scalar,
        tile_sources: Callable[[Scalar], Sequence[Ref]],
        own_sources: Sequence[Ref],
        consume: Callable[[], None],
    ) -> None:
        """Fetch each step's tile. Meanwhile, each consumer fetches its rows and calls `consume`."""
        warpgroup, consumers = lax.axis_index("warpgroup"), self.own[0].shape[0]

        def as_producer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, steps)
            def _(step: Scalar) -> None:
                stage = rem(step, self._stages)
                plgpu.barrier_wait(self.used.at[stage])
                for source, target in zip(tile_sources(step), self.tiles, strict=True):
                    plgpu.copy_gmem_to_smem(source, target.at[stage], self.ready.at[stage])

            pl.loop(0, self._stages)(lambda stage: plgpu.barrier_wait(self.used.at[stage]))

        def as_consumer() -> None:
            if consumers > 1:
                plgpu.set_max_registers(232, action="increase")
            pl.loop(0, self._stages)(lambda stage: plgpu.barrier_arrive(self.used.at[stage]))
            for source, target in zip(own_sources, self.own, strict=True):
                plgpu.copy_gmem_to_smem(source, target.at[warpgroup], self.own_ready.at[warpgroup])
            plgpu.barrier_wait(self.own_ready.at[warpgroup])
            consume()

        lax.cond(warpgroup < consumers, as_consumer, as_producer)

    def for_tiles(
        self, steps: Scalar, take: Callable[[Scalar, list[Ref], Products, Products, T], T], first: T
    ) -> T:
        """In a consumer: fold `take` over each step, its tile, and that tile's two products."""
        warpgroup = lax.axis_index("warpgroup")

        def next_tile(step: Scalar, carry: T) -> T:
            stage = rem(step, self._stages)
            tile = [each.at[stage] for each in self.tiles]

            def multiply(*products: Ref) -> list[Products]:
                for product, ours, theirs in zip(products, self.own, tile, strict=False):
                    plgpu.wgmma(product, ours.at[warpgroup], theirs.transpose((1, 0)))
                return [product[...] for product in products]

            plgpu.barrier_wait(self.ready.at[stage])
            products: Any = pl.run_scoped(multiply, *[plgpu.ACC((ROWS, ROWS), jnp.float32)] * 2)
            carry = take(step, tile, products[0], products[1], carry)
            plgpu.barrier_arrive(self.used.at[stage])
            return carry

        return lax.fori_loop(0, steps, next_tile, first)

    def store(self, results: Sequence[Array], targets: Sequence[Ref]) -> None:
        """In a consumer: write results out, by way of its own rows' memory."""
        for result, own, target in zip(results, self.own, targets, strict=False):
            staged = own.at[lax.axis_index("warpgroup"), :, : result.shape[1]]
            staged[...] = result.astype(own.dtype)
            plgpu.commit_smem()
            height = ROWS if result.shape[1] == own.shape[2] else 8  # a copy's source is contiguous
            for rows in (pl.ds(first, height) for first in range(0, ROWS, height)):
                plgpu.copy_smem_to_gmem(staged.at[rows], target.at[rows])
        plgpu.wait_smem_to_gmem(0)
