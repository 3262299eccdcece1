"""Quantised checkpoints: which format one has, and what `quantization=` asks of it."""

from collections.abc import Mapping
from typing import Any

from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.formats import (
    awq,
    base,
    bitsandbytes,
    compressed,
    fields,
    fp8,
    gptq,
    mxfp4,
)
from atom_jax.checkpoints.formats.base import PackedTensor, Settings
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import BITS
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

METHODS = {
    "awq": awq.AWQ,
    "bitsandbytes": bitsandbytes.BITSANDBYTES,
    "compressed-tensors": compressed.COMPRESSED_TENSORS,
    "fp8": fp8.METHOD,
    "gptq": gptq.GPTQ,
    "mxfp4": mxfp4.METHOD,
}
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def settings_beside(files: ModelFiles) -> Settings | None:
    """The settings in a file of their own, as from before transformers knew these formats."""
    for name, method in _SIDE_FILES.items():
        if path := files.find(name):
            return {"quant_method": method, **read_json(path)}
    return None


def _method(settings: Any) -> str:
    if not isinstance(settings, Mapping):
        raise ValueError("The quantization_config must be a JSON object. Correct config.json.")
    name = settings.get("quant_method") or ("load_in_4bit" in settings and "bitsandbytes")
    if not isinstance(name, str) or name.lower() not in METHODS:
        raise ValueError(
            f"This model is quantised with {settings.get('quant_method')!r}, which is not "
            f"supported. Use its 16-bit checkpoint, or one in {', '.join(METHODS)}."
        )
    return name.lower()


def _check_fields(settings: Settings, method: str) -> None:
    fields.refuse_unknown_fields(settings, {"quant_method", *fields.TOP_LEVEL[method]})
    base.require(settings, "method", method, method)  # GPTQModel's name for `quant_method`
    for overrides in (settings.get("dynamic") or {}).values():
        fields.refuse_unknown_fields(overrides or {}, fields.PER_MODULE)


def kind_named(quantization: str) -> str:
    return "nf4" if quantization == "bitsandbytes" else quantization


def scheme_for(
    settings: Settings | None, wanted: str | None, calibrated: bool = True
) -> Scheme | None:
    """The scheme that the matrices have or are to get. Random ones need not be `calibrated`."""
    if settings:
        try:
            name = _method(settings)
            scheme = METHODS[name].scheme(settings)
            _check_fields(settings, name)
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"The quantization_config is malformed: {error}. Correct it."
            ) from error
        if wanted not in (None, name, scheme.kind):
            raise ValueError(
                f"quantization={wanted!r}, but this model is stored as {name} ({scheme.kind}). "
                "Leave the option out, or load its 16-bit checkpoint."
            )
        return scheme
    if wanted is None:
        return None
    if wanted == "mxfp4":
        raise ValueError(
            "This model is not stored in MXFP4. Leave out quantization, or pass 'fp4'."
        )
    if (kind := kind_named(wanted)) in BITS:
        return Scheme(kind)
    if calibrated:
        raise ValueError(
            f"This model is not quantised, and {wanted} needs calibration on sample text, which "
            f"atom_jax does not do. Load a checkpoint made with {wanted}, or pass a quantization "
            "that needs none: 'fp8', 'int8', 'int4' or 'bitsandbytes'."
        )
    return Scheme("int4")


def find_packed(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    """The stored matrix of that name, if it is quantised.

    The tensors themselves tell: configs' lists of exceptions vary too much.
    """
    is_stack = len(shape) > 2 and (name in stored.entries or f"{name}_blocks" in stored.entries)
    if len(shape) == 2 or is_stack:
        return METHODS[_method(settings)].find(settings, stored, name, shape)
    return None
