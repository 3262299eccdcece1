"""The tensors of a safetensors checkpoint, read one at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which the reader needs)
import numpy as np
from safetensors import SafetensorError, safe_open

from atom_jax.checkpoints.files import CheckpointError, ModelFiles, read_json

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class _Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is truncated or damaged ({error}). Delete it and download it again."
        ) from error


def _weight_files(files: ModelFiles) -> list[Path]:
    """With an index, only what it names: some models ship a second copy of their weights."""
    if index := files.find_optional(_INDEX):
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{index} has no weight_map. Download it again.")
        return [files.require(name) for name in sorted(set(weight_map.values()))]
    if single := files.find(_SINGLE):
        return [single]
    raise CheckpointError(
        f"{files.name} has neither {_SINGLE} nor {_INDEX}. Convert other formats with "
        "transformers' save_pretrained, or pass load_format='dummy' for random weights."
    )


class StoredTensors:
    """Names are those of the checkpoint, less `prefix`."""

    def __init__(self, files: ModelFiles, prefix: str) -> None:
        self.model, self.prefix = files.name, prefix
        self.entries: dict[str, _Entry] = {}
        for file in _weight_files(files):
            with _open(file) as reader:
                for name in reader.keys():  # noqa: SIM118  (it is no mapping)
                    view = reader.get_slice(name)
                    entry = _Entry(file, name, tuple(view.get_shape()), view.get_dtype())
                    self.entries[name.removeprefix(prefix)] = entry

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.entries:
            remedy = "Download the model again, or check that config.json belongs to these weights."
            if name == "lm_head.weight":
                remedy = "If it equals the embeddings, set tie_word_embeddings in config.json."
            raise CheckpointError(f"{self.model} has no tensor {name}. {remedy}")
        entry = self.entries[name]
        if entry.shape != shape:
            raise CheckpointError(
                f"{entry.name} in {entry.file} has shape {entry.shape}, but the config calls for "
                f"{shape}. Check that config.json and hf_overrides belong to these weights."
            )
        if entry.dtype not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{entry.name} in {entry.file} is stored as {entry.dtype}. Quantised weights are "
                "not supported: use the model's 16-bit checkpoint."
            )

    def read(self, name: str, rows: int | None = None) -> np.ndarray:
        # Closing the file after each tensor unmaps what was read, which would count as resident.
        entry = self.entries[name]
        with _open(entry.file) as reader:
            if rows is None:
                return reader.get_tensor(entry.name)
            return reader.get_slice(entry.name)[: min(rows, entry.shape[0])]
