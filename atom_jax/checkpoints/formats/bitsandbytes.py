"""bitsandbytes: the flat matrix in blocks, high nibble first. Nested scales are quantised too."""

import json
import math

import numpy as np

from atom_jax.checkpoints.formats import base
from atom_jax.checkpoints.formats.base import Method, PackedTensor, Settings
from atom_jax.checkpoints.tensors import FLOATS, StoredTensors
from atom_jax.checks import is_count
from atom_jax.kernels.quantized import LEVELS, Form
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme


def _scheme(settings: Settings) -> Scheme:
    base.require(settings, "load_in_8bit", False, False)
    return Scheme(base.require(settings, "bnb_4bit_quant_type", "fp4", *LEVELS))


def _read_state(stored: StoredTensors, name: str, shape: Shape) -> tuple[int, int | None, float]:
    """The sizes of a block of values and of one of nested scales, and those scales' offset."""
    try:
        state = json.loads(stored.check(name, types=("uint8",)).view().tobytes())
        sizes, found = (state["blocksize"], state.get("nested_blocksize")), tuple(state["shape"])
        offset = float(state["nested_offset"]) if sizes[1] else 0
    except (ValueError, KeyError, TypeError) as error:
        raise stored.error(name, f"is damaged ({error!r})") from error
    if found != shape or shape[-1] % 8 or not is_count(sizes[0]) or not is_count(sizes[1] or 1):
        raise stored.error(name, f"does not describe blocks of a {shape} matrix of whole words")
    return *sizes, offset


def _find(
    settings: Settings, stored: StoredTensors, name: str, shape: Shape
) -> PackedTensor | None:
    states = {kind: f"{name}.quant_state.bitsandbytes__{kind}" for kind in LEVELS}
    if not (kind := next((k for k, state in states.items() if state in stored.entries), None)):
        return None
    block, nested, offset = _read_state(stored, states[kind], shape)
    size, group = math.prod(shape), math.gcd(shape[-1], block)  # a block may span two rows
    blocks, codes = -(-size // block), stored.check(name, types=("uint8", *FLOATS))
    if math.prod(codes.shape) * np.dtype(codes.dtype).itemsize * 2 != size:
        raise stored.error(name, f"does not hold {size} codes of 4 bits")
    if not np.allclose(stored.check(f"{name}.quant_map", (16,)).view(), LEVELS[kind], atol=1e-6):
        raise stored.error(f"{name}.quant_map", f"does not hold {kind}'s levels")
    largest = stored.check(f"{name}.absmax", (blocks,), ("uint8",) if nested else FLOATS)
    if nested:
        levels = stored.check(f"{name}.nested_quant_map", (256,))
        outer = stored.check(f"{name}.nested_absmax", (-(-blocks // nested),))

    def read() -> tuple[np.ndarray, np.ndarray, None]:
        pairs, scales = codes.view().view(np.uint8).reshape(*shape[:-1], -1), largest.view()
        if nested:
            scales = levels.view()[scales] * outer.view().repeat(nested)[:blocks] + offset
        scales = scales.repeat(block // group)[: size // group].reshape(*shape[:-1], -1)
        return (pairs << 4 | pairs >> 4).view(np.uint32), scales, None

    return PackedTensor(Form(kind, shape[-1] // group, "float32"), read)


BITSANDBYTES = Method(_scheme, _find)
