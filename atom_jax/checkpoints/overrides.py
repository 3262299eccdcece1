"""`hf_overrides`: changes to the fields of config.json. Only what they name changes."""

import contextlib
from collections.abc import Mapping
from typing import Any

from atom_jax.checkpoints import metadata
from atom_jax.checks import refuse_unknown
from atom_jax.models.families import FAMILIES

Fields = Mapping[str, Any]

_BESIDE_SCALING = "rope_theta", "partial_rotary_factor"
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}
# Any config.json may have these, though transformers' config classes do not list them.
_COMMON_KEYS = (
    *("model_type", "auto_map", "is_causal", "quantization_config", "transformers_weights"),
    *("dtype", "torch_dtype", "eos_token_id"),
)
_ROPE_KEYS = "rope_scaling", "rope_parameters", *_BESIDE_SCALING


def apply_overrides(stored: Fields, overrides: Fields | None, model: str) -> dict[str, Any]:
    """The stored fields with the overrides merged in. A key that nothing reads is refused."""
    stored = _one_rope_spelling(stored)
    if not overrides:
        return stored
    changes = _rope_changes(overrides)
    for name in changes.keys() & _BESIDE_SCALING:
        if name in (stored.get("rope_scaling") or ()):  # there it would take precedence
            stored["rope_scaling"] = _without(stored["rope_scaling"], name)

    defaults = metadata.default_config(changes.get("model_type", stored.get("model_type")))
    aliases = {"torch_dtype": "dtype", **getattr(defaults, "attribute_map", {})}
    for name, value in overrides.items():
        spellings = [key for key in stored if aliases.get(key, key) == aliases.get(name, name)]
        changes |= {key: value for key in spellings if key != name}
    fields = _merged(stored, changes)

    known = {*stored, *_COMMON_KEYS, *aliases, *(vars(defaults) if defaults else ())}
    if defaults is None or "rope_parameters" in known:
        known.update(_ROPE_KEYS)
    if not known.issuperset(overrides):
        refuse_unknown(overrides, known | _keys_read(fields, model), "hf_overrides key")
    if changes.get("rope_scaling"):
        _check_scaling_keys(changes["rope_scaling"], _kind(fields["rope_scaling"]) or "default")
    return fields


def _without(fields: Fields, *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _one_rope_spelling(stored: Fields) -> dict[str, Any]:
    """The stored fields under the older keys: `rope_theta` beside `rope_scaling`."""
    fields = _without(stored, "rope_parameters")
    if "rope_parameters" in stored:
        parameters = stored["rope_parameters"] or {}
        fields |= {name: parameters[name] for name in _BESIDE_SCALING if name in parameters}
        scaling = _without(parameters, *_BESIDE_SCALING)
        fields["rope_scaling"] = fields.get("rope_scaling") or scaling or None
    return fields


def _rope_changes(overrides: Fields) -> dict[str, Any]:
    """The overrides under the older keys. They name `rope_scaling` only if they change it."""
    changes = _without(overrides, "rope_parameters", "rope_scaling")
    for spelling in ("rope_parameters", "rope_scaling"):
        parameters = overrides.get(spelling, {})
        if parameters is None:
            changes.setdefault("rope_scaling", None)
        elif not isinstance(parameters, Mapping):
            raise TypeError(f"{spelling} in hf_overrides must be a dict or None: {parameters!r}")
        else:
            changes |= {name: parameters[name] for name in _BESIDE_SCALING if name in parameters}
            if scaling := _without(parameters, *_BESIDE_SCALING):
                changes["rope_scaling"] = (changes.get("rope_scaling") or {}) | scaling
    return changes


def _kind(fields: Fields) -> str | None:
    """Which RoPE scaling or quantisation a nested dict describes, if it says."""
    return fields.get("rope_type") or fields.get("type") or fields.get("quant_method")


def _merged(stored: Fields, changes: Fields) -> dict[str, Any]:
    """Nested dicts are merged too, unless the new one is of another kind than the old."""
    fields = dict(stored)
    for name, new in changes.items():
        old = stored.get(name)
        nested = isinstance(old, Mapping) and isinstance(new, Mapping)
        if nested and _kind(new) in (None, _kind(stored[name])):
            fields[name] = _merged(stored[name], new)
        else:
            fields[name] = new
    return fields


def _check_scaling_keys(changes: Fields, kind: str) -> None:
    if kind in _SCALING_KEYS:  # any other is refused by name when RoPE is built
        known = "rope_type", "type", "original_max_position_embeddings", *_BESIDE_SCALING
        subject = f"hf_overrides key for RoPE of type {kind!r}:"
        refuse_unknown(changes, (*known, *_SCALING_KEYS[kind]), subject)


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
        FAMILIES[hf_config.model_type].configure(Recorder())
    return read
