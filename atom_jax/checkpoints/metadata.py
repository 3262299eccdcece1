"""A checkpoint's config and generation defaults, read with transformers."""

import copy
import functools
import os
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.models import GenerationDefaults
from atom_jax.models.families import FAMILIES

CONFIG, GENERATION = "config.json", "generation_config.json"
_SAME_NAMES = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
_SAMPLING_FIELDS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}


@functools.cache
def import_transformers() -> ModuleType:
    """Import transformers late, since it is slow, and without its advice to install PyTorch."""
    quiet = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
    was_set = quiet in os.environ
    os.environ.setdefault(quiet, "1")
    try:
        import transformers
    finally:
        if not was_set:
            del os.environ[quiet]
    return transformers


def _unlisted_config(fields: Mapping[str, Any]) -> Any:
    """For a registered family that transformers does not know: the fields as attributes."""
    rope = {"rope_theta": fields.get("rope_theta", 1e4), **(fields.get("rope_scaling") or {})}
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("partial_rotary_factor", fields.get("partial_rotary_factor"))
    defaults = {"dtype": fields.get("torch_dtype"), "eos_token_id": None, "rope_parameters": rope}
    return SimpleNamespace(**defaults | dict(fields))


def read_config_fields(files: ModelFiles, trust_remote_code: bool) -> dict[str, Any]:
    fields = read_json(files.require(files.config_name))
    if trust_remote_code and "AutoConfig" in (fields.get("auto_map") or {}):
        config = import_transformers().AutoConfig.from_pretrained(
            files.name,
            revision=files.revision,
            local_files_only=files.offline,
            trust_remote_code=True,
        )
        return config.to_dict()
    return fields


def default_config(model_type: object) -> Any:
    """transformers' config with no field given, or `None` if it does not know the type."""
    classes = import_transformers().CONFIG_MAPPING
    return classes[model_type]() if isinstance(model_type, str) and model_type in classes else None


def parse_config(fields: Mapping[str, Any], model: str) -> Any:
    """transformers' config object, which supplies the defaults for fields left out."""
    if not isinstance(kind := fields.get("model_type"), str) or kind not in FAMILIES:
        raise ValueError(
            f"{model} has model_type {kind!r}, which is not supported. "
            f"The known ones are {', '.join(FAMILIES)}; atom_jax.register_model adds others."
        )
    fields = copy.deepcopy(dict(fields))  # transformers edits it
    fields.pop("quantization_config", None)
    try:
        if fields.get("head_dim", 0) is None:
            fields["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
        if kind not in import_transformers().CONFIG_MAPPING:  # so it has no defaults
            return _unlisted_config(fields)
        return import_transformers().AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise several unrelated types
        raise ValueError(
            f"The config.json of {model} is not a valid config: {error}. Correct that field."
        ) from error


def read_generation_fields(files: ModelFiles) -> dict[str, Any]:
    return read_json(path) if (path := files.find(GENERATION)) else {}


def generation_defaults(fields: Mapping[str, Any], hf_config: Any) -> GenerationDefaults:
    eos = fields.get("eos_token_id")
    eos = hf_config.eos_token_id if eos is None else eos
    eos = [eos] if isinstance(eos, int) else eos or []
    stated = [name for name in _SAMPLING_FIELDS if fields.get(name) is not None]
    sampling = tuple((_SAMPLING_FIELDS[name], fields[name]) for name in stated)
    return GenerationDefaults(tuple(eos), sampling)


def generation_fields(defaults: GenerationDefaults, original: Mapping[str, Any]) -> dict[str, Any]:
    """The file that gives these defaults, with whatever else the original one said."""
    fields = {name: value for name, value in original.items() if name not in _SAMPLING_FIELDS}
    sampling = dict(defaults.sampling)
    fields |= {name: sampling[ours] for name, ours in _SAMPLING_FIELDS.items() if ours in sampling}
    if defaults.eos_token_ids or "eos_token_id" in fields:
        fields["eos_token_id"] = list(defaults.eos_token_ids)
    return fields
