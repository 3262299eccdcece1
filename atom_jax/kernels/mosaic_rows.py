"""What the Hopper kernels for a few rows share: turning a result round, and a cluster's exchange.

A wgmma is 64 high but may be only 8 wide. So these kernels make the weights, or the keys, its left
operand, and get a result with a column for each row of the batch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float

from atom_jax.kernels.mosaic_call import Ref, Scalar

FEWEST = 8  # columns of a wgmma
MOST_SPLITS = 8  # the largest cluster that every Hopper GPU has
_SPLIT = "split"  # the name of a cluster's axis
_RELEASE = "fence.release.sync_restrict::shared::cta.cluster;"
_ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"


def row_layout(columns: int) -> Any:
    """Registers for `[8 m, columns n]`. Half a warp holds a row, which makes its sums cheap.

    `columns` is 32, or 16, for which two threads hold each pair of numbers.
    """
    tiling = plgpu.Tiling(((FEWEST, columns), (2, columns), (2,)))
    lanes = (-3, -2) if columns == 32 else (-3, -2, plgpu.Replicated(2))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=lanes, vector_dim=-1)


BY_ROW = row_layout(32)


def load_rows(ref: Ref) -> Float[Array, "rows size"]:
    return plgpu.load(ref, layout=BY_ROW, optimized=False)


def load_vector(ref: Ref) -> Float[Array, " size"]:
    """Load a number for each column, as float32."""
    return plgpu.load(ref, layout=BY_ROW.reduce(0), optimized=False).astype(jnp.float32)


def along_columns(vector: Float[Array, " size"], rows: int) -> Float[Array, "rows size"]:
    """A number for each column, broadcast to that many rows."""
    return lax.broadcast_in_dim(vector, (rows, len(vector)), [1])


def cluster_of(splits: int) -> dict[str, Any]:
    """The launch options for clusters of that many blocks, which split a sum."""
    return {"cluster": (splits,), "cluster_names": (_SPLIT,)} if splits > 1 else {}


def split_index(splits: int) -> Scalar:
    """This block's place in its cluster."""
    return lax.axis_index(_SPLIT) if splits > 1 else jnp.int32(0)


def _fence(instruction: str) -> None:
    """Have each thread run a fence that Pallas has no name for, and wait for the other threads."""

    @plgpu.inline_mgpu()
    def fence(_context: object) -> None:
        llvm.inline_asm(None, [], instruction, "~{memory}", has_side_effects=True)
        mgpu.warpgroup_barrier()

    fence()


class Partials(NamedTuple):
    """A block's partial result, in shared memory that its whole cluster can read.

    The cluster's first blocks each *own* a share of the rows, and finish those.
    """

    shares: tuple[Ref, ...]  # by owner; Mosaic cannot read a slice of a peer's memory
    barriers: tuple[Ref, ...]  # all have written; all have read

    @classmethod
    def buffers(cls, rows: int, width: int, splits: int, owners: int) -> "Partials":
        transforms = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
        share = plgpu.SMEM((rows // owners, width), jnp.float32, transforms=transforms)
        barriers = (plgpu.ClusterBarrier(collective_axes=(_SPLIT,)),) * 2 if splits > 1 else ()
        return cls((share,) * owners, barriers)

    def write_turned(self, result: Float[Array, "width rows"]) -> None:
        """Store a wgmma's result, turned round."""
        owned = result.shape[1] // len(self.shares)
        for owner, share in enumerate(self.shares):
            part = result[:, owner * owned : (owner + 1) * owned]
            share.transpose((1, 0))[...] = plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED)

    def combine(self, finish: Callable[[list[Array]], None], splits: int) -> None:
        """In each owner, call `finish` with its share of every block's result."""
        if splits == 1:
            finish([load_rows(self.shares[0])])
            return
        written, read = self.barriers
        # The barrier orders no memory between blocks. Without fences, peers read stale sums.
        _fence(_RELEASE)
        plgpu.barrier_arrive(written)
        plgpu.barrier_wait(written)
        _fence(_ACQUIRE)

        def gather(share: Ref) -> None:
            finish([load_rows(plgpu.cluster_ref(share, {_SPLIT: peer})) for peer in range(splits)])

        for owner, share in enumerate(self.shares):
            pl.when(split_index(splits) == owner)(functools.partial(gather, share))
        plgpu.barrier_arrive(read)
        plgpu.barrier_wait(read)  # a block's memory goes when it ends
