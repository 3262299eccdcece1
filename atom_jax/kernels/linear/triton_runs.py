"""The one-row kernel's inner loop for a quantised matrix. A thread takes a run of adjacent codes.

A run is one load and lies within one group. Its codes are taken apart in the thread's registers,
so each is an array of its own here, and nothing moves between threads.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels import triton_call
from atom_jax.kernels.quantized import BITS, LEVELS, Quantized, codes_a_word
from atom_jax.kernels.triton_call import Ref, load, multiply_add

ByRun = Float[Array, "#outputs runs"]
_LOAD_BITS = 128
_INPUTS_A_LOAD = 8
_E2M1_LIFT = 2.0**63  # applied twice


def run_length(matrix: Quantized) -> int:
    """How many adjacent codes a thread takes at a time."""
    return math.gcd(matrix.shape[-1] // matrix.scales.shape[-1], _LOAD_BITS // BITS[matrix.kind])


def _columns(array: Array) -> list[Array]:
    parts = jnp.split(array, array.shape[-1], -1) if array.shape[-1] > 1 else [array]
    return [part.reshape(array.shape[:-1]) for part in parts]


def _bits_as_float(bits: Array) -> tuple[Array, float, float]:
    """An integer under 2**24 as a float, and two factors whose product restores its size.

    A GPU converts integers slowly, but multiplies subnormals at full speed. A CPU flushes them.
    """
    if triton_call.interpreted():
        return bits.astype(jnp.float32), 1.0, 1.0
    return lax.bitcast_convert_type(bits, jnp.float32), 2.0**75, 2.0**74


def _e2m1_as_float(words: Array, shift: int) -> Array:
    """The MXFP4 level at this bit of each word, times 2 ** -126. A CPU would flush one of them.

    The code is copied twice. One copy gives a float its sign, and the other its next three bits.
    """
    if shift > 22:
        words, shift = words >> 8, shift - 8
    copies = (words & 15 << shift) * (2**28 + 2**22 >> shift)
    return lax.bitcast_convert_type(copies & jnp.uint32(0x81C00000), jnp.float32)


class Codes(NamedTuple):
    """Some outputs' runs, as they were loaded."""

    words: Array  # [outputs, runs, words]
    scales: ByRun
    zeros: ByRun | None
    kind: str

    def add_products(self, inputs: list[ByRun], levels: Ref, total: ByRun) -> ByRun:
        """`total` plus the dot product of each run with its inputs."""
        bits, places, dot = BITS[self.kind], codes_a_word(self.kind), jnp.zeros_like(total)
        words = _columns(self.words.astype(jnp.float32) if self.kind == "fp8" else self.words)
        is_e2m1 = self.kind == "mxfp4" and not triton_call.interpreted()
        for place, x in enumerate(inputs):
            level, shift = words[place // places], place % places * bits
            if is_e2m1:
                level, x = _e2m1_as_float(level, shift), x * _E2M1_LIFT
            elif self.kind in LEVELS:
                level = levels[(level >> shift & 15).astype(jnp.int32)]
            elif self.kind != "fp8":
                if shift + bits > 24:
                    level, shift = level >> 8, shift - 8
                # The code stays where it lies. The input, which all outputs share, makes up for it.
                level, lift, _ = _bits_as_float(level & 2**bits - 1 << shift)
                x *= lift / 2**shift
            dot = multiply_add(level, x, dot)
        if self.zeros is not None:
            zeros, lift, rest = _bits_as_float(self.zeros.astype(jnp.uint32))
            dot = multiply_add(zeros, sum(inputs[1:], inputs[0]) * -lift, dot) * rest
        dot = dot * _E2M1_LIFT if is_e2m1 else dot
        return multiply_add(self.scales.astype(jnp.float32), dot, total)


class Runs(NamedTuple):
    """Where one step's runs lie."""

    matrix: Ref  # a `Quantized` of refs
    starts: Int[Array, "1 runs"]  # each run's first input
    inside: Array | None  # unless all do, which of them lie in the row

    def _load(self, ref: Ref, leading: tuple[Array | int, ...], first: Array, count: int) -> Array:
        inside = None if self.inside is None else self.inside[..., None]
        return load(ref.at[*leading, first[..., None] + jnp.arange(count)[None, None]], inside)

    def inputs(self, ref: Ref, *row: Array) -> list[ByRun]:
        """What a vector holds for each run's first code, for its second, and so on."""
        length = run_length(self.matrix)
        count = min(length, _INPUTS_A_LOAD)
        loaded = [self._load(ref, row, self.starts + at, count) for at in range(0, length, count)]
        return [column for each in loaded for column in _columns(each.astype(jnp.float32))]

    def codes(self, index: Array | int, outputs: Int[Array, " outputs"]) -> Codes:
        matrix, places = self.matrix, codes_a_word(self.matrix.kind)
        first, count = lax.div(self.starts, places), run_length(matrix) // places
        words = self._load(matrix.codes, (index, outputs[:, None, None]), first, count)
        groups = matrix.scales.shape[-1]
        group = jnp.minimum(lax.div(self.starts, matrix.shape[-1] // groups), groups - 1)
        at = index, outputs[:, None], group
        zeros = None if matrix.zeros is None else matrix.zeros[at]
        return Codes(words, matrix.scales[at], zeros, matrix.kind)
