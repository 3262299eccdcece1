"""Stored tensors that no weight is made from. Most would change the model, and are refused."""

import re

from atom_jax.checkpoints.model import StoredModel
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.models import ModelConfig, paths
from atom_jax.models.families import FAMILIES

# transformers computes these from the config, whatever is stored.
_BUFFERS = (
    *(".inv_freq", ".cos_cached", ".sin_cached", ".attn.bias", ".attn.masked_bias"),
    *(".attention.bias", ".attention.masked_bias"),
    *("position_ids", "decoder.version", "._extra_state", ".weight_shape"),
)
# These say how to round activations, which we keep in the model's own precision.
_ACTIVATION_SCALES = (
    *("input_scale", "activation_scale", ".output_scale", ".q_scale", ".prob_scale"),
    *(f".{what}_zero_point" for what in ("input", "output", "q", "k", "v")),
)
# Value heads and draft heads read the model, and feed nothing back into its logits.
_OTHER_HEADS = "v_head.", "value_head.", "multiple_choice_head.", "medusa_head.", "mtp."
# AutoGPTQ stores a bias of zeros for a layer that has none, and compressed-tensors zero points.
_HARMLESS_IF_ZERO = ".bias", ".weight_zero_point"
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")


def refuse_unused(model: StoredModel, stored: StoredTensors) -> None:
    """Refuse tensors that are left over, once all that the config needs is checked in `stored`."""
    for name, value in FAMILIES[model.config.model_type].constants(model.config).items():
        if (
            name in stored.entries
            and (stored.check(name, value.shape, ("int64",)).view() != value).any()
        ):
            raise stored.error(name, "is not what the config gives for it")
    unused = [name for name in stored.entries if name not in stored.checked]
    unused = [name for name in unused if not _is_harmless(name, stored)]
    passes_over = FAMILIES[model.config.model_type].passes_over
    unused = [name for name in unused if not passes_over(model.hf_config, name)]
    if unused and model.options.hf_overrides:
        unused = _not_dropped_on_purpose(unused, model)
    if unused:
        first = stored.entries[unused[0]]
        raise stored.error(
            unused[0],
            f"is one of {len(unused)} tensors that a {model.config.model_type} model with this "
            f"config has no use for, so it would not run as it was trained. If {first.name} is "
            "a leftover, remove it from the file; to run the first layers alone, pass "
            "hf_overrides={'num_hidden_layers': ...}",
        )


def _is_harmless(name: str, stored: StoredTensors) -> bool:
    if name.endswith(_BUFFERS + _ACTIVATION_SCALES) or name.startswith(_OTHER_HEADS):
        return True
    return name.endswith(_HARMLESS_IF_ZERO) and not stored.entries[name].view().any()


def _not_dropped_on_purpose(unused: list[str], model: StoredModel) -> list[str]:
    """The unused tensors that `hf_overrides` do not account for."""
    if not {"num_hidden_layers", "n_layer"}.isdisjoint(model.options.hf_overrides or ()):
        kept = len(model.config.layers)
        unused = [name for name in unused if _layer_of(name) < kept]
    if unused and (original := model.config_without_overrides()):
        dropped = _tensor_names(original) - _tensor_names(model.config)
        # A quantised weight's tensors are named after its module.
        stems = tuple(name.removesuffix("weight") for name in dropped)
        unused = [name for name in unused if not name.startswith(stems)]
    return unused


def _layer_of(name: str) -> int:
    """The layer that a tensor lies in, or -1."""
    return int(match[1]) if (match := _LAYER.search(name)) else -1


def _tensor_names(config: ModelConfig) -> set[str]:
    family, names = FAMILIES[config.model_type], set[str]()
    for path, (shape, _) in paths.layout_of(config).items():
        source = family.source(config, path, shape)
        names.update(source.tensors, source.instead.tensors if source.instead else ())
    return names
