"""Qwen3: Llama with a norm on each head's queries and keys."""

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import Family, HFConfig


def configure(hf: HFConfig) -> ModelConfig:
    bias = hf.attention_bias
    return llama.configure(hf, llama.windows_of(hf), qkv_bias=bias, out_bias=bias, qk_norm=True)


FAMILY = Family(configure, lambda config: llama.NAMES)
