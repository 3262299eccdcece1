"""FP8 pages on Hopper. The tensor cores take FP8 on both sides or neither, so tiles are widened."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from atom_jax.kernels.mosaic_call import Ref, Scalar, rem
from atom_jax.kernels.paged_attention.layout import FP8, WIDE_HEAD, WIDENED
from atom_jax.kernels.paged_attention.mosaic_flash import Pipeline
from atom_jax.kernels.paged_attention.mosaic_parts import slices


def widen(source: Ref, target: Ref, few_registers: bool) -> None:
    """Widen an FP8 tile into the shared memory where the tensor cores read it."""
    # A thread takes 8 adjacent numbers, and a warp's loads and stores each touch every bank once.
    width = math.gcd(source.shape[1], 128)
    height = 32 * 8 // width
    tiling = plgpu.Tiling(((4 * height, width), (height, width), (8,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    few_rows = max(16 if source.shape[1] > WIDE_HEAD else 32, 4 * height)
    for rows in slices(source.shape[0], few_rows if few_registers else source.shape[0]):
        numbers = plgpu.load(source.at[rows], layout=layout).astype(WIDENED)
        target[rows] = numbers.astype(target.dtype)
    plgpu.commit_smem()


class Staging(NamedTuple):
    """Where the prefill kernel's FP8 keys and values wait to be widened: one tile of each."""

    tiles: Ref
    ready: Ref

    @classmethod
    def allocate(cls, tile: int, head_dim: int, subpages: int) -> "Staging":
        ready = plgpu.Barrier(num_arrivals=subpages, num_barriers=2)
        return cls(plgpu.SMEM((2, tile, head_dim), FP8), ready)

    def pass_on(self, half: int, pipeline: Pipeline, fetched: Scalar) -> None:
        """Widen the last of the `fetched` tiles into the pipeline, making room for the next."""

        @pl.when(fetched > 0)
        def _() -> None:
            stage = rem(fetched - 1, pipeline.tiles.shape[0])
            plgpu.barrier_wait(self.ready.at[half])
            plgpu.barrier_wait(pipeline.used.at[stage])
            widen(self.tiles.at[half], pipeline.tiles.at[stage], few_registers=True)
            plgpu.barrier_arrive(pipeline.ready.at[stage])
