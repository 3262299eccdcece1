"""Model families, by the `model_type` of their config. Each has its file in this folder."""

from flax import nnx

from atom_jax.models.families import (
    deepseek,
    falcon,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen4,
    smollm3,
    stablelm,
)
from atom_jax.models.families.base import Family, Source, by_name, split_qkv

__all__ = ["FAMILIES", "Family", "Source", "by_name", "llama", "register_model", "split_qkv"]

_BUILT_IN: dict[str, Family] = {
    "deepseek_v2": deepseek.V2_FAMILY,
    "deepseek_v3": deepseek.V3_FAMILY,
    "falcon": falcon.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.FAMILY,
    "glm4_moe_lite": deepseek.GLM_FAMILY,
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "llama": llama.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "opt": opt.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5_moe_text": qwen3_5.MOE_FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen4_moe_text": qwen4.MOE_FAMILY,
    "qwen4_text": qwen4.FAMILY,
    "smollm3": smollm3.FAMILY,
    "stablelm": stablelm.FAMILY,
}
FAMILIES = dict(_BUILT_IN)  # with those that users register


def is_built_in(model_type: str) -> bool:
    """Whether this package's own family reads that `model_type`, and not a registered one."""
    return model_type in _BUILT_IN and FAMILIES[model_type] is _BUILT_IN[model_type]


def register_model(model_type: str, model: Family | type[nnx.Module]) -> None:
    """Open checkpoints whose config.json has this `model_type`. See docs/new-models.md.

    Registering a name again, a built-in one too, replaces it in later loads.

    Args:
        model_type: As in config.json.
        model: A `Family`, which says how the config and the tensors are read. Or an NNX module
            class, for a checkpoint with Llama's config and tensor names. For those of another
            family, pass such as `FAMILIES["qwen3"].with_architecture(MyModel)`.

    Example:
        atom_jax.register_model("my_model", MyModel)
        params = atom_jax.load(folder, hf_overrides={"model_type": "my_model"})
    """
    if isinstance(model, type) and issubclass(model, nnx.Module):
        model = llama.FAMILY.with_architecture(model)
    if not isinstance(model_type, str) or not isinstance(model, Family):
        raise TypeError(
            "register_model takes a model_type, and a Family(configure, names) or an NNX module "
            "class."
        )
    if not callable(model.configure) or not callable(model.names):
        raise TypeError(
            "A Family's configure and names are functions; docs/new-models.md has some."
        )
    FAMILIES[model_type] = model
