"""GPTQ: codes packed along the inputs, zero points along the outputs, and each input's group."""

from typing import Any

import numpy as np

from atom_jax.checkpoints.formats import base
from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import Form, unpack
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

# The first version stores each zero point less one, by subtracting this from the whole word.
_ONES = {4: 0x11111111, 8: 0x01010101}


def _version(settings: Settings) -> str:
    base.require(settings, "is_marlin_format", False, False)
    default = base.require(settings, "format", "gptq", "gptq", "gptq_v2")
    return base.require(settings, "checkpoint_format", default, "gptq", "gptq_v2")


def _scheme(settings: Settings) -> Scheme:
    _version(settings)
    base.require(settings, "pack_dtype", "int32", "int32")
    return Scheme(f"int{base.require(settings, 'bits', 4, 4, 8):.0f}", base.group_size(settings))


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    parts = "qweight", "qzeros", "scales", "g_idx"
    codes, zeros, scales, group_of = (name.removesuffix("weight") + part for part in parts)
    if codes not in stored.entries:
        return None
    bits, groups = (
        base.count_bits(stored, codes, 0, shape),
        base.count_groups(stored, scales, 0, shape),
    )
    stored.check(zeros, (groups, -(-shape[0] * bits // 32)), base.WORDS)
    if settings.get("desc_act"):
        stored.check(group_of, types=("int32", "int64"))
    order = base.find_order(stored, group_of, shape[1], groups)

    def read() -> tuple[Any, np.ndarray, np.ndarray]:
        words, points = base.read_words(stored, codes).T, base.read_words(stored, zeros)
        points = points + np.uint32(_ONES[bits] if _version(settings) == "gptq" else 0)
        words = words if order is None else base.reorder(words, bits, order)
        return words, stored.view(scales).T, np.asarray(unpack(points, bits)).T[: shape[0]]

    form = Form(f"int{bits}", groups, stored.entries[scales].dtype, order is not None)
    return PackedTensor(form, read, order)


GPTQ = Method(_scheme, _find)
