"""How the Hopper grouped matmul reads the experts' matrices: plain ones, or each kind of codes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Float

from atom_jax.kernels import triton_call
from atom_jax.kernels.linear import mosaic_unpack
from atom_jax.kernels.linear.mosaic_unpack import CHUNK, MXFP4_GROUP, MXFP4_SHRINK
from atom_jax.kernels.mosaic_call import (
    ROWS,
    WGMMA,
    Ref,
    Scalar,
    div,
    input_type,
    load_by_row,
    shared_tile,
)
from atom_jax.kernels.quantized import BITS, Matrix, Quantized

_STRIDE = 64  # the fewest inputs that a wgmma takes from a swizzled tile
_MOST_GROUPS = 128  # whose scales leave enough shared memory for the stages


def can_read(kernel: Matrix, dtype: DTypeLike) -> bool:
    """Whether `Weights` takes this matrix, beside inputs of this dtype."""
    inputs = kernel.shape[-1]
    if not isinstance(kernel, Quantized):
        return kernel.dtype == dtype and inputs % _STRIDE == 0
    if kernel.kind != "mxfp4":
        return mosaic_unpack.can_unpack(kernel)
    usual_groups = kernel.scales.shape[-1] * MXFP4_GROUP == inputs
    return dtype == jnp.bfloat16 and inputs % _STRIDE == 0 and usual_groups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """All the experts' outputs as the rows of one matrix, read `chunk` inputs at a time."""

    values: Ref  # or codes
    scales: Ref | None
    zeros: Ref | None
    scale_lines: Ref | None  # the scales again, 64 to a line, if they go through shared memory
    kind: str | None = dataclasses.field(metadata={"static": True})
    inputs: int = dataclasses.field(metadata={"static": True})
    chunk: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, kernel: Matrix, longest_chunk: int) -> "Weights":
        inputs = kernel.shape[-1]
        chunk = max(n for n in range(_STRIDE, longest_chunk + 1, _STRIDE) if inputs % n == 0)
        flat = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), kernel)
        if not isinstance(flat, Quantized):
            return cls(flat, None, None, None, None, inputs, chunk)
        chunk = chunk if flat.kind == "mxfp4" else CHUNK
        codes = mosaic_unpack.staged_codes(flat)
        # MXFP4 has so many scales that reading them from global memory would set the pace.
        is_staged = flat.kind == "mxfp4" and flat.scales.shape[1] <= _MOST_GROUPS
        lines = flat.scales.reshape(-1, ROWS) if is_staged else None
        return cls(codes, flat.scales, flat.zeros, lines, flat.kind, inputs, chunk)

    @property
    def row_bytes(self) -> int:
        """What one output takes in a stage."""
        return self.chunk * (BITS[self.kind] if self.kind else 16) // 8

    def buffer(self, stages: int, outputs: int) -> pl.MemoryRef:
        """Shared memory for that many stages."""
        if self.kind is None:
            return shared_tile((stages, outputs, self.chunk), self.values.dtype)
        if self.kind == "mxfp4":  # its chunks are of any size, and are read in parts
            return plgpu.SMEM((stages, outputs, self.row_bytes // 4), self.values.dtype)
        return mosaic_unpack.shared_codes(stages, outputs, self.row_bytes, self.values.dtype)

    def fetch(self, first: Scalar, step: Scalar, target: Ref, ready: Ref) -> None:
        """Start copying one chunk of the outputs from `first` on."""
        outputs, words = target.shape
        source = self.values.at[pl.ds(first, outputs), pl.ds(step * words, words)]
        plgpu.copy_gmem_to_smem(source, target, ready)

    @property
    def staged_scales(self) -> int:
        """How many of an output's scales wait in shared memory: all of them, or none."""
        return 0 if self.scale_lines is None else self.inputs // MXFP4_GROUP

    def fetch_scales(self, first: Scalar, target: Ref, ready: Ref) -> None:
        """Start copying all the scales of the strip from `first` on."""
        assert self.scale_lines is not None
        lines = pl.ds(div(first, ROWS) * self.staged_scales, self.staged_scales)
        plgpu.copy_gmem_to_smem(self.scale_lines.at[lines], target, ready)

    def staged_scaling(self, staged: Ref, step: Scalar) -> list[Float[Array, " 64"]]:
        """`scaling`, from what `fetch_scales` has brought."""
        count = self.chunk // MXFP4_GROUP
        first = lax.min(step * count, self.staged_scales - count)
        return _columns(staged, first, count)

    def scaling(self, first: Scalar, step: Scalar) -> list[Float[Array, " 64"]]:
        """A strip's scales for a step, and then its zero points. A step past the end is allowed."""
        if self.scales is None:
            return []
        group_size, strip = self.inputs // self.scales.shape[1], pl.ds(first, ROWS)
        group = div(lax.min(step * self.chunk, self.inputs - self.chunk), group_size)
        return [
            load_by_row(ref.at[strip, group + later])
            for ref in (self.scales, self.zeros)
            if ref is not None
            for later in range(pl.cdiv(self.chunk, group_size))
        ]

    def operands(
        self, staged: Ref, scaling: list[Array], dtype: DTypeLike
    ) -> Iterator[tuple[slice, Ref | Float[Array, "64 columns"]]]:
        """The left operands of a staged strip, each with its columns of the chunk."""
        if self.kind is None:
            yield slice(None), staged
        elif self.kind != "mxfp4":
            yield slice(None), mosaic_unpack.strip_values(staged, dtype, *scaling)
        else:
            for at in range(self.chunk // _STRIDE):
                words, scales = staged.at[:, 8 * at : 8 * at + 8], scaling[2 * at : 2 * at + 2]
                columns = slice(at * _STRIDE, (at + 1) * _STRIDE)
                yield columns, mosaic_unpack.mxfp4_values(words, scales)

    def restored(self, total: Float[Array, "64 pairs"]) -> Float[Array, "64 pairs"]:
        """A sum of products of the `operands`, at its true size."""
        return total * MXFP4_SHRINK if self.kind == "mxfp4" else total


def _columns(lines: Ref, first: Scalar, count: int) -> list[Float[Array, " 64"]]:
    """Load columns of a matrix of 64 rows that lies in lines of 64. Pallas cannot reshape them."""
    shape = ROWS, lines.shape[0]
    if triton_call.interpreted():
        return [lines[...].reshape(shape)[:, first + later] for later in range(count)]
    column = plgpu.ShapeDtypeStruct((ROWS,), lines.dtype, layout=WGMMA.reduce(1))

    @plgpu.inline_mgpu(
        arg_types=(input_type(), plgpu.Layout.WG_SPLAT(())), return_type=[column] * count
    )
    def load(_: Any, lines: Any, first: Any) -> Any:
        matrix, layout = mgpu.memref_reshape(lines, shape), mgpu.WGMMA_ROW_LAYOUT
        indices = ((first + later).registers.item() for later in range(count))
        places = (arith.index_cast(ir.IndexType.get(), index) for index in indices)
        views = (mgpu.memref_slice(matrix, (slice(None), place)) for place in places)
        return [mgpu.FragmentedArray.load_untiled(v, layout=layout, optimized=False) for v in views]

    return load(lines, first)
