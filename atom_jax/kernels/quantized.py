"""A matrix of few bits a value. Every format is read into this one, and the matmuls take it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt8, UInt32

FP8 = jnp.dtype(jnp.float8_e4m3fn)
BITS = {"int4": 4, "nf4": 4, "fp4": 4, "mxfp4": 4, "int8": 8, "fp8": 8}

_FP4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
# What each code stands for, in bitsandbytes and in MXFP4. NF4's are a normal's quantiles.
LEVELS = {
    "fp4": (*_FP4, *(-level for level in _FP4)),
    "mxfp4": (*_E2M1, *(-level for level in _E2M1)),
    "nf4": (
        *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
    ),
}


def pack(codes: Int[Array, "*rows codes"], bits: int) -> UInt32[Array, "*rows words"]:
    """Pack codes into 32-bit words. The first code takes a word's lowest bits."""
    shifts = jnp.arange(0, 32, bits, dtype=jnp.uint32)
    by_word = codes.astype(jnp.uint32).reshape(*codes.shape[:-1], -1, len(shifts))
    return (by_word << shifts).sum(-1, dtype=jnp.uint32)


def unpack(words: UInt32[Array, "*rows words"], bits: int) -> UInt8[Array, "*rows codes"]:
    codes = (words[..., None] >> jnp.arange(0, 32, bits, dtype=jnp.uint32)) & (2**bits - 1)
    return codes.astype(jnp.uint8).reshape(*words.shape[:-1], -1)


def codes_a_word(kind: str) -> int:
    return 1 if kind == "fp8" else 32 // BITS[kind]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A quantised matrix, as a pytree of codes and the scales of their groups.

    For int4 and int8 a value is `(code - zero) * scale`. For the other kinds it is its code's
    level times the scale.

    A group is a run of adjacent codes. If the checkpoint's groups are scattered, the codes are
    sorted by group, and `order` tells which input each belongs to.

    docs/quantization.md#the-leaf has each field's shape.

    Example:
        small = atom_jax.quantize(params, "int8")
        matrix = small.weights["layers"][0]["mlp"]["down"]["kernel"].dequantize()
    """

    codes: Shaped[Array, "*outputs words"]  # FP8 values, or packed into uint32
    scales: Float[Array, "*outputs groups"]
    zeros: UInt8[Array, "*outputs groups"] | None  # of int4 and int8
    order: Int[Array, "*#outputs inputs"] | None  # one for each expert
    kind: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that the codes stand for."""
        return *self.codes.shape[:-1], self.codes.shape[-1] * codes_a_word(self.kind)

    @property
    def form(self) -> "Form":
        scales = self.scales
        return Form(self.kind, scales.shape[-1], str(scales.dtype), self.order is not None)

    def label(self, axes: Any) -> "Quantized":
        """This pytree with each array replaced by the logical axes along which it can be split."""
        *outputs, inputs = axes
        by_group: Any = *outputs, inputs if self.scales.shape[-1] > 1 else None
        order: Any = None
        if self.order is not None:
            order = outputs[0] if self.order.shape[0] > 1 else None, *[None] * len(outputs[1:])
            order = *order, inputs
        return Quantized(axes, by_group, None if self.zeros is None else by_group, order, self.kind)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*outputs inputs"]:
        """The plain matrix that the codes stand for, in `dtype`."""
        values = self.codes if self.kind == "fp8" else unpack(self.codes, BITS[self.kind])
        if self.kind in LEVELS:
            values = jnp.array(LEVELS[self.kind], jnp.float32)[values]
        values = values.astype(jnp.float32).reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values = (values * self.scales[..., None]).astype(dtype).reshape(self.shape)
        if self.order is None:
            return values
        return jnp.take_along_axis(values, jnp.argsort(self.order), axis=-1)


Matrix = Float[Array, "*outputs inputs"] | Quantized


class Form(NamedTuple):
    """What, beside its shape, decides a quantised matrix's arrays."""

    kind: str
    groups: int  # in a row
    scale_dtype: str
    ordered: bool = False

    @property
    def scaled_by_row(self) -> bool:
        """Whether it is FP8 whose scales can be applied after a matmul."""
        return self.kind == "fp8" and self.groups == 1

    def shapes(self, shape: tuple[int, ...], experts: bool) -> Quantized:
        """A `Quantized` of `ShapeDtypeStruct`s, for a matrix of this form and shape."""
        *outputs, inputs = shape
        by_group, array = (*outputs, self.groups), jax.ShapeDtypeStruct
        words = *outputs, inputs // codes_a_word(self.kind)
        orders = outputs[0] if experts else 1, *[1] * len(outputs[1:]), inputs
        parts: Any = (
            array(words, FP8 if self.kind == "fp8" else jnp.uint32),
            array(by_group, jnp.dtype(self.scale_dtype)),
            array(by_group, jnp.uint8) if self.kind.startswith("int") else None,
            array(orders, jnp.int32) if self.ordered else None,
        )
        return Quantized(parts[0], parts[1], parts[2], parts[3], self.kind)


def dense_beside(x: Array, matrix: Matrix) -> tuple[Array, Float[Array, "*outputs inputs"]]:
    """A matmul's operands in the dtype of `x`.

    The copy waits for `x`, or XLA would dequantise many layers ahead and keep them all.
    """
    if not isinstance(matrix, Quantized):
        return x, matrix.astype(x.dtype)
    x, waiting = jax.lax.optimization_barrier((x, matrix))
    return x, waiting.dequantize(x.dtype)


def without_order(matrix: Matrix) -> tuple[Matrix, Int[Array, "experts inputs"] | None]:
    """The matrix as it is stored, and the order, if any, that a matmul's inputs must be put in.

    It costs less to sort the inputs than to unsort the matrix.
    """
    if not isinstance(matrix, Quantized) or matrix.order is None:
        return matrix, None
    return dataclasses.replace(matrix, order=None), matrix.order.reshape(len(matrix.order), -1)
