"""Mistral: Llama with a sliding window."""

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig


def configure(hf: HFConfig) -> ModelConfig:
    # The first Ministral's checkpoints call themselves "mistral", and list which layers slide.
    if getattr(hf, "layer_types", None):
        return llama.configure(hf, llama.windows_of(hf))
    return llama.configure(hf, [hf.sliding_window] * hf.num_hidden_layers)


FAMILY = Family(configure, lambda config: llama.NAMES)
