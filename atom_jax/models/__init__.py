"""Architectures as Flax NNX modules, and their weights as a pytree."""

from atom_jax.models.config import ExpertsConfig, GenerationDefaults, LayerConfig, ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.decoder import Decoder, DecoderLayer
from atom_jax.models.families import register_model
from atom_jax.models.params import Params
from atom_jax.models.quantizing import dequantize, quantize
from atom_jax.models.rebuild import with_architecture
from atom_jax.models.rope import Rope
from atom_jax.models.sharded import shard

__all__ = [
    "Context",
    "Decoder",
    "DecoderLayer",
    "ExpertsConfig",
    "GenerationDefaults",
    "LayerConfig",
    "ModelConfig",
    "Params",
    "Rope",
    "dequantize",
    "quantize",
    "register_model",
    "shard",
    "with_architecture",
]
