"""What the formats share: a stored matrix before it is read, and its codes and groups."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, UInt32

from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.kernels.quantized import Form, pack, unpack
from atom_jax.models.paths import Shape
from atom_jax.models.quantizing import Scheme

Settings = Mapping[str, Any]  # a config's `quantization_config`
Order = Int[np.ndarray, " inputs"]
WORDS = ("int32",)


class PackedTensor(NamedTuple):
    """A quantised tensor whose parts have been checked. It is always `[outputs, inputs]`."""

    form: Form
    read: Callable[[], tuple[Any, Any, Any]]  # a `Quantized`'s codes, scales and zeros
    order: Order | None = None


class Method(NamedTuple):
    # Refuses what cannot be read, and tells what most matrices will be.
    scheme: Callable[[Settings], Scheme]
    # From a weight's name and shape. `None` if it is not quantised.
    find: Callable[[Settings, StoredTensors, str, Shape], PackedTensor | None]


def require(settings: Settings, field: str, default: Any, *known: Any) -> Any:
    value = default if settings.get(field) is None else settings[field]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise ValueError(
            f"The quantization_config has {field}={value!r}, and only "
            f"{' or '.join(map(repr, known))} can be read. Use another checkpoint of this model."
        )
    return value


def group_size(settings: Settings) -> int:
    size = settings.get("group_size") or settings.get("q_group_size") or -1
    if not isinstance(size, int) or size < -1:
        raise ValueError(f"The quantization_config has group_size={size!r}. Correct config.json.")
    return size


def count_groups(stored: StoredTensors, scales: str, axis: int, shape: Shape) -> int:
    """The groups in a row, which `axis` of its scales counts. They may differ between matrices."""
    found = stored.check(scales).shape
    if len(found) != 2 or found[1 - axis] != shape[0] or not found[axis] or shape[1] % found[axis]:
        raise stored.error(scales, f"has shape {found}, which is no equal groups of {shape}")
    return found[axis]


def count_bits(stored: StoredTensors, words: str, axis: int, shape: Shape) -> int:
    """The bits in a code, from the stored words, which are packed along `axis`."""
    found = stored.check(words, types=WORDS).shape
    for bits in (4, 8):
        if found == (shape[1] * bits / 32, shape[0])[:: 1 - 2 * axis]:
            return bits
    raise stored.error(words, f"has shape {found}, which is not {shape} in 4 or 8 bits")


def find_order(stored: StoredTensors, name: str, inputs: int, groups: int) -> Order | None:
    """The inputs sorted by group, if `name` tells each one's group and they are not so already."""
    if name not in stored.entries:
        return None
    group_of = stored.check(name, (inputs,), ("int32", "int64")).view()
    order, adjacent = np.argsort(group_of, kind="stable"), np.arange(inputs) // (inputs // groups)
    if (group_of[order] != adjacent).any():
        raise stored.error(name, f"does not divide the inputs into {groups} equal groups")
    return None if (group_of == adjacent).all() else order.astype(np.int32)


def read_words(stored: StoredTensors, name: str) -> Any:
    return stored.entries[name].view().view(np.uint32)


@functools.partial(jax.jit, static_argnums=1)
def reorder(words: UInt32[Array, "outputs words"], bits: int, order: Order) -> Array:
    return pack(unpack(words, bits)[:, order], bits)
