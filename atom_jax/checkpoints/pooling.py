"""What a checkpoint says of its pooled output: its class, and sentence-transformers' files."""

import dataclasses
import json
from typing import Any

from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.metadata import Fields, default_config
from atom_jax.models.config import ModelConfig, Pooling
from atom_jax.models.families.base import HFConfig

FIELD = "pooler_config"  # of config.json. It stands for those files, so that a save keeps them
CAUSAL_HEADS = "ForCausalLM", "LMHeadModel"
CLASSIFIER = "ForSequenceClassification"
_KEYS = "pooling_type", "normalize", "prompt", "as_chat"
_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
_TYPES = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS", "weightedmean": "WEIGHTED_MEAN"}
_ACTIVATIONS = {"regression": None, "multi_label_classification": "sigmoid"}


def only_pools(fields: Fields) -> bool:
    """Whether the checkpoint's class is transformers' classifier, or its model with no head."""
    classes = list(map(str, fields.get("architectures") or ()))
    if not classes or any(name.endswith(CAUSAL_HEADS) for name in classes):
        return False
    bare = type(default_config(fields["model_type"])).__name__.replace("Config", "Model")
    return any(name.endswith(CLASSIFIER) or name == bare for name in classes)


def sentence_fields(files: ModelFiles) -> dict[str, Any]:
    """`FIELD`, from the modules of a sentence-transformers model; nothing for any other."""
    if (listing := files.find("modules.json")) is None:
        return {}
    modules = {each["type"].rpartition(".")[2]: each for each in json.loads(listing.read_bytes())}
    settings = {}
    if "Pooling" in modules:
        settings = read_json(files.require(f"{modules['Pooling']['path']}/config.json"))
    stated = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in settings.items()
        if key.startswith("pooling_mode_") and value
    ]
    # What we lack gets a name that `embed` refuses. The model still generates.
    modes = [stated] if isinstance(stated, str) else stated
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    own, whole = (read_json(path) if (path := files.find(name)) else {} for name in _SETTINGS)
    prompt = whole.get("prompts", {}).get(whole.get("default_prompt_name"), "")
    as_chat = "message" in own.get("modality_config", ())
    others += ["a prompt apart"] * bool(
        prompt and (as_chat or not settings.get("include_prompt", True))
    )
    kind = " and ".join([*(_TYPES.get(mode, mode) for mode in modes), *others]) or "LAST"
    return {FIELD: dict(zip(_KEYS, (kind, "Normalize" in modules, prompt, as_chat), strict=True))}


def with_pooling(config: ModelConfig, fields: Fields, hf: HFConfig) -> ModelConfig:
    """The config with its pooling. A model that is no language model has no matrix of logits."""
    given = fields.get(FIELD) or {}
    if not isinstance(given, dict) or given.keys() - set(_KEYS):
        raise ValueError(f"{FIELD} takes a dict of {', '.join(_KEYS)}; got {given!r:.80}")
    pooling = Pooling(**given)
    if FIELD not in fields or not only_pools(fields):
        return dataclasses.replace(config, pooling=pooling)
    if any(str(name).endswith(CLASSIFIER) for name in fields["architectures"]):
        if pooling.pooling_type in {*_TYPES.values()} - {"LAST"}:
            raise ValueError(
                f"A classifier scores its last token, so {FIELD} cannot ask for "
                f"{pooling.pooling_type}. "
                "Leave it out."
            )
        usual = "sigmoid" if hf.num_labels == 1 else "softmax"
        pooling = Pooling(
            num_labels=hf.num_labels,
            activation=_ACTIVATIONS.get(hf.problem_type, usual),
            pad_token_id=hf.pad_token_id,
        )
    pooling = pooling._replace(generates=False)
    return dataclasses.replace(config, pooling=pooling, tied_embeddings=True)
