"""The two kinds of weight file, safetensors and PyTorch's, as lists of tensors."""

import functools
import importlib.metadata
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from atom_jax.checkpoints.errors import CheckpointError

# By safetensors' names. Its own NumPy reader refuses the types that come from ml_dtypes.
_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
}
# Before it, a crafted file could run code in spite of `weights_only` (CVE-2025-32434).
_SAFE_TORCH = 2, 6


class Entry(NamedTuple):
    """A stored tensor, which is read only through `view`."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it, if it has one
    view: Callable[[], np.ndarray]


def read_safetensors(file: Path) -> list[Entry]:
    """A file's tensors. The library checks the header, but does not tell where each lies."""
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is truncated or damaged ({error}). Delete it and download it again."
        ) from error
    header.pop("__metadata__", None)

    def entry(name: str, dtype: str, shape: list[int], data_offsets: list[int], **_: Any) -> Entry:
        dtype = np.dtype(_TYPES[dtype]).name if dtype in _TYPES else dtype
        place = 8 + size + data_offsets[0], tuple(shape)
        return Entry(
            file, name, place[1], dtype, lambda: np.asarray(np.memmap(file, dtype, "r", *place))
        )

    return [entry(name, **info) for name, info in header.items()]


def has_safe_torch() -> bool:
    try:
        release = importlib.metadata.version("torch").split(".")[:2]
    except importlib.metadata.PackageNotFoundError:
        return False
    return tuple(map(int, release)) >= _SAFE_TORCH


def read_pickle(file: Path) -> list[Entry]:
    """A PyTorch file's tensors, read weights-only so that it can run no code."""
    import torch

    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        found = {name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)}
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"{file} is damaged, or holds more than weights ({type(error).__name__}). Download it "
            "again; or, if you trust it, convert it with transformers' save_pretrained."
        ) from error

    def view(tensor: Any, dtype: str) -> np.ndarray:
        return (
            tensor.detach().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
        )

    types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in found.items()}
    return [
        Entry(file, name, tuple(x.shape), types[name], functools.partial(view, x, types[name]))
        for name, x in found.items()
    ]
