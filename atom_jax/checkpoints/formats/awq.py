"""AWQ: eight outputs to a word, the even ones first."""

import jax
import numpy as np
from jaxtyping import Array, UInt8, UInt32

from atom_jax.checkpoints.formats import base
from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import Form, pack, unpack
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme


def _scheme(settings: Settings) -> Scheme:
    base.require(settings, "bits", settings.get("w_bit", 4), 4)
    for packing in ("version", "format", "checkpoint_format"):
        base.require(settings, packing, "gemm", "gemm")
    if str(settings.get("backend")).lower() in ("llm-awq", "llm_awq"):  # it has its own packing
        base.require(settings, "backend", None, "autoawq")
    base.require(settings, "zero_point", True, True)
    return Scheme("int4", base.group_size(settings))


def _by_output(words: UInt32[Array, "rows words"]) -> UInt8[Array, "outputs rows"]:
    return unpack(words, 4).reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(len(words), -1).T


@jax.jit
def _repack(codes: Array, zeros: Array) -> tuple[Array, Array]:
    return pack(_by_output(codes), 4), _by_output(zeros)


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    codes, zeros, scales = (
        name.removesuffix("weight") + p for p in ("qweight", "qzeros", "scales")
    )
    if codes not in stored.entries:
        return None
    (outputs, inputs), groups = shape, base.count_groups(stored, scales, 0, shape)
    stored.check(codes, (inputs, outputs // 8), base.WORDS)
    stored.check(zeros, (groups, outputs // 8), base.WORDS)

    def read() -> tuple[Array, np.ndarray, Array]:
        words, points = _repack(base.read_words(stored, codes), base.read_words(stored, zeros))
        return words, stored.view(scales).T, points

    return PackedTensor(Form("int4", groups, stored.entries[scales].dtype), read)


AWQ = Method(_scheme, _find)
