"""`save`: all is written beside what is there, and one rename makes it count."""

import contextlib
import dataclasses
import functools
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
from atom_jax.checkpoints.metadata import Fields
from atom_jax.checkpoints.overrides import apply_overrides
from atom_jax.checkpoints.pooling import with_pooling
from atom_jax.checkpoints.tensors import WEIGHTS_FIELD
from atom_jax.checkpoints.unsupported import find_family
from atom_jax.checks import check_choice
from atom_jax.config import ParallelOptions
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import ModelConfig, Params, paths, placing
from atom_jax.models.graph import architecture_of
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

    Args:
        params: On any mesh, quantised or not.
        folder: An earlier Orbax save in it is replaced in one step.
        format: "orbax"; or "hf" for transformers' safetensors, in a new folder.
        hf_overrides: How `params.config` was edited, in config.json's terms. For a model from
            `with_architecture`, the `model_type` that it is registered as.

    Example:
        atom_jax.save(pruned, "pruned", hf_overrides={"num_hidden_layers": 20})
    """
    check_not_forked()
    check_choice("format", format, ("orbax", "hf"))
    if "://" in os.fspath(folder) or not os.fspath(folder):
        raise ValueError(f"folder must be a path on a mounted file system; got {folder!r}")
    params, target = placed(params, ParallelOptions()), FilePath(folder).expanduser().resolve()
    fields = _config_fields(params, hf_overrides)
    documents = _documents(params, fields)
    # The tensors take the names of the family that will read them.
    config = dataclasses.replace(params.config, model_type=fields["model_type"])
    params = dataclasses.replace(params, config=config)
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


def _config_fields(params: Params, overrides: Fields | None) -> dict[str, Any]:
    """The config.json to write, once it is known to describe these weights."""
    ours, origin = params.config.unpadded, params.origin or {}
    stored = {"model_type": ours.model_type} | origin.get(metadata.CONFIG, {})
    fields = apply_overrides(stored, overrides, "these params")
    # These tell of files that are not written: the original weights, and custom code.
    fields = metadata.without(fields, "torch_dtype", WEIGHTS_FIELD, "auto_map")
    fields |= {"dtype": str(params.dtype), "tie_word_embeddings": ours.tied_embeddings}
    family = find_family(fields, "these params")
    parsed = metadata.parse_config(fields, "these params")
    _check_same_model(ours, with_pooling(family.configure(parsed), fields, parsed))
    if fields["model_type"] != ours.model_type and ours.architecture is not None:
        # Other engines choose a model by this, and would run the original one in its place.
        fields["architectures"] = [ours.architecture.__name__]
    return fields


def _check_same_model(ours: ModelConfig, theirs: ModelConfig) -> None:
    """Refuse a save whose config.json would load as `theirs`, if that is another model."""
    if (architecture := architecture_of(ours)) is not architecture_of(theirs):
        name = architecture.__name__
        raise ValueError(
            f"These params are a {name}, but model_type {theirs.model_type!r} would load them as a "
            f"{architecture_of(theirs).__name__}. Register it (again, if it was redefined): "
            "atom_jax.register_model('my_model', "
            f"atom_jax.models.families.FAMILIES[{ours.model_type!r}].with_architecture({name})). "
            "Then save with hf_overrides={'model_type': 'my_model'}."
        )
    # The KV scales are saved beside the weights, and config.json does not tell of them.
    compared = metadata.without(vars(ours), "architecture", "model_type", "kv_scales")
    differing = [name for name, value in compared.items() if value != getattr(theirs, name, None)]
    if differing:
        raise ValueError(
            f"params.config differs from its config.json in {', '.join(differing)}. Pass that "
            "file's changed fields as hf_overrides, such as {'num_hidden_layers': 20}."
        )


def _documents(params: Params, config_fields: Fields) -> dict[str, str]:
    """The text of the JSON files, by name."""
    original = (params.origin or {}).get(metadata.GENERATION, {})
    generation = metadata.generation_fields(params.generation, original)
    documents = {metadata.CONFIG: config_fields, metadata.GENERATION: generation}
    return {name: json.dumps(each, indent=2) + "\n" for name, each in documents.items()}


def _unpadded(params: Params) -> Iterator[tuple[Path, Any]]:
    """Each weight with its path, without a mesh's copies and padding."""
    layout = paths.layout_of(params.config.unpadded)
    for path, weight in paths.by_path(params.weights).items():
        shape, axes = layout[path]
        refit, same = functools.partial(placing.refit, shape=shape), weight.shape == shape
        yield path, weight if same else jax.tree.map(refit, weight, paths.label(weight, axes))


def _write_documents(folder: FilePath, params: Params, documents: dict[str, str]) -> None:
    if params.tokenizer is not None:
        params.tokenizer.save_pretrained(folder)
    for name, text in documents.items():
        (folder / name).write_text(text)


def _sync(*files: FilePath) -> None:
    """Flush files to disk, so that a power cut cannot keep a later rename and lose them."""
    for file in files:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _save_orbax(
    params: Params, target: FilePath, documents: dict[str, str], multihost: bool
) -> None:
    if (target / metadata.CONFIG).exists():
        raise FileExistsError(f"{target} holds a Hugging Face model. Name another folder.")
    if jax.process_index() and not multihost:  # Orbax would write nothing, and say nothing
        raise ValueError(
            "Orbax writes a model that lies on one host only from the first host. Save it there, "
            "or pass format='hf'."
        )
    weights, is_primary = dict(_unpadded(params)), not multihost or jax.process_index() == 0
    for path, weight in weights.items():
        dtype = weight.scales.dtype if isinstance(weight, Quantized) else weight.dtype
        check_choice(f"The dtype of {paths.dotted(path)}", str(dtype), manifest.DTYPES)
    target.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target / _LOCK) if is_primary else contextlib.nullcontext():
        earlier = [m for p in target.iterdir() if (m := manifest.SUBFOLDER.fullmatch(p.name))]
        number = max((int(match[1]) for match in earlier), default=0) + 1
        if multihost:
            number = int(multihost_utils.broadcast_one_to_all(np.int32(number)))
        folder = target / f"save-{number}"
        try:
            if is_primary:
                folder.mkdir()
                (folder / _MARK).touch()
                _write_documents(folder, params, documents)
            orbax.write(folder, weights, multihost)
        except BaseException:
            if is_primary:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        if is_primary:
            _commit(folder, weights, params.config.kv_scales)
            for stale in (target / match[0] for match in earlier):
                if (stale / _MARK).exists():
                    shutil.rmtree(stale, ignore_errors=True)
    if multihost:
        multihost_utils.sync_global_devices("atom_jax.save")


def _commit(folder: FilePath, weights: dict[Path, Any], kv_scales: KVScales) -> None:
    """Make a written subfolder the current save, by renaming its manifest into place."""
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
    partial = folder / manifest.NAME
    partial.write_text(contents.text())
    _sync(*written, partial, folder, folder.parent)
    partial.replace(folder.parent / manifest.NAME)
    _sync(folder.parent)


def _save_hf(params: Params, target: FilePath, documents: dict[str, str], multihost: bool) -> None:
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"{target} is not empty. Name a new folder, or empty it.")
    if paths.forms_of(params.weights):
        logger.warning("format='hf' writes the quantised matrices as %s.", params.dtype)

    def on_host(weight: Any) -> np.ndarray:
        weight = widen(weight, params.dtype) if isinstance(weight, Quantized) else weight
        return np.asarray(multihost_utils.process_allgather(weight, True) if multihost else weight)

    weights = ((path, on_host(weight)) for path, weight in _unpadded(params))
    if multihost and jax.process_index():
        for _ in weights:  # gathering takes every host
            pass
    else:
        partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
        partial.mkdir(parents=True)
        try:
            _write_documents(partial, params, documents)
            export.write(partial, params.config.unpadded, weights)
            _sync(*partial.rglob("*"), partial)
            partial.replace(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if multihost:
        multihost_utils.sync_global_devices("atom_jax.save")
