"""`save`: all is written beside what is there, and one rename makes it count."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path as FilePath
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from atom_jax.checkpoints import export, manifest, metadata, orbax
from atom_jax.checkpoints.kv_scales import KVScales
from atom_jax.checkpoints.overrides import apply_overrides
from atom_jax.checkpoints.tensors import WEIGHTS_FIELD
from atom_jax.checks import check_choice
from atom_jax.config import ParallelOptions
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import Params, paths, placing
from atom_jax.models.families import FAMILIES
from atom_jax.models.paths import Path
from atom_jax.models.quantizing import widen
from atom_jax.models.sharded import placed
from atom_jax.startup import check_not_forked

logger = logging.getLogger("atom_jax")

_LOCK = ".atom_jax.lock"
_MARK = ".atom_jax"  # in each subfolder that we made, so that no other is ever deleted


def save(
    params: Params,
    folder: str | os.PathLike[str],
    *,
    format: str = "orbax",
    hf_overrides: Mapping[str, Any] | None = None,
) -> None:
    """Write the weights, config and tokenizer, so that `load(folder)` opens them on any mesh.

    It replaces an earlier save in one step. `format="hf"` writes safetensors for transformers,
    into a new folder. `hf_overrides` tells in config.json's terms how `params.config` was edited.
    """
    check_not_forked()
    check_choice("format", format, ("orbax", "hf"))
    if "://" in os.fspath(folder) or not os.fspath(folder):
        raise ValueError(f"folder must be a path on a mounted file system; got {folder!r}")
    params, target = placed(params, ParallelOptions()), FilePath(folder).expanduser().resolve()
    documents = _documents(params, hf_overrides)
    assert params.layout is not None
    hosts = params.layout.hosts
    if len(hosts) > 1 and any(
        {device.process_index for device in leaf.sharding.device_set} != set(hosts)
        for leaf in jax.tree.leaves(params)
    ):
        raise ValueError("A pipeline across hosts cannot be saved. Lay it out without stages.")
    if target.exists() and not target.is_dir():
        raise FileExistsError(f"{target} is a file. Name a folder.")
    (_save_hf if format == "hf" else _save_orbax)(params, target, documents, len(hosts) > 1)


def _documents(params: Params, overrides: Mapping[str, Any] | None) -> dict[str, str]:
    """The text of the JSON files, once it is known that they describe these weights."""
    origin, ours = params.origin or {}, params.config.unpadded
    stored = {"model_type": ours.model_type} | origin.get(metadata.CONFIG, {})
    fields = apply_overrides(stored, overrides, "these params")
    # These tell of files that are not written: the original weights, and custom code.
    for name in ("torch_dtype", WEIGHTS_FIELD, "auto_map"):
        fields.pop(name, None)
    fields |= {"dtype": str(params.dtype), "tie_word_embeddings": ours.tied_embeddings}
    hf_config = metadata.parse_config(fields, "these params")
    theirs = FAMILIES[hf_config.model_type].configure(hf_config)
    # The KV scales are saved beside the weights, and config.json does not tell of them.
    names = [field.name for field in dataclasses.fields(ours) if field.name != "kv_scales"]
    if differing := [name for name in names if getattr(ours, name) != getattr(theirs, name)]:
        raise ValueError(
            f"params.config differs from its config.json in {', '.join(differing)}. Pass that "
            "file's changed fields as hf_overrides, such as {'num_hidden_layers': 20}."
        )
    generation = metadata.generation_fields(params.generation, origin.get(metadata.GENERATION, {}))
    documents = {metadata.CONFIG: fields, metadata.GENERATION: generation}
    return {name: json.dumps(each, indent=2) + "\n" for name, each in documents.items()}


def _unpadded(params: Params) -> Iterator[tuple[Path, Any]]:
    config, layout = params.config, paths.layout_of(params.config.unpadded)

    def refit(leaf: jax.Array, axes: Any) -> jax.Array:
        return placing.refit(leaf, axes, config, config.unpadded)

    for path, weight in paths.by_path(params.weights).items():
        shape, axes = layout[path]
        same = weight.shape == shape
        yield path, weight if same else jax.tree.map(refit, weight, paths.label(weight, axes))


def _write_documents(folder: FilePath, params: Params, documents: dict[str, str]) -> None:
    if params.tokenizer is not None:
        params.tokenizer.save_pretrained(folder)
    for name, text in documents.items():
        (folder / name).write_text(text)


def _sync(*files: FilePath) -> None:
    """Or after a power cut the rename could be on disk, and what it points to not."""
    for file in files:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _save_orbax(
    params: Params, target: FilePath, documents: dict[str, str], together: bool
) -> None:
    if (target / metadata.CONFIG).exists():
        raise FileExistsError(f"{target} holds a Hugging Face model. Name another folder.")
    if jax.process_index() and not together:  # Orbax would write nothing, and say nothing
        raise ValueError(
            "Orbax writes a model that lies on one host only from the first host. Save it there, "
            "or pass format='hf'."
        )
    weights, leads = dict(_unpadded(params)), not together or jax.process_index() == 0
    for path, weight in weights.items():
        dtype = weight.scales.dtype if isinstance(weight, Quantized) else weight.dtype
        check_choice(f"The dtype of {paths.dotted(path)}", str(dtype), manifest.DTYPES)
    target.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target / _LOCK) if leads else contextlib.nullcontext():
        earlier = [m for p in target.iterdir() if (m := manifest.SUBFOLDER.fullmatch(p.name))]
        number = max((int(match[1]) for match in earlier), default=0) + 1
        if together:
            number = int(multihost_utils.broadcast_one_to_all(np.int32(number)))
        folder = target / f"save-{number}"
        try:
            if leads:
                folder.mkdir()
                (folder / _MARK).touch()
                _write_documents(folder, params, documents)
            orbax.write(folder, weights, together)
        except BaseException:
            if leads:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        if leads:
            _commit(folder, weights, params.config.kv_scales)
            for stale in (target / match[0] for match in earlier):
                if (stale / _MARK).exists():
                    shutil.rmtree(stale, ignore_errors=True)
    if together:
        multihost_utils.sync_global_devices("atom_jax.save")


def _commit(folder: FilePath, weights: dict[Path, Any], kv_scales: KVScales) -> None:
    written = sorted(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): path for path in written if path.is_file()}
    del files[_MARK]
    contents = manifest.Manifest(
        folder=folder.name,
        files={name: path.stat().st_size for name, path in files.items()},
        weights={paths.dotted(path): orbax.describe(weight) for path, weight in weights.items()},
        sha256=manifest.file_digests(files),
        kv_scales=kv_scales,
    )
    draft = folder / manifest.NAME
    draft.write_text(contents.text())
    _sync(*written, draft, folder, folder.parent)
    draft.replace(folder.parent / manifest.NAME)
    _sync(folder.parent)


def _save_hf(params: Params, target: FilePath, documents: dict[str, str], together: bool) -> None:
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"{target} is not empty. Name a new folder, or empty it.")
    if paths.forms_of(params.weights):
        logger.warning("format='hf' writes the quantised matrices as %s.", params.dtype)

    def on_host(weight: Any) -> np.ndarray:
        weight = widen(weight, params.dtype) if isinstance(weight, Quantized) else weight
        return np.asarray(multihost_utils.process_allgather(weight, True) if together else weight)

    weights = ((path, on_host(weight)) for path, weight in _unpadded(params))
    if together and jax.process_index():
        for _ in weights:  # gathering takes every host
            pass
    else:
        draft = target.with_name(f".{target.name}.partial-{os.getpid()}")
        draft.mkdir(parents=True)
        try:
            _write_documents(draft, params, documents)
            export.write(draft, params.config.unpadded, weights)
            _sync(*draft.rglob("*"), draft)
            draft.replace(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    if together:
        multihost_utils.sync_global_devices("atom_jax.save")
