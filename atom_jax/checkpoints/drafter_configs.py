"""A drafter's config.json, as SpecForge, EAGLE, z-lab's DFlash and speculators write it.

All but speculators write a flat config of a Llama or a Qwen3 with a few more fields. speculators
nests that under `transformer_layer_config`, and counts the target's layers from their inputs.
"""

from collections.abc import Mapping
from typing import Any, cast, get_args

from atom_jax.checkpoints import metadata
from atom_jax.checkpoints.metadata import Fields
from atom_jax.checks import is_integer
from atom_jax.models.drafters.config import DrafterConfig, Method
from atom_jax.models.drafters.dflash import DFlash
from atom_jax.models.drafters.eagle3 import Eagle3
from atom_jax.models.families import llama

# Relatives of the two methods, by a part of their architecture's name.
_OTHER_KINDS = "PEagle", "Domino", "DSpark", "DFlash2", "Medusa"
# What our drafters lack, and the fields that call for it.
_MISSING_BY_FIELD = {
    "quantised weights": ("quantization_config",),
    "latent attention": ("kv_lora_rank",),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "a head that reads earlier drafts": ("projector_type", "selector_rank"),
    "convolutions": ("conv_kernel_size",),
    "attention sinks": ("attention_sink_bias", "add_swa_attention_sink_bias"),
    "drafts from a block's first position": ("sample_from_anchor", "shift_label"),
    "parallel drafting": ("parallel_drafting",),
}


def _flattened(fields: Fields, model: str) -> dict[str, Any]:
    """The fields with those of the nested configs among them. A null counts as left out."""
    flat = dict(fields)
    for name in ("transformer_layer_config", "eagle_config", "dflash_config"):
        if not isinstance(nested := fields.get(name) or {}, Mapping):
            raise ValueError(f"{name} in the config.json of {model} must be an object. Correct it.")
        flat |= nested
    return {name: value for name, value in flat.items() if value is not None}


def method_of(fields: Fields, model: str) -> Method | None:
    """The method that a config.json is a drafter for, or `None` if it does not say it is one."""
    architectures = " ".join(map(str, fields.get("architectures") or ())).lower()
    others = (kind for kind in _OTHER_KINDS if kind.lower() in architectures)
    kind = fields.get("speculators_model_type") or next(others, None)
    if kind in get_args(Method):
        return cast(Method, kind)
    if kind is not None:
        raise ValueError(
            f"{model} is a {kind} drafter, which is not supported. Use an EAGLE-3 or a DFlash one."
        )
    if "dflash" in architectures or fields.get("dflash_config"):
        return "dflash"
    return "eagle3" if "eagle3" in architectures or fields.get("draft_vocab_size") else None


def _refuse_missing_features(flat: Fields, method: Method, model: str) -> None:
    missing = [
        f"{feature} ({name})"
        for feature, names in _MISSING_BY_FIELD.items()
        for name in names
        if flat.get(name)
    ]
    if flat.get("use_aux_hidden_state") is False:
        missing.append("only the target's last hidden state (use_aux_hidden_state)")
    if method == "eagle3" and flat.get("num_hidden_layers") != 1:
        missing.append(f"num_hidden_layers={flat.get('num_hidden_layers')!r} in place of 1")
    if missing:
        raise ValueError(
            f"{model} cannot be run as a drafter of the method {method!r}: it has "
            f"{', '.join(missing)}. Use another drafter, or another method."
        )


def _feature_layers(
    fields: Fields, flat: Fields, method: Method, target_layers: int, model: str
) -> tuple[int, ...]:
    """The target's layers whose outputs the drafter reads."""
    eagle_ids = "eagle_aux_hidden_state_layer_ids"
    # At the top level, as in speculators and vLLM, ids name the layers whose inputs it reads.
    by_input = fields.get(eagle_ids) or fields.get("aux_hidden_state_layer_ids")
    if stated := by_input or flat.get(eagle_ids) or flat.get("target_layer_ids"):
        if not isinstance(stated, list) or not all(map(is_integer, stated)):
            raise ValueError(f"The layer ids of {model} must be a list of integers: {stated!r:.60}")
        return tuple(layer - 1 if by_input else layer for layer in stated)
    if method == "eagle3":
        return 1, target_layers // 2 - 1, target_layers - 4
    # DFlash spreads one for each of its own layers from layer 1 to the third from the end.
    if (count := flat["num_hidden_layers"]) == 1:
        return (target_layers // 2,)
    return tuple(round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count))


def _windows(flat: Fields, count: int, model: str) -> list[int | None]:
    """Each layer's window. Many configs have a `sliding_window` that no layer uses."""
    kinds = flat.get("layer_types") or ["full_attention"] * count
    if len(kinds) < count or not set(kinds) <= set(metadata.LAYER_TYPES):
        raise ValueError(
            f"The layer_types of {model} must be {' or '.join(metadata.LAYER_TYPES)} for each of "
            f"its {count} layers; got {kinds!r:.100}"
        )
    sliding = [kind == "sliding_attention" for kind in kinds[:count]]
    if flat.get("use_swa") and not any(sliding):
        sliding = [True] * count
    window = flat.get("swa_window_size") or flat.get("sliding_window")
    if any(sliding) and not is_integer(window):
        raise ValueError(f"{model} has sliding layers, but no sliding_window. Correct config.json.")
    return [window if slides else None for slides in sliding]


def _causal_layers(flat: Fields, count: int) -> tuple[int, ...]:
    """The DFlash layers in which a block is causal: unless the config says, the sliding ones."""
    if (stated := flat.get("is_causal", flat.get("causal"))) is not None:
        return tuple(range(count)) if stated else ()
    kinds = () if flat.get("sliding_window_non_causal") else flat.get("layer_types", ())
    return tuple(index for index, kind in enumerate(kinds[:count]) if kind == "sliding_attention")


def _recommended_drafts(flat: Fields) -> int | None:
    proposals = flat.get("speculators_config", {}).get("proposal_methods") or [{}]
    whole_block = flat["block_size"] - 1 if is_integer(flat.get("block_size")) else None
    return proposals[0].get("speculative_tokens") or whole_block


def _method_fields(flat: Fields, method: Method, hf: Any, model: str) -> dict[str, Any]:
    """The fields of a `DrafterConfig` that only one of the methods has."""
    if method == "eagle3":
        switches = "norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"
        return {"architecture": Eagle3} | {name: flat.get(name, False) for name in switches}
    mask_token_id: Any = flat.get("mask_token_id")
    if not is_integer(mask_token_id) or not 0 <= mask_token_id < hf.vocab_size:
        raise ValueError(
            f"The mask_token_id of {model} is {mask_token_id!r}, but DFlash needs a token of the "
            "vocabulary. Put the one that it was trained with in config.json."
        )
    causal_layers = _causal_layers(flat, hf.num_hidden_layers)
    return {"architecture": DFlash, "mask_token_id": mask_token_id, "causal_layers": causal_layers}


def read_config(fields: Fields, method: Method, target_layers: int, model: str) -> DrafterConfig:
    """A drafter's config, as far as config.json tells it.

    It is taken to borrow the target's embeddings and head if they would fit. Only its tensors tell
    whether it does.
    """
    flat = _flattened(fields, model)
    _refuse_missing_features(flat, method, model)
    if flat.get("num_target_layers", target_layers) != target_layers:
        raise ValueError(
            f"{model} is for a model of {flat['num_target_layers']} layers (num_target_layers), "
            f"but this one has {target_layers}. Use a drafter that was trained for this model."
        )
    # SpecForge's EAGLE-3 is a Llama layer, even where its config has the target's `model_type`.
    named_llama = "llama" in str(fields.get("architectures")).lower()
    is_qwen3 = flat.get("model_type") == "qwen3" and not named_llama
    layer_fields = metadata.without(fields.get("transformer_layer_config") or fields, "layer_types")
    hf = metadata.parse_config(
        layer_fields | {"model_type": "qwen3" if is_qwen3 else "llama"}, model
    )

    draft_vocab_size = flat.get("draft_vocab_size", hf.vocab_size)
    if not is_integer(draft_vocab_size) or not 0 < draft_vocab_size <= hf.vocab_size:
        raise ValueError(
            f"The draft_vocab_size of {model} must be from 1 to its vocab_size of {hf.vocab_size}; "
            f"got {draft_vocab_size!r}. Correct config.json."
        )
    target_hidden_size = flat.get("target_hidden_size", hf.hidden_size)
    same_width = target_hidden_size == hf.hidden_size
    model_fields = llama.fields_of(
        hf,
        _windows(flat, hf.num_hidden_layers, model),
        vocab_size=draft_vocab_size,
        tied_embeddings=same_width and draft_vocab_size == hf.vocab_size,
        qk_norm=is_qwen3 or method == "dflash",
        qkv_bias=hf.attention_bias,
        out_bias=hf.attention_bias,
        mlp_bias=flat.get("mlp_bias", False),
    )
    with_count = flat | {"num_hidden_layers": hf.num_hidden_layers}
    return DrafterConfig(
        method=method,
        target_vocab_size=hf.vocab_size,
        target_hidden_size=target_hidden_size,
        feature_layers=_feature_layers(fields, with_count, method, target_layers, model),
        own_embeddings=not same_width,
        num_speculative_tokens=_recommended_drafts(flat),
        **model_fields,
        **_method_fields(flat, method, hf, model),
    )
