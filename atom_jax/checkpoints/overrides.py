"""`hf_overrides`: changes to the fields of config.json. Only what they name changes."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

from atom_jax.checkpoints import metadata, pooling, unsupported
from atom_jax.checkpoints.metadata import Fields
from atom_jax.checkpoints.rope_overrides import apply_rope_overrides, rope_keys
from atom_jax.checks import is_integer, refuse_unknown

# Any config.json may have these, though transformers' config classes do not list them.
_COMMON_KEYS = (
    *("model_type", "auto_map", "is_causal", "quantization_config", "transformers_weights"),
    *("dtype", "torch_dtype", "eos_token_id"),
)


def apply_overrides(stored: Fields, overrides: Fields | None, model: str) -> dict[str, Any]:
    """The stored fields with the overrides merged in. A key that nothing reads is refused."""
    overrides = overrides or {}
    unsupported.find_family({**stored, **overrides}, model)
    model_type = overrides.get("model_type", stored.get("model_type"))
    if not metadata.is_listed(model_type) and metadata.is_listed(stored.get("model_type")):
        # A registered name brings no defaults, so it keeps those of the type that it replaces.
        stored = {**stored, **metadata.parse_config(stored, model).to_diff_dict()}
    fields = apply_rope_overrides(stored, overrides, model_type)
    if not overrides:
        return fields

    defaults = metadata.default_config(model_type)
    aliases = {"torch_dtype": "dtype", **getattr(defaults, "attribute_map", {})}
    changes = metadata.without(overrides, *rope_keys(model_type))
    for name, value in list(changes.items()):
        spellings = [key for key in stored if aliases.get(key, key) == aliases.get(name, name)]
        changes |= dict.fromkeys(spellings, value)
    if is_integer(count := changes.get("num_hidden_layers")):
        fields = _of_first_layers(fields, count)
    fields = _merged(fields, changes)

    known = {*stored, *_COMMON_KEYS, pooling.FIELD, *aliases, *(vars(defaults) if defaults else ())}
    if defaults is None or "rope_parameters" in known:
        known.update(rope_keys(model_type))
    if not known.issuperset(overrides):
        refuse_unknown(overrides, known | _keys_read(fields, model), "hf_overrides key")
    return fields


def overrides_made_by(edit: Callable[[Any], Any], stored: Fields, model: str) -> dict[str, Any]:
    """The fields that a function changes in transformers' config, in place or in its result."""

    def fields_of(config: Any) -> dict[str, Any]:
        return copy.deepcopy(config.to_dict() if hasattr(config, "to_dict") else vars(config))

    config = metadata.parse_config(stored, model)
    if "quantization_config" in stored:
        config.quantization_config = copy.deepcopy(stored["quantization_config"])
    before = fields_of(config)
    return _differences(before, fields_of(edit(config) or config))


def _differences(before: Fields, after: Fields) -> dict[str, Any]:
    changes = {name: after.get(name) for name in {**before, **after}}
    changes = {name: value for name, value in changes.items() if value != before.get(name)}
    if changes.get("text_config") and before.get("text_config"):
        changes["text_config"] = _differences(before["text_config"], after["text_config"])
    return changes


def _of_first_layers(fields: Fields, count: Any) -> dict[str, Any]:
    """The fields without what they say of the layers from `count` on."""
    kept = dict(fields)
    if kinds := fields.get("layer_types"):
        kept["layer_types"] = kinds[:count]
    if by_layer := fields.get("per_layer_config"):
        kept["per_layer_config"] = {at: own for at, own in by_layer.items() if int(at) < count}
    if with_ngrams := fields.get("ple_layer_ids"):  # Qwen4's, which count from 1
        kept["ple_layer_ids"] = [number for number in with_ngrams if number <= count]
    return kept


def _kind(fields: Fields) -> str | None:
    """What a nested dict describes, such as which quantisation, if it says."""
    return fields.get("type") or fields.get("quant_method")


def _merged(stored: Fields, changes: Fields) -> dict[str, Any]:
    """The changed fields. A nested dict is merged too, unless the new one is of another kind."""
    fields = dict(stored)
    for name, new in changes.items():
        old = stored.get(name)
        nested = isinstance(old, Mapping) and isinstance(new, Mapping)
        if nested and _kind(new) in (None, _kind(stored[name])):
            fields[name] = _merged(stored[name], new)
        else:
            fields[name] = new
    return fields


def _keys_read(fields: Fields, model: str) -> set[str]:
    """What the family reads of the config, which may be more than transformers declares."""
    hf_config = metadata.parse_config(fields, model)
    read = set()

    class Recorder:
        def __getattr__(self, name: str) -> Any:
            read.add(name)
            return getattr(hf_config, name)

    # The key that it misses may be the misspelt one, which is the better thing to report.
    with contextlib.suppress(AttributeError):
        unsupported.find_family(fields, model).configure(Recorder())
    return read
