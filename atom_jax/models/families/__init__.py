"""Model families, by the `model_type` of their config."""

from atom_jax.models.families import gpt2, llama, qwen
from atom_jax.models.families.base import Family, Source

FAMILIES: dict[str, Family] = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
}

__all__ = ["FAMILIES", "Family", "Source"]
