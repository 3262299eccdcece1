"""compressed-tensors: FP8, bytes, or signed integers offset and packed along the inputs."""

from typing import Any

import numpy as np

from atom_jax.checkpoints.formats import base, fields, fp8
from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import Form, unpack
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

_FORMATS = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized"


def _weights(settings: Settings) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _check_nested_fields(settings: Settings) -> None:
    fields.refuse_unknown_fields(settings.get("kv_cache_scheme") or {}, fields.QUANTIZATION_ARGS)
    for group in settings["config_groups"].values():
        fields.refuse_unknown_fields(group, fields.GROUP)
        base.require(group, "format", "dense", "dense", *_FORMATS)
        for tensors in ("weights", "input_activations", "output_activations"):
            fields.refuse_unknown_fields(group.get(tensors) or {}, fields.QUANTIZATION_ARGS)


def _scheme(settings: Settings) -> Scheme:
    base.require(settings, "format", None, *_FORMATS, "mixed-precision")
    base.require(settings.get("sparsity_config") or {}, "format", "dense", "dense")
    if settings.get("transform_config") or not _weights(settings):
        raise ValueError(
            "This compressed-tensors model rotates its activations, or quantises no weights. "
            "Use another checkpoint of it."
        )
    _check_nested_fields(settings)
    schemes = []
    for weights in _weights(settings):
        is_float = base.require(weights, "type", "int", "int", "float") == "float"
        bits = base.require(weights, "num_bits", 8, *((8,) if is_float else (4, 8)))
        block = fp8.check_block(weights.get("block_structure"))
        size = block[1] if block else base.group_size(weights)
        schemes.append(Scheme("fp8" if is_float else f"int{bits:.0f}", size))
    return schemes[0]


def _find_bytes(stored: StoredTensors, name: str, shape: Shape, blocks: list[Any]) -> PackedTensor:
    codes, zeros = stored.check(name, shape, ("int8",)), f"{name}_zero_point"
    groups, read_scales = fp8.find_scales(stored, f"{name}_scale", shape, blocks)
    if shape[-1] % 4:
        raise stored.error(name, "has rows that are no multiple of 4 long")
    if zeros in stored.entries and stored.check(zeros, types=("int8",)).view().any():
        raise stored.error(zeros, "is not zero, as it must be for weights that are not packed")

    def read() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        words, scales = codes.view().view(np.uint32) ^ np.uint32(0x80808080), read_scales()
        return words, scales, np.full(scales.shape, 128, np.uint8)

    return PackedTensor(Form("int8", groups, "float32"), read)


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    codes, scales, zeros = f"{name}_packed", f"{name}_scale", f"{name}_zero_point"
    if codes not in stored.entries:
        blocks = list(filter(None, (w.get("block_structure") for w in _weights(settings))))
        if name in stored.entries and stored.entries[name].dtype == "int8":
            return _find_bytes(stored, name, shape, blocks)
        return fp8.find_fp8(stored, name, shape, blocks)
    bits, groups = (
        base.count_bits(stored, codes, 1, shape),
        base.count_groups(stored, scales, 1, shape),
    )
    if zeros in stored.entries or not any(w.get("symmetric", True) for w in _weights(settings)):
        stored.check(zeros, (-(-shape[0] * bits // 32), groups), base.WORDS)
    if all(weights.get("actorder") == "group" for weights in _weights(settings)):
        stored.check(f"{name}_g_idx", types=("int32", "int64"))
    order = base.find_order(stored, f"{name}_g_idx", shape[1], groups)

    def read() -> tuple[Any, np.ndarray, np.ndarray]:
        words, points = base.read_words(stored, codes), np.full((shape[0], groups), 1 << bits - 1)
        if zeros in stored.entries:
            points = np.asarray(unpack(base.read_words(stored, zeros).T, bits)).T[: shape[0]]
        words = words if order is None else base.reorder(words, bits, order)
        return words, stored.view(scales), points.astype(np.uint8)

    form = Form(f"int{bits}", groups, stored.entries[scales].dtype, order is not None)
    return PackedTensor(form, read, order)


COMPRESSED_TENSORS = Method(_scheme, _find)
