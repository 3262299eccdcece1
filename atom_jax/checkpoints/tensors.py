"""The tensors of a checkpoint, as views of its files."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from atom_jax.checkpoints import tensor_files
from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.tensor_files import Entry

SAFETENSORS, _PICKLE, INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
HEAD_NAMES = "lm_head.weight", "embed_out.weight"  # the second is GPT-NeoX's
WEIGHTS_FIELD = "transformers_weights"  # with it, config.json names the file of the weights
FLOATS = "bfloat16", "float16", "float32", "float64"

# From a tensor's stored name to the family's, or to `None` for a tensor that is not wanted.
Rename = Callable[[str], str | None]


def _weight_files(files: ModelFiles, rename: Rename, *candidates: str) -> list[Path]:
    """The first candidate that is there; or, if that is an index, the wanted tensors' shards."""
    path = next(filter(None, map(files.find, candidates)), None)
    if path is None:
        return []
    if not path.name.endswith(INDEX):
        return [path]
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f"{path} has no weight_map. Download it again.")
    shards = {shard for name, shard in weight_map.items() if rename(name) is not None}
    return [files.require(shard) for shard in sorted(shards)]


def _entries(
    files: ModelFiles, rename: Rename, load_format: str, named_file: str | None
) -> list[Entry]:
    """The tensors that transformers reads: safetensors before pickles, a file before an index."""
    candidates = (named_file,) if named_file else (SAFETENSORS, SAFETENSORS + INDEX)
    if load_format != "pt" and (found := _weight_files(files, rename, *candidates)):
        return [entry for file in found for entry in tensor_files.read_safetensors(file)]
    if load_format != "pt" and named_file:
        raise files.lacks(named_file, f"Correct {WEIGHTS_FIELD} in config.json, which names it.")
    if load_format == "safetensors":
        raise files.lacks(SAFETENSORS, "Try load_format='auto'.")

    remedy = "Check the path, or pass load_format='dummy' for random weights."
    # Asked first, so that nothing is fetched in vain.
    if not tensor_files.has_safe_torch():
        needs_torch = f"Reading a {_PICKLE} needs PyTorch: pip install 'torch>=2.6'."
        if load_format == "pt" or (files.offline and files.find(_PICKLE)):
            raise CheckpointError(needs_torch)
        raise files.lacks(SAFETENSORS, f"{needs_torch} If the model has none: {remedy}")
    if found := _weight_files(files, rename, _PICKLE, _PICKLE + INDEX):
        return [entry for file in found for entry in tensor_files.read_pickle(file)]
    raise files.lacks(_PICKLE if load_format == "pt" else f"{SAFETENSORS} and no {_PICKLE}", remedy)


class StoredTensors:
    """A checkpoint's tensors by the names that `rename` gives them, and which have been checked."""

    def __init__(
        self,
        files: ModelFiles,
        rename: Rename,
        load_format: str = "auto",
        named_file: str | None = None,
    ) -> None:
        self.model = files.name
        entries = _entries(files, rename, load_format, named_file)
        self.entries = {name: entry for entry in entries if (name := rename(entry.name))}
        self.checked: set[str] = set()

    def check(
        self, name: str, shape: tuple[int, ...] | None = None, types: Collection[str] = FLOATS
    ) -> Entry:
        """The tensor of that name, which must have that shape and one of those types."""
        if name not in self.entries:
            remedy = "Download the model again, or check that config.json belongs to these weights."
            if name in HEAD_NAMES:
                remedy = "If it equals the embeddings, set tie_word_embeddings in config.json."
            raise CheckpointError(f"{self.model} has no tensor {name}. {remedy}")
        entry = self.entries[name]
        if entry.dtype not in types:
            raise self.error(name, f"is stored as {entry.dtype}, not as {' or '.join(types)}")
        if shape is not None and entry.shape != shape:
            raise self.error(name, f"has shape {entry.shape}, but the config calls for {shape}")
        self.checked.add(name)
        return entry

    def error(self, name: str, fault: str) -> CheckpointError:
        """The error for a tensor with a fault, such as "has shape (3,)"."""
        entry = self.entries[name]
        return CheckpointError(
            f"{entry.name} in {entry.file} {fault}. Check that config.json, its "
            "quantization_config and hf_overrides belong to these weights."
        )

    def view(self, name: str) -> np.ndarray:
        """A tensor, mapped from its file. Only what is indexed is read; dropping it unmaps it."""
        return self.check(name).view()
