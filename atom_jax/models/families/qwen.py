"""Qwen2 and 2.5 (Llama with biases on q, k and v) and Qwen3 (with norms on q and k)."""

from typing import Any

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama


def _qwen2(hf: Any) -> ModelConfig:
    return llama.configure(hf, llama.windows_of(hf.layer_types, hf.sliding_window), qkv_bias=True)


def _qwen3(hf: Any) -> ModelConfig:
    windows, bias = llama.windows_of(hf.layer_types, hf.sliding_window), hf.attention_bias
    return llama.configure(hf, windows, qkv_bias=bias, out_bias=bias, qk_norm=True)


QWEN2 = llama.LLAMA._replace(configure=_qwen2)
QWEN3 = llama.LLAMA._replace(configure=_qwen3)
