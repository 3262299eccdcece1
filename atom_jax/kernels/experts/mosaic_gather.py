"""Moving scattered rows between global and shared memory, which Hopper's TMA cannot do.

Eight threads take a row, 16 bytes each, and find its place in the swizzled tile themselves.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector
from jaxtyping import Array, Int

from atom_jax.kernels import triton_call
from atom_jax.kernels.mosaic_call import Ref, Scalar, input_type

RowIds = Int[Array, " height"]  # of rows in global memory; those past its end are left out

ROWS_AT_ONCE = 16
_BY_EIGHT_THREADS = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS_AT_ONCE,), (4,), (1,))),
    warp_dims=(-3,),
    lane_dims=(-2, plgpu.Replicated(8)),
    vector_dim=-1,
)
_SWIZZLED = plgpu.RefType((plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))
_READ = "@inside cp.async.cg.shared.global [$0], [$1], 16;"
_WRITE = (
    ".reg .b32 x<4>; ld.shared.v4.b32 {x0, x1, x2, x3}, [$0];"
    "@inside st.global.v4.b32 [$1], {x0, x1, x2, x3};"
)


def load_row_ids(ref: Ref) -> RowIds:
    """Load row ids into the threads that will move those rows."""
    return plgpu.load(ref, layout=_BY_EIGHT_THREADS, optimized=False)


def start_gather(source: Ref, rows: RowIds, column: Scalar, tile: Ref) -> None:
    """Start `tile[...] = source[rows, column : column + width]`. `wait_for_gathers` ends it."""
    if triton_call.interpreted():
        tile[...] = source[:, pl.ds(column, tile.shape[1])].at[rows].get(mode="clip")
        return
    _move(_READ, source, rows, column, tile)


def wait_for_gathers(in_flight: int) -> None:
    """Wait for all gathers but the last few, and show their rows to the tensor cores."""

    @plgpu.inline_mgpu()
    def wait(_context: object) -> None:
        nvvm.cp_async_wait_group(in_flight)

    if not triton_call.interpreted():
        wait()
    plgpu.commit_smem()


def scatter(tile: Ref, target: Ref, rows: RowIds, column: Scalar) -> None:
    """`target[rows, column : column + width] = tile[...]`."""
    if not triton_call.interpreted():
        _move(_WRITE, target, rows, column, tile)
        return
    values = tile[...]

    @pl.loop(0, len(rows))
    def _(row: Scalar) -> None:
        @pl.when(rows[row] < target.shape[0])
        def _() -> None:
            target[rows[row], pl.ds(column, tile.shape[1])] = values[row]


def _move(instruction: str, matrix: Ref, rows: RowIds, column: Scalar, tile: Ref) -> None:
    """Run the instruction for each 16 bytes, with their address in the tile and in the matrix."""
    (count, row_size), blocks = matrix.shape, tile.shape[1] // 64
    code = f"{{ .reg .pred inside; setp.lt.u32 inside, $2, {count}; {instruction} }}"
    matrix_type = input_type() if instruction == _READ else plgpu.RefType()

    @plgpu.inline_mgpu(
        arg_types=(matrix_type, _BY_EIGHT_THREADS, plgpu.Layout.WG_SPLAT(()), _SWIZZLED)
    )
    def move(_: Any, matrix: Any, rows: Any, column: Any, tile: Any) -> None:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))

        def number(value: Any, dtype: Any = i32) -> Any:
            """An MLIR integer with Python's operators."""
            value = value if value.type == dtype else arith.extui(dtype, value)
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        thread = number(mgpu.thread_idx())
        piece, line, upper = thread % 8, thread // 8 % 8, thread // 64 % 2
        in_tile = number(llvm.ptrtoint(i32, mgpu.utils.memref_ptr(tile)))
        in_tile += upper * (blocks * 1024) + line * 128 + (piece ^ line) * 16
        in_row = number(column.registers.item()) * 2 + piece * 16
        in_matrix = number(llvm.ptrtoint(i64, mgpu.utils.memref_ptr(matrix)), i64)
        in_matrix += number(in_row.registers.item(), i64)

        if instruction == _WRITE:
            mgpu.warpgroup_barrier()
        for turn, register in enumerate(rows.registers.flat):
            row = vector.extract(register, [], [0])
            start = in_matrix + number(row, i64) * (2 * row_size)
            for block in range(blocks):
                places = in_tile + (2 * turn * blocks + block) * 1024, start + block * 128
                operands = [*(place.registers.item() for place in places), row]
                llvm.inline_asm(None, operands, code, "r,l,r,~{memory}", has_side_effects=True)
        if instruction == _WRITE:
            mgpu.warpgroup_barrier()
        else:
            nvvm.cp_async_commit_group()

    move(matrix, rows, jnp.int32(column), tile)
