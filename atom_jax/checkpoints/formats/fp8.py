"""FP8: a byte a value, and a scale for the tensor, for each row, or for each block."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float

from atom_jax.checkpoints.formats import base
from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import FLOATS, StoredTensors
from atom_jax.checks import is_count
from atom_jax.kernels.quantized import FP8, Form
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

_EXPONENTS = "float8_e8m0fnu", "uint8"


def check_block(block: Any) -> Any:
    is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(map(is_count, block))
    if block is not None and not is_pair:
        raise ValueError(f"The quantization_config has blocks of {block!r}. Correct config.json.")
    return block


def find_scales(
    stored: StoredTensors, name: str, shape: Shape, blocks: list[Any]
) -> tuple[int, Callable[[], Float[np.ndarray, "*outputs groups"]]]:
    """The groups in a row, and a reader. Only `blocks`, from the config, may overhang the edges."""
    entry, (*experts, outputs, inputs) = stored.check(name, types=(*FLOATS, *_EXPONENTS)), shape
    down, across = (*entry.shape[len(experts) :], 1, 1)[:2]
    even = [(outputs // down or 1, inputs // across or 1)] if down * across else []
    fitting = [b for b in blocks if (-(-outputs // b[0]), -(-inputs // b[1])) == (down, across)]
    fitting += [b for b in even if (b[0] * down, b[1] * across) == (outputs, inputs)]
    if not fitting or math.prod(entry.shape) != math.prod(experts) * down * across:
        raise stored.error(name, f"has shape {entry.shape}, which fits no blocks of {shape}")
    height, width = fitting[0]
    starts = np.arange(0, inputs, math.gcd(inputs, min(width, inputs)))

    def read() -> np.ndarray:
        scales = entry.view().reshape(*experts, down, across)
        scales = scales.view(ml_dtypes.float8_e8m0fnu) if entry.dtype == "uint8" else scales
        return scales.astype(np.float32)[
            ..., np.arange(outputs)[:, None] // height, starts // width
        ]

    return len(starts), read


def find_fp8(
    stored: StoredTensors, name: str, shape: Shape, blocks: list[Any], divides: bool = False
) -> PackedTensor | None:
    """An FP8 matrix, whose values are its codes times its scales, unless it `divides` by them."""
    if name not in stored.entries or stored.entries[name].dtype != FP8.name:
        return None
    codes = stored.check(name, shape, (FP8.name,))
    has_inverse = divides or f"{name}_scale_inv" in stored.entries
    scales_name = f"{name}_scale_inv" if has_inverse else f"{name}_scale"
    groups, read_scales = find_scales(stored, scales_name, shape, blocks)

    def read() -> tuple[np.ndarray, np.ndarray, None]:
        scales = read_scales()
        return codes.view(), 1 / scales if divides else scales, None

    return PackedTensor(Form("fp8", groups, "float32"), read)


def _divides(settings: Settings) -> bool:
    """Whether to divide by `weight_scale_inv`, as GPTQModel does. Other tools multiply by it."""
    return any(settings.get(name) for name in ("weight_scale_semantics", "weight_scale_method"))


def _scheme(settings: Settings) -> Scheme:
    for name in ("fmt", "format", "checkpoint_format"):
        base.require(settings, name, "e4m3", "e4m3", "float8_e4m3fn", "fp8")
    base.require(settings, "expert_dtype", "fp8", "fp8")
    base.require(settings, "scale_fmt", "float", "float", "ue8m0")
    base.require(settings, "activation_scheme", "dynamic", "dynamic", "static")
    base.require(settings, "weight_scale_semantics", "inverse", "inverse")
    base.require(settings, "weight_scale_method", "row", "tensor", "row", "block")
    block = check_block(settings.get("weight_block_size"))
    return Scheme("fp8", block[1] if block else None)


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    block = settings.get("weight_block_size")
    return find_fp8(stored, name, shape, [block] if block else [], _divides(settings))


METHOD = Method(_scheme, _find)
