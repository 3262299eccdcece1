"""The one-row kernel's inner loop for a quantised matrix. A thread takes a run of adjacent codes.

A run is one load and lies within one group. Its codes are taken apart in the thread's registers,
so each is an array of its own here, and nothing moves between threads.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels import triton_call
from atom_jax.kernels.quantized import BITS, LEVELS, Quantized, codes_a_word
from atom_jax.kernels.triton_call import Ref, load, multiply_add

ByRun = Float[Array, "#outputs runs"]
_LOAD_BITS = 128
_INPUTS_A_LOAD = 8


def run_length(matrix: Quantized) -> int:
    return math.gcd(matrix.shape[-1] // matrix.scales.shape[-1], _LOAD_BITS // BITS[matrix.kind])


def _columns(array: Array) -> list[Array]:
    parts = jnp.split(array, array.shape[-1], -1) if array.shape[-1] > 1 else [array]
    return [part.reshape(array.shape[:-1]) for part in parts]


def _bits_as_float(bits: Array) -> tuple[Array, float, float]:
    """An integer under 2**24 as a float, and two factors whose product restores its size.

    A card converts integers slowly, but multiplies subnormals at full speed. A CPU flushes them.
    """
    if triton_call.interpreted():
        return bits.astype(jnp.float32), 1.0, 1.0
    return lax.bitcast_convert_type(bits, jnp.float32), 2.0**75, 2.0**74


class Runs(NamedTuple):
    """One step's part of the matrices."""

    matrix: Any  # a `Quantized` of refs
    levels: Ref
    outputs: Int[Array, " outputs"]
    starts: Int[Array, "1 runs"]  # each run's first input
    inside: Array | None  # unless all do, which of them lie in the row

    def _spanning(self, first: Array, count: int) -> tuple[Array, Array | None]:
        inside = None if self.inside is None else self.inside[..., None]
        return first[..., None] + jnp.arange(count)[None, None], inside

    def inputs(self, ref: Ref, *row: Array) -> list[ByRun]:
        """What a vector holds for each place in a run."""
        length, columns = run_length(self.matrix), []
        for first in range(0, length, _INPUTS_A_LOAD):
            at, inside = self._spanning(self.starts + first, min(length, _INPUTS_A_LOAD))
            columns += _columns(load(ref.at[*row, at], inside).astype(jnp.float32))
        return columns

    def add_products(self, index: Any, inputs: list[ByRun], total: ByRun) -> ByRun:
        """`total`, plus the runs of matrix `index` by their inputs."""
        matrix, places = self.matrix, codes_a_word(self.matrix.kind)
        at, inside = self._spanning(lax.div(self.starts, places), len(inputs) // places)
        words = load(matrix.codes.at[index, self.outputs[:, None, None], at], inside)
        groups = matrix.scales.shape[-1]
        group = jnp.minimum(lax.div(self.starts, matrix.shape[-1] // groups), groups - 1)
        where = index, self.outputs[:, None], group
        scales, dot = matrix.scales[where].astype(jnp.float32), jnp.zeros_like(total)
        if matrix.kind == "fp8":
            for level, x in zip(_columns(words.astype(jnp.float32)), inputs, strict=True):
                dot = multiply_add(level, x, dot)
            return multiply_add(scales, dot, total)

        bits, columns = BITS[matrix.kind], _columns(words)
        for place, x in enumerate(inputs):
            word, shift = columns[place // places], place % places * bits
            if matrix.kind in LEVELS:
                dot = multiply_add(self.levels[(word >> shift & 15).astype(jnp.int32)], x, dot)
                continue
            if shift + bits > 24:
                word, shift = word >> 8, shift - 8
            # The code stays where it lies, and the input, which all outputs share, makes up for it.
            code, lift, _ = _bits_as_float(word & 2**bits - 1 << shift)
            dot = multiply_add(code, x * (lift / 2**shift), dot)
        if matrix.zeros is not None:
            zeros, lift, rest = _bits_as_float(matrix.zeros[where].astype(jnp.uint32))
            dot = multiply_add(zeros, sum(inputs[1:], inputs[0]) * -lift, dot) * rest
        return multiply_add(scales, dot, total)
