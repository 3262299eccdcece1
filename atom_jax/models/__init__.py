"""Decoder-only transformers as pure functions of their weights."""

from atom_jax.models.config import ExpertsConfig, GenerationDefaults, LayerConfig, ModelConfig
from atom_jax.models.families import register_model
from atom_jax.models.params import Params, forward, unembed
from atom_jax.models.quantizing import dequantize, quantize
from atom_jax.models.rope import Rope
from atom_jax.models.sharded import shard

__all__ = [
    "ExpertsConfig",
    "GenerationDefaults",
    "LayerConfig",
    "ModelConfig",
    "Params",
    "Rope",
    "dequantize",
    "forward",
    "quantize",
    "register_model",
    "shard",
    "unembed",
]
