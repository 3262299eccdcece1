"""Phi-3 and Phi-4: Mistral with fused tensors. Some have LongRoPE, on all or part of each head."""

import numpy as np

from atom_jax.models.config import ModelConfig
from atom_jax.models.families import llama
from atom_jax.models.families.base import (
    Family,
    HFConfig,
    Names,
    Path,
    Pieces,
    Shape,
    Source,
    by_name,
    split_qkv,
)


def configure(hf: HFConfig) -> ModelConfig:
    return llama.configure(hf, [hf.sliding_window] * hf.num_hidden_layers)


def names(config: ModelConfig) -> Names:
    def pieces(fused: np.ndarray) -> Pieces:
        """The stored rows are all the queries, then all the keys, then all the values."""
        ends = np.cumsum([config.num_heads, config.num_kv_heads]) * config.head_dim
        return split_qkv(config, *np.split(fused, ends))

    def qkv(path: Path, shape: Shape) -> Source:
        source = by_name(config, "layers.{layer}.self_attn.qkv_proj", path, shape)
        return source._replace(pieces=pieces)

    return llama.NAMES | {
        "attention.qkv": qkv,
        "mlp.up": "layers.{layer}.mlp.gate_up_proj",  # fused in our order
    }


FAMILY = Family(configure, names)
