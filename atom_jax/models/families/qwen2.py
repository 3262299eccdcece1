"""Qwen2 and 2.5: Llama with biases on the queries, keys and values."""

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig


def configure(hf: HFConfig) -> ModelConfig:
    return llama.configure(hf, llama.windows_of(hf), qkv_bias=True)


FAMILY = Family(configure, lambda config: llama.NAMES)
