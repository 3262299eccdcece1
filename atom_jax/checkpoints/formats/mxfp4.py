"""MXFP4, as gpt-oss stores its experts: 4-bit floats, and a power of two for each 32 of them."""

import ml_dtypes
import numpy as np

from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import Form
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

_BLOCK = 32


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    if f"{name}_blocks" not in stored.entries:
        return None
    by_block = *shape[:-1], shape[-1] // _BLOCK
    codes = stored.check(f"{name}_blocks", (*by_block, _BLOCK // 2), ("uint8",))
    exponents = stored.check(f"{name}_scales", by_block, ("uint8",))

    def read() -> tuple[np.ndarray, np.ndarray, None]:
        # A byte's first code is its low half, as in our words.
        words = codes.view().reshape(*shape[:-1], -1).view(np.uint32)
        scales = exponents.view().view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)
        return words, scales, None

    return PackedTensor(Form("mxfp4", by_block[-1], "bfloat16"), read)


METHOD = Method(lambda settings: Scheme("mxfp4", _BLOCK, experts_only=True), _find)
