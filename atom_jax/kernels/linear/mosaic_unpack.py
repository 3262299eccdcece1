"""Turning codes into the registers that Hopper's tensor cores take as their left operand."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Float

from atom_jax.kernels import triton_call
from atom_jax.kernels.mosaic_call import WGMMA, Ref, along_rows
from atom_jax.kernels.quantized import FP8, LEVELS, Matrix, Quantized, unpack

CHUNK = 128  # inputs that are unpacked at a time; they share a scale
MXFP4_GROUP = 32
MXFP4_SHRINK = 2.0**63
_WHOLE_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4))),
    warp_dims=(-6,),
    lane_dims=(-2, plgpu.Replicated(4)),
    vector_dim=-1,
)
# Take the thread's byte, and copy its high code into the upper half.
_TAKE_BYTE = ".reg .b32 two; prmt.b32 two, $1, 0, $2; mul.lo.u32 two, two, 0x1001;"
_ABOVE_OFFSET = "lop3.b32 $0, two, 0x000F000F, $3, 0xEA;"
# Copy each code twice, and keep the sign of one copy and the other three bits of the other.
_AS_E2M1 = "and.b32 two, two, 0x000F000F; mul.lo.u32 two, two, 0x1040; and.b32 $0, two, $3;"


def can_unpack(matrix: Matrix) -> bool:
    """Whether the matrix is int4, int8 or FP8, in groups of whole chunks."""
    if not isinstance(matrix, Quantized) or matrix.kind in LEVELS:
        return False
    return matrix.shape[-1] % (CHUNK * matrix.scales.shape[-1]) == 0


def staged_codes(matrix: Quantized) -> Array:
    """The codes in the dtype that `strip_values` takes."""
    return matrix.codes.view(jnp.uint8) if matrix.kind == "int8" else matrix.codes


def shared_codes(stages: int, outputs: int, row_bytes: int, dtype: DTypeLike) -> pl.MemoryRef:
    """Shared memory for chunks of codes, swizzled so that a warp's rows lie in different banks."""
    words = row_bytes // jnp.dtype(dtype).itemsize
    swizzled = plgpu.TilingTransform((8, words)), plgpu.SwizzleTransform(row_bytes)
    return plgpu.SMEM((stages, outputs, words), dtype, transforms=swizzled)


def strip_values(
    codes: Ref, dtype: DTypeLike, scales: Float[Array, " 64"], zeros: Array | None = None
) -> Float[Array, "64 chunk"]:
    """Dequantise one chunk of a strip of 64 outputs, into registers.

    A GPU converts integers slowly, so they are put into a mantissa, above `_offset`.
    """
    wide = dtype if codes.dtype == jnp.uint32 else jnp.float32
    if codes.dtype == jnp.uint32:
        levels = _int4_codes(codes, dtype)
    elif codes.dtype == FP8:
        levels = plgpu.load(codes, layout=WGMMA).astype(jnp.float16).astype(wide)
    else:
        bits = plgpu.load(codes, layout=WGMMA).astype(jnp.uint32)
        levels = lax.bitcast_convert_type(bits | _offset_bits(wide), wide)
    if zeros is not None:
        levels -= along_rows((zeros.astype(jnp.float32) + _offset(wide)).astype(wide), levels.shape)
    return (levels * along_rows(scales.astype(wide), levels.shape)).astype(dtype)


def _offset(dtype: DTypeLike) -> int:
    """The number from which the last bit of a mantissa is worth 1."""
    return 2 ** jnp.finfo(dtype).nmant


def _offset_bits(dtype: DTypeLike) -> int:
    """`_offset` as bits, repeated to fill 32."""
    return int(np.full(2, _offset(dtype), dtype).view(np.uint32)[0])


def mxfp4_values(words: Ref, scales: list[Float[Array, " 64"]]) -> Float[Array, "64 columns"]:
    """Dequantise whole groups of MXFP4 into bfloat16 registers, divided by `MXFP4_SHRINK`.

    A code's bits are put where a bfloat16 has its own, which makes its level times 2 ** -126.
    The scale makes up for half of that: for all of it, it could overflow.
    """
    lifted = [(each.astype(jnp.float32) * MXFP4_SHRINK).astype(jnp.bfloat16) for each in scales]
    by_group = [along_rows(each, (words.shape[0], MXFP4_GROUP)) for each in lifted]
    if triton_call.interpreted():  # a CPU would flush the subnormal one
        codes = unpack(words[...], 4)
        levels = sum((codes == code) * level for code, level in enumerate(LEVELS["mxfp4"]))
        return (levels * (lax.concatenate(by_group, 1) * 2.0**-126)).astype(jnp.bfloat16)
    return _spread(words, _AS_E2M1, 0x81C081C0, jnp.bfloat16) * lax.concatenate(by_group, 1)


def _int4_codes(words: Ref, dtype: DTypeLike) -> Float[Array, "64 chunk"]:
    """Unpack int4 words into floats that are each code plus `_offset`."""
    if triton_call.interpreted():
        return unpack(words[...], 4).astype(dtype) + _offset(dtype)
    return _spread(words, _ABOVE_OFFSET, _offset_bits(dtype), dtype)


def _spread(words: Ref, last_step: str, bits: int, dtype: DTypeLike) -> Float[Array, "64 codes"]:
    """Give each code of 4 bits 16, which `last_step` turns into a float with the help of `bits`.

    A thread holds two adjacent numbers of every eight: one byte of each word. So the four threads
    of a row all read its words, and the codes keep their order with no exchange between threads.
    """
    shape, code = (words.shape[0], words.shape[1] * 8), f"{{ {_TAKE_BYTE} {last_step} }}"

    @plgpu.inline_mgpu(
        arg_types=(_WHOLE_ROWS,), return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=WGMMA)
    )
    def spread(_: Any, loaded: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        byte = arith.ori(arith.andi(mgpu.thread_idx(), mgpu.c(3, i32)), mgpu.c(0x4440, i32))
        fours = loaded.registers.reshape(-1, 2)  # by column, then by the thread's two rows
        pairs = np.empty((words.shape[1], 2), object)
        for column, row in np.ndindex(pairs.shape):
            word = vector.extract(fours[column // 4, row], [], [column % 4])
            operands = [word, byte, mgpu.c(bits, i32)]
            both: Any = llvm.inline_asm(i32, operands, code, "=r,r,r,r")
            pairs[column, row] = mgpu.utils.bitcast(both, pair)
        registers = pairs.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return spread(plgpu.load(words, layout=_WHOLE_ROWS, optimized=False))
