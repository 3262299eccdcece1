"""A checkpoint's config and generation defaults, read with transformers."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.models import GenerationDefaults
from atom_jax.models.families.base import HFConfig

Fields = Mapping[str, Any]  # of a JSON file, such as config.json

CONFIG, GENERATION = "config.json", "generation_config.json"
LAYER_TYPES = "full_attention", "sliding_attention"  # that may each have a RoPE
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


def without(fields: Fields, *names: str) -> dict[str, Any]:
    """A copy of the fields that lacks those names."""
    return {name: value for name, value in fields.items() if name not in names}


def is_by_layer_type(rope_parameters: object) -> bool:
    """Whether `rope_parameters` holds a dict for each type of layer."""
    return isinstance(rope_parameters, Mapping) and not rope_parameters.keys().isdisjoint(
        LAYER_TYPES
    )


def is_listed(model_type: object) -> bool:
    """Whether transformers has a config class, and so defaults, for that `model_type`."""
    return isinstance(model_type, str) and model_type in import_transformers().CONFIG_MAPPING


def _unlisted_config(fields: Fields) -> HFConfig:
    """The fields as attributes, for a registered family that transformers does not know."""
    rope = {"rope_theta": fields.get("rope_theta", 1e4), **(fields.get("rope_scaling") or {})}
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("partial_rotary_factor", fields.get("partial_rotary_factor"))
    defaults = {"dtype": fields.get("torch_dtype"), "eos_token_id": None, "rope_parameters": rope}
    return SimpleNamespace(**defaults | dict(fields))


def read_config_fields(files: ModelFiles, trust_remote_code: bool) -> dict[str, Any]:
    """The fields of config.json, or those that its own config class gives, if that is trusted."""
    fields = read_json(files.require(files.config_name))
    if trust_remote_code and "AutoConfig" in (fields.get("auto_map") or {}):
        config = import_transformers().AutoConfig.from_pretrained(
            files.name, trust_remote_code=True, **files.keywords
        )
        return config.to_dict()
    return fields


def default_config(model_type: str) -> HFConfig | None:
    """transformers' config with no field given, or `None` if it does not know the type."""
    return import_transformers().CONFIG_MAPPING[model_type]() if is_listed(model_type) else None


def parse_config(fields: Fields, model: str) -> HFConfig:
    """transformers' config object, which supplies the defaults for fields left out."""
    fields = copy.deepcopy(dict(fields))  # transformers edits it
    fields.pop("quantization_config", None)
    try:
        if fields.get("head_dim", 0) is None:
            fields["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
        if not is_listed(fields["model_type"]):
            return _unlisted_config(fields)
        return import_transformers().AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise several unrelated types
        raise ValueError(
            f"The config.json of {model} is not a valid config: {error}. Correct that field."
        ) from error


def read_generation_fields(files: ModelFiles) -> dict[str, Any]:
    """The fields of generation_config.json, or none if there is no such file."""
    return read_json(path) if (path := files.find(GENERATION)) else {}


def generation_defaults(fields: Fields, hf_config: HFConfig) -> GenerationDefaults:
    """The defaults in generation_config.json. The config gives the end token if that does not."""
    eos = fields.get("eos_token_id")
    eos = hf_config.eos_token_id if eos is None else eos
    eos = [eos] if isinstance(eos, int) else eos or []
    stated = [name for name in _SAMPLING_FIELDS if fields.get(name) is not None]
    sampling = tuple((_SAMPLING_FIELDS[name], fields[name]) for name in stated)
    return GenerationDefaults(tuple(eos), sampling)


def with_generation_options(
    defaults: GenerationDefaults, source: str | os.PathLike[str], overrides: Fields
) -> GenerationDefaults:
    """The defaults under `generation_config` and `override_generation_config`."""
    if source == "vllm":
        defaults = dataclasses.replace(defaults, sampling=())
    elif source != "auto":
        if not (path := Path(source, GENERATION).expanduser()).is_file():
            raise ValueError(
                f"generation_config must be auto, vllm, or a folder with a {GENERATION}; "
                f"got {str(source)!r}"
            )
        own_end = SimpleNamespace(eos_token_id=defaults.eos_token_ids)
        defaults = generation_defaults(read_json(path), own_end)
    changes = {_SAMPLING_FIELDS.get(name, name): value for name, value in overrides.items()}
    return dataclasses.replace(
        defaults, sampling=tuple((dict(defaults.sampling) | changes).items())
    )


def generation_fields(defaults: GenerationDefaults, original: Fields) -> dict[str, Any]:
    """A generation_config.json with these defaults, and whatever else the original one said."""
    fields = {name: value for name, value in original.items() if name not in _SAMPLING_FIELDS}
    sampling = dict(defaults.sampling)
    fields |= {name: sampling[ours] for name, ours in _SAMPLING_FIELDS.items() if ours in sampling}
    if defaults.eos_token_ids or "eos_token_id" in fields:
        fields["eos_token_id"] = list(defaults.eos_token_ids)
    return fields
