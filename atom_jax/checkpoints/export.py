"""The weights as a Hugging Face checkpoint's safetensors."""

import json
from collections.abc import Iterable
from pathlib import Path as FilePath

import numpy as np
from safetensors.numpy import save_file

from atom_jax.checkpoints.kv_scales import kv_scale_tensors
from atom_jax.checkpoints.shards import read_whole, turned, write_through
from atom_jax.checkpoints.tensors import INDEX, SAFETENSORS
from atom_jax.models import ModelConfig
from atom_jax.models.families import FAMILIES
from atom_jax.models.paths import Path, dotted

SHARD_BYTES = 4 << 30  # the host holds one at a time


def _tensors(config: ModelConfig, path: Path, weight: np.ndarray) -> dict[str, np.ndarray]:
    """The tensors that one weight is stored as, by their full names."""
    family = FAMILIES[config.model_type]
    source, prefix = family.source(config, path, weight.shape), family.prefix
    views = [np.zeros(shape, weight.dtype) for shape in source.tensors.values()]
    write_through(source.pieces(*views), weight)
    # What was written to a copy is lost, so read the tensors back as loading would.
    read_back = read_whole(source.pieces(*views), weight.shape, weight.dtype)
    bits = f"uint{8 * weight.itemsize}"  # so that NaN equals itself
    if not np.array_equal(read_back.view(bits), weight.view(bits)):
        raise ValueError(
            f"{dotted(path)} cannot be saved with format='hf': the `pieces` of the family "
            f"{config.model_type!r} returns copies of {', '.join(source.tensors)}. Make it return "
            "views, or save with format='orbax'."
        )
    return {
        (
            name if path[:2] in (("head", "kernel"), ("head", "score")) else prefix + name
        ): np.asarray(turned(view) if source.transposed else view, order="C")
        for name, view in zip(source.tensors, views, strict=True)
    }


def write(
    folder: FilePath, config: ModelConfig, weights: Iterable[tuple[Path, np.ndarray]]
) -> None:
    """Write the weights as one safetensors file, or as several with an index."""
    family = FAMILIES[config.model_type]
    constants = {family.prefix + name: value for name, value in family.constants(config).items()}
    shard = kv_scale_tensors(config) | constants
    file_of: dict[str, str] = {}
    files: list[str] = []
    total = held = sum(scale.nbytes for scale in shard.values())

    def flush() -> None:
        files.append(f"model-{len(files) + 1:05}.safetensors")
        save_file(shard, folder / files[-1], metadata={"format": "pt"})
        file_of.update(dict.fromkeys(shard, files[-1]))
        shard.clear()

    for path, weight in weights:
        if shard and held + weight.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard.update(_tensors(config, path, weight))
        held, total = held + weight.nbytes, total + weight.nbytes
    flush()
    if len(files) == 1:
        (folder / files[0]).rename(folder / SAFETENSORS)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / (SAFETENSORS + INDEX)).write_text(json.dumps(index, indent=2))
