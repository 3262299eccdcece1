"""What must be the same for a job to resume. Progress files store it, so its form is fixed."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Shaped, UInt32

from atom_jax.checkpoints.files import ModelFiles
from atom_jax.checkpoints.manifest import find_manifest
from atom_jax.config import HubAccess, Tokenizer, parse_options
from atom_jax.engine import LLMEngine
from atom_jax.entrypoints.batch.cells import plain
from atom_jax.entrypoints.batch.tables import file_digest
from atom_jax.models import Params
from atom_jax.models.graph import graph_of
from atom_jax.requests import StructuredOutputsParams
from atom_jax.training import forward

_TOKENIZER_FILES = ["tokenizer*", "vocab.json", "merges.txt", "tekken.json", "chat_template.*"]
_TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json"]
_MODEL_FILES = "generation_config.json", "*.safetensors", "pytorch_model*.bin", *_TOKENIZER_FILES
_TOKENIZER_STEPS = (
    "added_tokens",
    "normalizer",
    "pre_tokenizer",
    "model",
    "post_processor",
    "decoder",
)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def _of_files(name: Any, revision: str | None, hub: HubAccess, only_tokenizer: bool = False) -> str:
    """A folder is known by its contents, so it may be moved or downloaded again."""
    files = ModelFiles(name, revision, hub)
    manifest = find_manifest(files)
    if files.folder is None:
        first = "tokenizer_config.json" if only_tokenizer else files.config_name
        path = manifest.fetch(files, weights=False) if manifest else files.require(first).parent
        return (path.parent if manifest else path).name  # the Hub's cache names it after the commit
    if manifest:
        paths = [files.folder / manifest.folder / name for name in manifest.files]
    else:
        patterns = _TOKENIZER_FILES if only_tokenizer else _MODEL_FILES
        paths = [path for each in patterns for path in files.folder.glob(each) if path.is_file()]
        paths += [] if only_tokenizer else [files.require(files.config_name)]
    with ThreadPoolExecutor() as threads:
        return _digest(sorted(threads.map(file_digest, paths)))


@jax.jit
def checksum(array: Shaped[Array, "..."]) -> UInt32[Array, ""]:
    """A checksum of the array's bits and their places.

    It sums integers, which come out alike on every device.
    """
    bits = array.ravel().view(f"uint{8 * min(array.dtype.itemsize, 4)}").astype(np.uint32)
    mixed = bits ^ (jax.lax.iota(np.uint32, bits.size) * np.uint32(0x9E3779B9))
    # MurmurHash3's finaliser is one-to-one, so a change to any one element changes the sum.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed.sum(dtype=np.uint32)


def _of_params(params: Params) -> str:
    """The weights stay where they are: fetching and hashing them takes over 2 s a gigabyte."""
    sums, tokenizer = list[Array](), params.tokenizer
    for leaf in jax.tree.leaves(params.weights):
        pieces = [shard.data for shard in getattr(leaf, "addressable_shards", ())] or [leaf]
        sums += map(checksum, pieces)
    words = tokenizer and (tokenizer.get_vocab(), tokenizer.chat_template)
    return _digest([jax.device_get(sums), words, params.origin])


def _of_generation_config(source: Any) -> Any:
    """Where the sampling defaults come from, unless that is the checkpoint."""
    if source in ("auto", "vllm"):
        return None if source == "auto" else source
    return file_digest(Path(source, "generation_config.json").expanduser())


def of_model(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The model, and those engine options that change its answers by more than rounding."""
    loading, *_, running = parse_options(options)
    if isinstance(model, LLMEngine):
        model, running = model.params, model._engine.options
    if running.speculative_config and running.speculative_config.synthetic_acceptance_length:
        raise ValueError(
            "Forced acceptance gives wrong answers, so a batch job cannot use it. "
            "Leave rejection_sample_method and synthetic_acceptance_length out."
        )
    if callable(loading.hf_overrides):
        raise ValueError(
            "A batch job cannot tell whether a function in hf_overrides has changed since it "
            "began. Pass a dict, or load the model first and pass its Params."
        )
    tokenizer = loading.tokenizer or (model if loading.tokenizer_revision else None)
    found: dict[str, Any] = {
        "model": _of_params(model)
        if isinstance(model, Params)
        else _of_files(model, loading.revision, loading.hub),
        "tokenizer": tokenizer
        and _of_files(tokenizer, loading.tokenizer_revision, loading.hub, True),
        "generation_config": _of_generation_config(running.generation_config),
        "override_generation_config": dict(running.override_generation_config) or None,
        "reasoning_config": dict(running.reasoning_config) or None,
        "max_model_len": running.max_model_len,
        "kv_cache_dtype": running.kv_cache_dtype,
    }
    names = "dtype", "load_format", "quantization", "skip_tokenizer_init", "hf_overrides"
    return found | {name: getattr(loading, name) for name in names}


def _set_fields(record: Any) -> dict[str, Any] | None:
    """A dataclass's or named tuple's fields that are not at their defaults; else `None`."""
    if dataclasses.is_dataclass(record):
        values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        defaults = {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for field in dataclasses.fields(record)
        }
    elif hasattr(record, "_field_defaults"):
        values, defaults = record._asdict(), record._field_defaults
    else:
        return None
    return {
        name: value
        for name, value in values.items()
        if value != defaults.get(name, dataclasses.MISSING)
    }


def _of_code(params: Params) -> str | None:
    """What an architecture with a user's own code computes: its program, constants included."""
    config = params.config.unpadded
    graph = graph_of(config)
    if graph.is_built_in:
        return None
    shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, "f4"), graph.weight_specs)
    # A new function, since `jit` would remember a trace from before an edit.
    program = jax.jit(lambda weights: forward(Params(weights, config), np.zeros((1, 2), np.int32)))
    return _digest(program.lower(shapes).as_text())


def _described(value: Any) -> Any:
    """A config's value as JSON, which a field that a later release adds does not change."""
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if (fields := _set_fields(value)) is not None:
        return {name: _described(item) for name, item in fields.items()}
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return getattr(value, "__qualname__", None) or plain(value)  # a function's repr has an address


def _of_tokenizer(tokenizer: Tokenizer) -> str:
    """What decides a text's tokens, besides the vocabulary."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = json.loads(backend.to_str()) if backend else {}
    steps = [parts.get(name) for name in _TOKENIZER_STEPS]
    return _digest([steps, tokenizer.bos_token, tokenizer.eos_token])


def details_of(model: Any) -> dict[str, Any]:
    """What can be edited in a loaded model apart from its weights. A folder's files cover it."""
    params = model.params if isinstance(model, LLMEngine) else model
    if not isinstance(params, Params):
        return {}
    details = {}
    for part, record in (("config", params.config.unpadded), ("generation", params.generation)):
        for name, value in _described(record).items():
            details[f"{part}.{name}"] = _digest(value) if isinstance(value, dict | list) else value
    if code := _of_code(params):
        details["the model's code"] = code
    if params.tokenizer is not None:
        details["the model's tokenizer"] = _of_tokenizer(params.tokenizer)
    # `None` is left out of what is stored, where it would pass for a default.
    return {name: "None" if value is None else value for name, value in details.items()}


def stored(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts as JSON. `None` is left out, so an option that is added later changes nothing."""

    def value_of(name: str, value: Any) -> Any:
        if name in ("interventions", "logits_processors"):
            raise ValueError(f"A job with {name} cannot be resumed safely. Leave out output=.")
        if isinstance(value, StructuredOutputsParams):
            form = dict(vars(value))
            if hasattr(value.json, "model_json_schema"):
                form["json"] = value.json.model_json_schema()
            return json.dumps(stored(form))  # the order of keys matters
        return plain(str(value) if isinstance(value, Path) else value)

    return {name: value_of(name, value) for name, value in facts.items() if value is not None}
