"""LoRA adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from atom_jax.checkpoints import tensor_files, wrapped
from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.models import ModelConfig, Params
from atom_jax.models.adapter import Adapter, check_fits, placed
from atom_jax.models.families import FAMILIES

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# Any other field asks for what we lack, unless it is empty. So a new one of PEFT's is refused too.
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_TOLD_BY_THE_TENSORS = {"target_modules", "exclude_modules", "fan_in_fan_out"}
_TOLD_BY_THE_TENSORS |= {"layers_to_transform", "layers_pattern"}
_WITHOUT_EFFECT = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version"}
_WITHOUT_EFFECT |= {"inference_mode", "lora_dropout", "runtime_config", "eva_config"}
_WITHOUT_EFFECT |= {"megatron_core", "qalora_group_size", "ensure_weight_tying"}
_PLAIN_VALUES = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # others change the base weights
}


def load_lora(
    params: Params, adapter: str | os.PathLike[str], *, revision: str | None = None
) -> Adapter:
    """Read an adapter that PEFT wrote, in float32, on to the model's devices.

    Args:
        params: The model that it adapts.
        adapter: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.

    Example:
        adapter = atom_jax.load_lora(params, "my-adapter")
    """
    return placed(read_adapter(ModelFiles(adapter, revision), params.config), params)


def read_adapter(files: ModelFiles, config: ModelConfig) -> Adapter:
    """An adapter of NumPy arrays, which is known to fit the model."""
    if (path := files.find(CONFIG)) is None:
        raise files.lacks(CONFIG, "Pass the folder that PEFT's save_pretrained wrote.")
    fields = read_json(path)
    _refuse_what_we_lack(fields, files.name)

    weights: dict[str, dict[str, Any]] = defaultdict(dict)
    own_prefix, full_names = FAMILIES[config.model_type].prefix, {}
    for entry in _entries(files):
        if (stored := wrapped.text_tensor_name(entry.name.removeprefix(_WRAPPER))) is None:
            continue  # for images or sound
        if (found := _FACTOR.fullmatch(stored.removeprefix(own_prefix))) is None:
            raise CheckpointError(
                f"{files.name} has {entry.name}, which is no factor of a linear module. {_MERGE}"
            )
        weights[found["module"]][found["factor"].lower()] = np.array(entry.view(), np.float32)
        full_names[found["module"]] = entry.name.removeprefix(_WRAPPER).rsplit(".", 2)[0]
    if not weights or any(len(factors) < 2 for factors in weights.values()):
        raise CheckpointError(
            f"{files.name} lacks a lora_A or a lora_B. Save or download it again."
        )

    scales = [(name, _scale(fields, full_names[name], weights[name])) for name in sorted(weights)]
    first = next(iter(weights))
    adapter = Adapter(dict(weights), tuple(scales), full_names[first].removesuffix(first))
    check_fits(adapter, config)
    return adapter


_MERGE = "Merge the adapter into its model with PEFT's merge_and_unload(), and load that."


def _entries(files: ModelFiles) -> list[tensor_files.Entry]:
    if path := files.find(WEIGHTS):
        return tensor_files.read_safetensors(path)
    if tensor_files.has_safe_torch() and (path := files.find("adapter_model.bin")):
        return tensor_files.read_pickle(path)
    raise files.lacks(
        WEIGHTS, "Save it again; or for adapter_model.bin, install PyTorch 2.6 or newer."
    )


def _refuse_what_we_lack(fields: dict[str, Any], name: str) -> None:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise CheckpointError(
            f"{name} has peft_type={kind!r}, and atom_jax runs LoRA only. {_MERGE}"
        )
    for field, value in fields.items():
        is_known = field in _READ | _TOLD_BY_THE_TENSORS | _WITHOUT_EFFECT
        if value and not is_known and value not in _PLAIN_VALUES.get(field, ()):
            raise CheckpointError(
                f"{name} has {field}={value!r:.80}, which atom_jax lacks. {_MERGE}"
            )


def _scale(fields: dict[str, Any], module: str, factors: dict[str, np.ndarray]) -> float:
    def setting(field: str, patterns: str) -> Any:
        """The first pattern that matches the end of the name wins. PEFT's default is 8."""
        each = (fields.get(patterns) or {}).items()
        matching = (value for end, value in each if re.match(rf"(.*\.)?({end})$", module))
        return next(matching, fields.get(field, 8))

    try:
        rank, alpha = setting("r", "rank_pattern"), float(setting("lora_alpha", "alpha_pattern"))
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{CONFIG} has a wrong lora_alpha or pattern ({error}). Correct it."
        ) from None
    if (rank,) != factors["a"].shape[:1] or not rank:
        raise CheckpointError(
            f"{CONFIG} gives {module} the rank {rank!r}, but its lora_A is "
            f"{list(factors['a'].shape)}. Use the config that was saved with the tensors."
        )
    return alpha / (math.sqrt(rank) if fields.get("use_rslora") else rank)


def save_lora(
    adapter: Adapter, folder: str | os.PathLike[str], *, base_model: str | None = None
) -> None:
    """Write an adapter for `PeftModel.from_pretrained`, vLLM and `load_lora`.

    Args:
        adapter: From `init_lora` or `load_lora`.
        folder: It is made if need be. An adapter in it is replaced, and other files stay.
        base_model: The Hub id that `AutoPeftModel` is to load the adapter on to.

    Example:
        atom_jax.save_lora(adapter, "my-adapter")
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected an Adapter, from init_lora or load_lora; got {adapter!r:.60}")
    tensors, ranks, alphas = {}, {}, {}
    for name, scale in adapter.scales:
        factors, module = jax.device_get(adapter.weights[name]), adapter.prefix + name
        for factor in "ab":
            stored = f"{_WRAPPER}{module}.lora_{factor.upper()}.weight"
            tensors[stored] = np.ascontiguousarray(factors[factor], np.float32)
        ranks[module], alphas[module] = len(factors["a"]), scale * len(factors["a"])

    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    config = fields | {"target_modules": list(ranks), "inference_mode": True}
    for field, patterns, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        usual = max(values.values())
        config[field] = int(usual) if usual == int(usual) else usual
        config[patterns] = {
            re.escape(name): value for name, value in values.items() if value != usual
        }

    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    # Each file appears whole, so that a crash leaves the earlier one.
    with tempfile.TemporaryDirectory(dir=target) as partial:
        save_file(tensors, Path(partial, WEIGHTS), metadata={"format": "pt"})
        Path(partial, CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        for name in WEIGHTS, CONFIG:
            Path(partial, name).replace(target / name)
