"""Model families, by the `model_type` of their config."""

from flax import nnx

from atom_jax.models.families import falcon, gpt2, llama, mixtures, opt, qwen, stablelm
from atom_jax.models.families.base import Family, Source, by_name, split_qkv

__all__ = ["FAMILIES", "Family", "Source", "by_name", "llama", "register_model", "split_qkv"]

FAMILIES: dict[str, Family] = {
    "falcon": falcon.FALCON,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": mixtures.MIXTRAL,
    "opt": opt.OPT,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": mixtures.QWEN3_MOE,
    "stablelm": stablelm.STABLELM,
}
_BUILT_IN = dict(FAMILIES)


def is_built_in(model_type: str) -> bool:
    """Whether this package's own family reads that type, and not one that a user registered."""
    return model_type in _BUILT_IN and FAMILIES[model_type] is _BUILT_IN[model_type]


def register_model(model_type: str, model: Family | type[nnx.Module]) -> None:
    """Open checkpoints whose config.json has this `model_type`. See docs/new-models.md.

    Registering a name again, a built-in one too, replaces it in later loads.

    Args:
        model_type: As in config.json.
        model: A `Family`, which says how the config and the tensors are read. Or an NNX module
            class, for a checkpoint with Llama's config and tensor names.

    Example:
        atom_jax.register_model("my_model", MyModel)
        params = atom_jax.load(folder, hf_overrides={"model_type": "my_model"})
    """
    if isinstance(model, type) and issubclass(model, nnx.Module):
        model = llama.family_with(model)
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
