"""The text model inside a multimodal checkpoint, as the text-only checkpoint that it could be."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from atom_jax.checkpoints import metadata
from atom_jax.checkpoints.metadata import Fields
from atom_jax.models.families import FAMILIES


class TextModel(NamedTuple):
    """The causal language model of transformers that computes what a wrapped text model does."""

    model_type: str
    class_name: str
    unread_fields: tuple[str, ...] = ()  # which that class applies, and the multimodal one does not
    own_fields: tuple[str, ...] = ()  # that bear on its maths, so the wrapper's do not replace them


# By the checkpoint's `model_type`, and then by that of its `text_config`.
WRAPPERS = {
    "gemma3": {
        "gemma3_text": TextModel("gemma3_text", "Gemma3ForCausalLM", ("final_logit_softcapping",)),
    },
    "gemma4": {"gemma4_text": TextModel("gemma4_text", "Gemma4ForCausalLM")},
    "gemma4_unified": {
        "gemma4_unified_text": TextModel("gemma4_unified_text", "Gemma4UnifiedForCausalLM"),
    },
    "mistral3": {
        "mistral": TextModel("mistral", "MistralForCausalLM"),
        "ministral3": TextModel("ministral3", "Ministral3ForCausalLM"),
    },
    "qwen3_5": {"qwen3_5_text": TextModel("qwen3_5_text", "Qwen3_5ForCausalLM")},
    "qwen3_5_moe": {"qwen3_5_moe_text": TextModel("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")},
    "qwen4": {"qwen4_text": TextModel("qwen4_text", "Qwen4ForCausalLM")},
    "qwen4_moe": {
        "qwen4_moe_text": TextModel("qwen4_moe_text", "Qwen4MoeForCausalLM", (), ("eos_token_id",)),
    },
    "qwen3_vl": {
        "qwen3_vl_text": TextModel(
            "qwen3", "Qwen3ForCausalLM", ("layer_types", "sliding_window", "use_sliding_window")
        ),
    },
}
# Those that exist only as a part of a multimodal model, or as that part saved by itself.
_TEXT_ONLY = {
    model.model_type: model
    for inside in WRAPPERS.values()
    for model in inside.values()
    if model.model_type.endswith("_text")
}
# What the top level of config.json says of the whole checkpoint, and so of the text model too.
_OUTER_FIELDS = "auto_map", "eos_token_id", "quantization_config", "transformers_weights"
_PER_LAYER_SOURCES = "global_head_dim", "num_global_key_value_heads"  # Gemma 4's
# Qwen's multimodal models give a token three positions, which in text are equal.
_MROPE_KEYS = "mrope_section", "mrope_interleaved"

_VISION_TENSOR = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|vision_embedder|embed_vision"
    r"|audio_tower|embed_audio)\."
)
# Checkpoints are published with `language_model.model.`; transformers has `model.language_model.`.
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")


def is_wrapped(fields: Fields) -> bool:
    """Whether config.json is of a multimodal model that no registered family reads whole."""
    model_type = fields.get("model_type")
    return isinstance(model_type, str) and model_type in WRAPPERS and model_type not in FAMILIES


def text_fields(outer: Fields, model: str) -> dict[str, Any]:
    """The config.json of the text model alone, with transformers' defaults written out."""
    wrapper, text_models = metadata.parse_config(outer, model), WRAPPERS[outer["model_type"]]
    if (text_model := text_models.get(wrapper.text_config.model_type)) is None:
        raise ValueError(
            f"The text_config of {model} has model_type {wrapper.text_config.model_type!r}, but "
            f"inside {outer['model_type']} only {' or '.join(text_models)} is supported."
        )
    fields = metadata.without(wrapper.text_config.to_diff_dict(), *text_model.unread_fields)
    given = outer.get("text_config") or {}
    if "per_layer_config" in fields and "per_layer_config" not in given:
        # transformers has worked it out from other fields, which `hf_overrides` may yet change.
        del fields["per_layer_config"]
        fields |= {name: given[name] for name in _PER_LAYER_SOURCES if name in given}
    stated = metadata.without(outer, *text_model.own_fields)
    fields |= {name: stated[name] for name in _OUTER_FIELDS if stated.get(name) is not None}
    fields["rope_parameters"] = metadata.without(fields["rope_parameters"], *_MROPE_KEYS)
    fields["model_type"] = text_model.model_type
    fields["tie_word_embeddings"] = bool(wrapper.tie_word_embeddings)  # the head is the wrapper's
    if dtype := outer.get("dtype") or outer.get("torch_dtype"):
        fields["dtype"] = dtype
    return fields | {"architectures": _text_classes(outer, text_model)}


def is_unwrapped(fields: Fields) -> bool:
    """Whether config.json is of a text model that may have been saved out of a multimodal one.

    transformers then writes the wrapper's tensor names, and some versions its class too.
    """
    return isinstance(model_type := fields.get("model_type"), str) and model_type in _TEXT_ONLY


def with_text_class(fields: Fields) -> dict[str, Any]:
    """The config.json of a model that `is_unwrapped`, naming the text model's own class."""
    return {**fields, "architectures": _text_classes(fields, _TEXT_ONLY[fields["model_type"]])}


def _text_classes(fields: Fields, text_model: TextModel) -> list[str]:
    """Any other class, such as a classifier, is left to be refused by its name."""
    classes = [str(name) for name in fields.get("architectures") or ()]
    generates = not classes or any(name.endswith("ForConditionalGeneration") for name in classes)
    return [text_model.class_name] if generates else classes


def text_overrides(overrides: Fields | None) -> Fields | None:
    """`hf_overrides` for the text model, whose fields may be given bare or under `text_config`."""
    if not overrides or "text_config" not in overrides:
        return overrides
    if not isinstance(nested := overrides["text_config"], Mapping):
        raise TypeError(f"text_config in hf_overrides must be a dict; got {nested!r}")
    return {**nested, **metadata.without(overrides, "text_config")}


def text_tensor_name(stored_name: str) -> str | None:
    """A tensor's name within the text model, or `None` if it is for images or sound."""
    return None if _VISION_TENSOR.match(stored_name) else _TEXT_PREFIX.sub("", stored_name)
