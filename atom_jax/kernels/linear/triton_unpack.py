"""Reading a tile of a quantised matrix inside a Triton kernel.

Codes are not put back into their order, which would move them between threads. The inputs are put
into the codes' order instead, by `by_place`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.quantized import BITS, LEVELS, Matrix, Quantized
from atom_jax.kernels.triton_call import Ref, load

Outputs = Int[Array, " outputs"]
ByRun = Float[Array, "outputs runs 1"]  # a run of words lies within one group


def can_unpack(matrix: Matrix) -> bool:
    """Whether the matrix is quantised, and no word spans two groups."""
    return isinstance(matrix, Quantized) and matrix.codes.shape[-1] % matrix.scales.shape[-1] == 0


def as_stack(matrix: Matrix, outputs: int) -> tuple[Matrix, Float[Array, " 16"] | None]:
    """A kernel's arguments: the matrix as `[matrices, outputs, inputs]`, and its codes' levels."""
    levels = LEVELS.get(matrix.kind) if isinstance(matrix, Quantized) else None
    stack = jax.tree.map(lambda part: part.reshape(-1, outputs, part.shape[-1]), matrix)
    return stack, None if levels is None else jnp.array(levels, jnp.float32)


def by_place(x: Float[Array, "... inputs"], places: int, span: int) -> Float[Array, "... padded"]:
    """Reorder each `span` of inputs: those of all words' first codes, then the second, etc."""
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % span)])
    return x.reshape(-1, span // places, places).swapaxes(1, 2).reshape(x.shape)


def _to_float(codes: Array, less: Array | float = 0.0) -> Array:
    """`codes - less` in float32, by way of the mantissa: a GPU converts integers slowly."""
    bits = codes.astype(jnp.uint32) | 127 + 23 << 23
    return lax.bitcast_convert_type(bits, jnp.float32) - (2.0**23 + less)


class Unpacker(NamedTuple):
    """Dequantises tiles of stacked matrices. Step `n` reads each output's `n`th `depth` words."""

    matrix: Ref  # a `Quantized` of refs
    levels: Ref
    depth: int

    @property
    def _group(self) -> int:
        return self.matrix.codes.shape[-1] // self.matrix.scales.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """A step's runs, and the words of each."""
        run = self.depth if self.matrix.scales.shape[-1] == 1 else math.gcd(self._group, self.depth)
        return self.depth // run, run

    def _run_starts(self, step: Array) -> Int[Array, "1 runs 1"]:
        runs, run = self.shape
        return (step * runs + jnp.arange(runs))[None, :, None] * run

    def _words(self, index: Array | int, outputs: Outputs, step: Array) -> Array:
        at = self._run_starts(step) + jnp.arange(self.shape[1])[None, None]
        total = self.matrix.codes.shape[-1]
        inside = at < total if total % self.depth else None
        return load(self.matrix.codes.at[index, outputs[:, None, None], at], inside)

    def _scaling(
        self, index: Array | int, outputs: Outputs, step: Array
    ) -> tuple[ByRun, ByRun | None]:
        """One step's scales and zero points."""
        scales, zeros = self.matrix.scales, self.matrix.zeros
        group = jnp.minimum(lax.div(self._run_starts(step), self._group), scales.shape[-1] - 1)
        at = index, outputs[:, None, None], group
        return scales[at].astype(jnp.float32), None if zeros is None else _to_float(zeros[at])

    def values(
        self, index: Array | int, outputs: Outputs, step: Array
    ) -> Float[Array, "outputs inputs"]:
        """One step's dequantised weights, in the order of `by_place`."""
        kind, words = self.matrix.kind, self._words(index, outputs, step)
        scales, zeros = self._scaling(index, outputs, step)
        if kind == "fp8":
            return (words.astype(jnp.float32) * scales).reshape(len(outputs), -1)
        shifts = (jnp.arange(32 // BITS[kind]) * BITS[kind]).astype(jnp.uint32)
        codes = words[:, None] >> shifts[None, :, None, None] & 2 ** BITS[kind] - 1
        if zeros is None:
            levels = self.levels[codes.astype(jnp.int32)]
        else:
            levels = _to_float(codes, less=zeros[:, None])
        return (levels * scales[:, None]).reshape(len(outputs), -1)
