"""`hf_overrides` for RoPE, which config.json can spell in several ways.

The older keys are `rope_theta` and `partial_rotary_factor` beside a `rope_scaling` dict. The newer
`rope_parameters` holds all of them, or holds such a dict for each type of layer.
"""

from collections.abc import Mapping
from typing import Any

from atom_jax.checkpoints.metadata import LAYER_TYPES, Fields, is_by_layer_type, without
from atom_jax.checks import refuse_unknown

_BESIDE_SCALING = "rope_theta", "partial_rotary_factor"
_COMMON_KEYS = "rope_scaling", "rope_parameters", *_BESIDE_SCALING
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}
_UNSCALED = {"rope_type": "default"}

_BY_LAYER_TYPE = "gemma3_text", "olmo3"  # whichever way their config.json spells RoPE
_SLIDING_THETA = "rope_local_base_freq"  # Gemma 3's older key for its windowed layers
# GPT-NeoX reads older keys of its own, and passes over the common ones.
_NEOX_KEYS = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
_OWN_KEYS = {"gemma3_text": (_SLIDING_THETA,), "gpt_neox": tuple(_NEOX_KEYS)}


def rope_keys(model_type: str) -> tuple[str, ...]:
    """The keys of config.json that describe RoPE in a model of that type."""
    return *_COMMON_KEYS, *_OWN_KEYS.get(model_type, ())


def apply_rope_overrides(stored: Fields, overrides: Fields, model_type: str) -> dict[str, Any]:
    """The stored fields, with those of the overrides that describe RoPE merged in."""
    changes = {name: overrides[name] for name in rope_keys(model_type) if name in overrides}
    if not changes and "rope_parameters" not in stored:
        return dict(stored)
    if model_type in _BY_LAYER_TYPE or is_by_layer_type(stored.get("rope_parameters")):
        return _merge_by_layer_type(stored, changes)
    if model_type == "gpt_neox":
        stored = _renamed(without(stored, *_BESIDE_SCALING), _NEOX_KEYS)
        fields = _merge(stored, _renamed(changes, _NEOX_KEYS))
        return _renamed(fields, {common: own for own, common in _NEOX_KEYS.items()})
    fields = _merge(stored, changes)
    if model_type == "ministral3" and fields.get("rope_scaling", {}) is None:
        fields["rope_scaling"] = dict(_UNSCALED)  # it would take `None` for its default, YaRN
    return fields


def _renamed(fields: Fields, new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _beside_scaling(parameters: Fields) -> dict[str, Any]:
    return {name: parameters[name] for name in _BESIDE_SCALING if name in parameters}


def _type_of(scaling: Fields) -> str | None:
    return scaling.get("rope_type") or scaling.get("type")


def _merge(stored: Fields, changes: Fields) -> dict[str, Any]:
    """The stored fields with the changes to one RoPE, which is written under the older keys."""
    fields = without(stored, "rope_parameters")
    if "rope_parameters" in stored:
        parameters = stored["rope_parameters"] or {}
        scaling = without(parameters, *_BESIDE_SCALING)
        fields |= _beside_scaling(parameters)
        fields["rope_scaling"] = fields.get("rope_scaling") or scaling or None

    beside = _beside_scaling(changes)
    new_scaling: dict[str, Any] = {}
    for spelling in ("rope_parameters", "rope_scaling"):
        parameters = changes.get(spelling, {})
        if parameters is None:
            fields["rope_scaling"] = None
        elif isinstance(parameters, Mapping):
            beside |= _beside_scaling(parameters)
            new_scaling |= without(parameters, *_BESIDE_SCALING)
        else:
            raise TypeError(f"{spelling} in hf_overrides must be a dict or None: {parameters!r}")

    if fields.get("rope_scaling"):  # a key in there would take precedence over the new value
        fields["rope_scaling"] = without(fields["rope_scaling"], *beside)
    if new_scaling:
        fields["rope_scaling"] = _merge_scaling(fields.get("rope_scaling") or {}, new_scaling)
    return fields | beside


def _merge_scaling(old: Fields, new: Fields) -> dict[str, Any]:
    """A scaling of another type replaces the old one. A key that its type lacks is refused."""
    kept = old if _type_of(new) in (None, _type_of(old)) else {}
    scaling = {**kept, **new}
    rope_type = _type_of(scaling) or "default"
    if rope_type in _SCALING_KEYS:  # any other is refused by name when RoPE is built
        known = "rope_type", "type", "original_max_position_embeddings", *_BESIDE_SCALING, *old
        subject = f"hf_overrides key for RoPE of type {rope_type!r}:"
        refuse_unknown(new, (*known, *_SCALING_KEYS[rope_type]), subject)
    return scaling


def _merge_by_layer_type(stored: Fields, changes: Fields) -> dict[str, Any]:
    """The stored fields with the changes, and `rope_parameters` for each type of layer."""
    if is_by_layer_type(changes.get("rope_parameters")):
        refuse_unknown(changes["rope_parameters"], LAYER_TYPES, "layer type in rope_parameters")
    parameters = {}
    for layer_type in LAYER_TYPES:
        merged = _merge(_of_layer_type(stored, layer_type), _of_layer_type(changes, layer_type))
        parameters[layer_type] = _beside_scaling(merged) | (merged.get("rope_scaling") or _UNSCALED)
    return without(stored, *_COMMON_KEYS, _SLIDING_THETA) | {"rope_parameters": parameters}


def _of_layer_type(fields: Fields, layer_type: str) -> dict[str, Any]:
    """The keys for one type's RoPE. As in transformers, the common ones are full attention's."""
    if layer_type == "full_attention":
        own = {name: fields[name] for name in _COMMON_KEYS if name in fields}
    else:
        own = {"rope_theta": fields[_SLIDING_THETA]} if _SLIDING_THETA in fields else {}
    if is_by_layer_type(fields.get("rope_parameters")):
        own["rope_parameters"] = fields["rope_parameters"].get(layer_type, {})
    return own
