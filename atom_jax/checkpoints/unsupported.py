"""Checkpoints that we cannot run. Each is refused by the name of what is missing."""

import re
from collections.abc import Mapping

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.metadata import Fields
from atom_jax.checkpoints.pooling import CAUSAL_HEADS, only_pools
from atom_jax.checkpoints.wrapped import WRAPPERS
from atom_jax.models.families import FAMILIES, Family, is_built_in
from atom_jax.models.graph import ModelGraph
from atom_jax.plugins import load_plugins

# These families were published as custom code, which transformers then took in unchanged.
_DEEPSEEK_CODE = re.compile(r"(.+--)?modeling_deepseek\.DeepseekV[23](ForCausalLM|Model)")
_STOCK_CODE = {
    "deepseek_v2": _DEEPSEEK_CODE,
    "deepseek_v3": _DEEPSEEK_CODE,
    "falcon": re.compile(r"(.+--)?(modeling_falcon\.Falcon|modelling_RW\.RW)(ForCausalLM|Model)"),
    "phi3": re.compile(r"(.+--)?modeling_phi3\.Phi3(ForCausalLM|Model)"),
    "stablelm": re.compile(r"(.+--)?modeling_stablelm\.StableLm(ForCausalLM|Model)"),
}
# transformers turns the whole of each head in these, whatever `partial_rotary_factor` says.
_NO_PARTIAL_ROPE = "gemma2", "gemma3_text", "granite", "ministral3", "olmo2", "olmo3", "smollm3"

# What no built-in family has, and the fields of a config that call for it.
_MISSING_BY_FIELD = {
    "state-space (Mamba) layers": ("mamba_d_state", "state_size"),
    "sparse attention by tokens": ("index_topk",),
    "chunked attention": ("attention_chunk_size",),
    "an encoder": ("is_encoder_decoder",),
}
# What may differ between the layers of the families that read a `per_layer_config`.
_PER_LAYER_FIELDS = dict.fromkeys(
    ("gemma4_text", "gemma4_unified_text"), frozenset({"head_dim", "num_key_value_heads"})
)


def find_family(fields: Fields, model: str) -> Family:
    """The family that reads a config.json. If none does, the error says what the model needs."""
    load_plugins()
    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    missing = _missing_features(fields)
    reason = f": atom_jax lacks {', '.join(missing)}" if missing else ""
    raise ValueError(
        f"{model} has model_type {model_type!r}, which is not supported{reason}. The known types "
        f"are {', '.join(sorted({*FAMILIES, *WRAPPERS}))}; atom_jax.register_model adds others."
    )


def _missing_features(fields: Fields) -> list[str]:
    """What a config, or the `text_config` in it, calls for and no built-in family has."""
    text_config = fields.get("text_config")
    stated = {**fields, **text_config} if isinstance(text_config, Mapping) else fields
    return [name for name, keys in _MISSING_BY_FIELD.items() if any(map(stated.get, keys))]


def refuse_partial_rope(graph: ModelGraph, model: str) -> None:
    """Refuse RoPE on a part of each head, in a family that has no such thing."""
    config = graph.config
    is_partial = any(2 * len(rope.frequencies) < config.head_dim for rope in graph.ropes)
    if is_partial and config.model_type in _NO_PARTIAL_ROPE and is_built_in(config.model_type):
        raise ValueError(
            f"The config.json of {model} has a partial_rotary_factor, but RoPE turns the whole of "
            f"each head in a {config.model_type} model. If it does in this one too, pass "
            "hf_overrides={'partial_rotary_factor': 1.0}."
        )


def refuse_adapter(files: ModelFiles) -> None:
    """Refuse a PEFT adapter, alone or beside base weights, where transformers would apply it."""
    if path := files.find("adapter_config.json"):
        base = read_json(path).get("base_model_name_or_path") or "its base model"
    elif files.folder and any(files.folder.glob("adapter_model.*")):
        base = "its base model"
    else:
        return
    raise CheckpointError(
        f"{files.name} holds a PEFT adapter (adapter_config.json, adapter_model.*), which is no "
        f"model. Load {base}, and pass this to atom_jax.load_lora or as a lora_request; or use "
        "PEFT's merge_and_unload(), and save_pretrained() to a new folder. To run weights that lie "
        "beside it as they are, load a copy without the adapter_* files."
    )


def refuse_other_maths(fields: Fields, model: str) -> None:
    """Refuse a config.json that asks for what its `model_type` does not compute."""

    def refusal(name: str, meaning: str, plain: bool | None = None) -> ValueError:
        return ValueError(
            f"The config.json of {model} has {name}={fields[name]!r}: {meaning}. If it is in fact "
            f"a plain causal {fields['model_type']} model, pass hf_overrides={{{name!r}: {plain}}}."
        )

    not_causal = "its tokens see later ones, and atom_jax runs only causal language models"
    if not fields.get("is_causal", True):
        raise refusal("is_causal", not_causal, plain=True)
    for name in ("use_bidirectional_attention", "is_encoder_decoder"):
        if fields.get(name) and fields[name] != "vision":  # Gemma 4's, among an image's tokens
            raise refusal(name, not_causal, plain=False)
    if not is_built_in(fields["model_type"]):
        return  # whoever registered the family has written what its custom code does

    stock_code = _STOCK_CODE.get(fields["model_type"])
    for auto_class in ("AutoModelForCausalLM", "AutoModel"):
        code = (fields.get("auto_map") or {}).get(auto_class)
        if code and not (stock_code and stock_code.fullmatch(str(code))):
            raise refusal(
                "auto_map",
                "it has its own PyTorch modelling code, which atom_jax cannot run, even with "
                "trust_remote_code (register_model adds a family)",
            )
    if fields.get("draft_vocab_size"):
        raise refusal("draft_vocab_size", "it is an EAGLE draft head, which cannot run alone")
    architectures = fields.get("architectures")
    is_causal = any(str(name).endswith(CAUSAL_HEADS) for name in architectures or ())
    if architectures and not (is_causal or only_pools(fields)):
        raise refusal("architectures", "that is no causal language model, embedder or classifier")
    known_types = FAMILIES[fields["model_type"]].layer_types
    if any(kind not in known_types for kind in fields.get("layer_types") or ()):
        raise refusal("layer_types", f"only {' and '.join(known_types)} are supported")
    may_differ = _PER_LAYER_FIELDS.get(fields["model_type"], frozenset())
    if any(set(own) - may_differ for own in (fields.get("per_layer_config") or {}).values()):
        raise refusal("per_layer_config", "layers with configs of their own are not supported")
