"""What must be the same for a job to resume. Progress files store it, so its form is fixed."""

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
from atom_jax.config import parse_options
from atom_jax.engine import LLMEngine
from atom_jax.entrypoints.batch.cells import plain
from atom_jax.entrypoints.batch.tables import file_digest
from atom_jax.models import Params
from atom_jax.requests import StructuredOutputsParams

_TOKENIZER_FILES = ["tokenizer*", "vocab.json", "merges.txt", "tekken.json", "chat_template.*"]
_TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json"]
_MODEL_FILES = "generation_config.json", "*.safetensors", "pytorch_model*.bin", *_TOKENIZER_FILES


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def _of_files(name: Any, revision: str | None, only_tokenizer: bool = False) -> str:
    """A folder is known by its contents, so it may be moved or downloaded again."""
    files = ModelFiles(name, revision)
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
    """Of the bits and their places. Sums of integers come out alike on every device."""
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


def of_model(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The model, and those engine options that change its answers by more than rounding."""
    loading, *_, running = parse_options(options)
    if isinstance(model, LLMEngine):
        model, running = model.params, model._engine.options
    found: dict[str, Any] = {
        "model": _of_params(model)
        if isinstance(model, Params)
        else _of_files(model, loading.revision),
        "tokenizer": loading.tokenizer and _of_files(loading.tokenizer, None, True),
        "max_model_len": running.max_model_len,
        "kv_cache_dtype": running.kv_cache_dtype,
    }
    names = "dtype", "load_format", "quantization", "skip_tokenizer_init", "hf_overrides"
    return found | {name: getattr(loading, name) for name in names}


def stored(facts: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON. `None` is left out, so an option that is added later changes nothing."""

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
