"""`load_drafter`: from a published EAGLE-3, DFlash or MTP checkpoint to `DrafterParams`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from atom_jax.checkpoints import drafter_configs, dummy, mtp, reading
from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.model import StoredModel
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.checks import check_choice
from atom_jax.config import LoadOptions, ParallelOptions
from atom_jax.models import Params, paths
from atom_jax.models.drafters import DrafterConfig, DrafterParams, check_fit, fitting
from atom_jax.models.drafters.config import Method
from atom_jax.models.drafters.mtp import MtpConfig
from atom_jax.models.families import Source, llama
from atom_jax.models.paths import Path, Shape
from atom_jax.models.sharded import placed

_EMBEDDINGS, _HEAD, _OFFSETS = "embed_tokens.weight", "lm_head.weight", "d2t"
# `t2d` is the inverse of `d2t`. speculators keeps the target's own head and norm for its loss.
_NOT_NEEDED = "t2d", "d2t", ".inv_freq", "verifier_lm_head.weight", "verifier_norm.weight"


def _embedding_table(_: Path, shape: Shape) -> Source:
    return Source({_EMBEDDINGS: shape}) if shape[0] else Source({}, pieces=lambda: [])


def _feature_norms(_: Path, shape: Shape) -> Source:
    scales = {f"fc_norm.{index}.weight": shape[1:] for index in range(shape[0])}
    return Source(scales, pieces=lambda *tensors: [tensor[None] for tensor in tensors])


FAMILY = llama.FAMILY._replace(
    names=lambda config: (
        llama.NAMES
        | {
            "embed.tokens": _embedding_table,
            "embed.input_norm": "input_norm",
            "embed.fc_norm": _feature_norms,
            "embed.fc": "fc",
            "embed.hidden_norm": "hidden_norm",
            "hidden_norm": "layers.{layer}.hidden_norm",
        }
    )
)


class _Reader(reading.Reader):
    """Reads by a drafter's tensor names, whatever its `model_type`."""

    def _source(self, path: Path, shape: Shape) -> Source:
        return FAMILY.source(self._config, path, shape)


def _tensor_name(stored_name: str) -> str:
    """SpecForge and EAGLE call the one layer `midlayer`."""
    return stored_name.removeprefix("model.").replace("midlayer.", "layers.0.")


class _WeightSource(NamedTuple):
    """Where a drafter's weights come from: its checkpoint, or a random draw."""

    config: DrafterConfig
    read: Callable[[Path, Any], jax.Array]
    target_ids: np.ndarray


def _stored_weights(files: ModelFiles, config: DrafterConfig, load_format: str) -> _WeightSource:
    if files.find("mask_embedding.pt"):
        raise CheckpointError(
            f"{files.name} has an embedding of its own for the mask token (mask_embedding.pt), "
            "which is not supported. Use another drafter."
        )
    tensors = StoredTensors(files, _tensor_name, load_format)
    config = dataclasses.replace(
        config,
        own_embeddings=config.own_embeddings or _EMBEDDINGS in tensors.entries,
        tied_embeddings=config.tied_embeddings and _HEAD not in tensors.entries,
    )
    reader = _Reader(config, tensors, settings=None)
    unused = [name for name in tensors.entries if name not in tensors.checked]
    if unused := [name for name in unused if not name.endswith(_NOT_NEEDED)]:
        raise tensors.error(
            unused[0],
            f"is one of {len(unused)} tensors that a drafter of the method {config.method!r} with "
            "this config has no use for, so it would not run as it was trained",
        )
    target_ids = np.arange(config.vocab_size)
    if config.vocab_size != config.target_vocab_size:  # `d2t` holds offsets, not ids
        target_ids += tensors.check(_OFFSETS, target_ids.shape, ("int64", "int32")).view()
    return _WeightSource(config, reader, target_ids)


def drafter_method(model: str | os.PathLike[str], options: LoadOptions) -> Method | None:
    """The method that a checkpoint is a drafter for, or `None` if it is an ordinary model."""
    files = ModelFiles(model, options.revision, options.hub)
    path = files.find(files.config_name)
    return drafter_configs.method_of(read_json(path), files.name) if path else None


def _read_config(files: ModelFiles, method: Method | None, target: Params) -> DrafterConfig:
    fields = read_json(files.require(files.config_name))
    stated = drafter_configs.method_of(fields, files.name)
    if method is not None and stated not in (None, method):
        raise ValueError(f"method is {method!r}, but {files.name} is for {stated!r}. Leave it out.")
    if (method := method or stated) is None:
        raise ValueError(
            f"The config.json of {files.name} does not say that it is an EAGLE-3 or a DFlash "
            "drafter. If it is one, pass its method; a whole model drafts as a 'draft_model'."
        )
    check_choice("method", method, get_args(Method))
    return drafter_configs.read_config(fields, method, len(target.config.layers), files.name)


def read_drafter(
    model: str | os.PathLike[str],
    target: Params,
    method: Method | None,
    options: LoadOptions,
) -> DrafterParams:
    """`load_drafter`, for a target that is placed, and whose weights may still be shapes.

    A drafter that does not fit it is refused by its config, before any weight is fetched.
    """
    files, load_format = ModelFiles(model, options.revision, options.hub), options.load_format
    config = (
        MtpConfig.beside(target.config) if method == "mtp" else _read_config(files, method, target)
    )
    # Until its tensors are known, it is not asked whether the target's could stand in for them.
    complete = dataclasses.replace(config, own_embeddings=True, tied_embeddings=False)
    check_fit(complete, target, files.name)
    if load_format == "dummy":
        source = _WeightSource(config, dummy.random_weights(config), np.arange(config.vocab_size))
    elif isinstance(config, MtpConfig):
        stored_model = StoredModel.open(model, options)
        source = _WeightSource(config, mtp.stored_weights(stored_model, config), np.arange(0))
    else:
        source = _stored_weights(files, config, load_format)
    check_fit(source.config, target, files.name)
    shapes = fitting.shapes_beside(target, source.config)
    layout = paths.layout_of(source.config)

    def weight(path: Path, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        shape, axes = layout[path]
        # A weight that has to be padded first does not divide, so every device reads it all.
        as_stored = wanted
        if shape != wanted.shape:
            whole = jax.NamedSharding(wanted.sharding.mesh, jax.P())
            as_stored = wanted.update(shape=shape, sharding=whole)
        stored = source.read(path, as_stored)
        return fitting.place_weight(stored, axes, wanted, source.config, shapes.config)

    target_ids = None
    if shapes.target_ids is not None:
        target_ids = fitting.place_target_ids(source.target_ids, shapes, f"d2t of {files.name}")
    return DrafterParams(paths.map_weights(weight, shapes.weights), target_ids, shapes.config)


def load_drafter(
    model: str | os.PathLike[str],
    target: Params,
    *,
    method: Method | None = None,
    load_format: str = "auto",
    revision: str | None = None,
) -> DrafterParams:
    """Load an EAGLE-3, DFlash or MTP drafter, with the dtype and the mesh of its target.

    Args:
        model: A Hub id or a folder, as SpecForge, EAGLE, DFlash or speculators wrote it.
            For MTP it is the target's own checkpoint.
        target: The model that it drafts for, from `atom_jax.load`.
        method: "eagle3", "dflash" or "mtp". The first two are usually found from the config.
        load_format: "dummy" draws random weights, and needs only a config.
        revision: A branch, tag or commit on the Hub.

    Example:
        params = atom_jax.load("Qwen/Qwen3-8B")
        drafter = atom_jax.load_drafter("z-lab/Qwen3-8B-DFlash-b16", params)
        llm = atom_jax.LLM(params, speculative_config={"model": drafter})
    """
    options = LoadOptions(load_format=load_format, revision=revision)
    return read_drafter(model, placed(target, ParallelOptions()), method, options)
