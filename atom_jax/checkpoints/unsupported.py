"""Checkpoints that would load as a stock causal model, but are something else."""

import re
from collections.abc import Mapping
from typing import Any

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.models.families import is_built_in

# These families were published as custom code, which transformers then took in unchanged.
_STOCK_CODE = {
    "falcon": re.compile(r"(.+--)?(modeling_falcon\.Falcon|modelling_RW\.RW)(ForCausalLM|Model)"),
    "stablelm": re.compile(r"(.+--)?modeling_stablelm\.StableLm(ForCausalLM|Model)"),
}
_CAUSAL_HEADS = "ForCausalLM", "LMHeadModel"
_LAYER_TYPES = "full_attention", "sliding_attention"


def refuse_adapter(files: ModelFiles) -> None:
    """Refuse a PEFT adapter, alone or beside base weights, where transformers would apply it."""
    if path := files.find("adapter_config.json"):
        base = read_json(path).get("base_model_name_or_path") or "its base model"
    elif files.folder and any(files.folder.glob("adapter_model.*")):
        base = "its base model"
    else:
        return
    raise CheckpointError(
        f"{files.name} holds a PEFT adapter (adapter_config.json, adapter_model.*), such as a "
        f"LoRA, which atom_jax does not apply. Merge it into {base} with PEFT's "
        "merge_and_unload(), and save_pretrained() to a new folder. To run weights that lie "
        "beside it as they are, load a copy without the adapter_* files."
    )


def refuse_other_maths(fields: Mapping[str, Any], model: str) -> None:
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
        if fields.get(name):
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
    architectures = fields.get("architectures")
    if architectures and not any(str(name).endswith(_CAUSAL_HEADS) for name in architectures):
        raise refusal("architectures", "that is no causal language model")
    if any(kind not in _LAYER_TYPES for kind in fields.get("layer_types") or ()):
        raise refusal("layer_types", f"only {' and '.join(_LAYER_TYPES)} are supported")
    if fields.get("per_layer_config"):
        raise refusal("per_layer_config", "layers with configs of their own are not supported")
