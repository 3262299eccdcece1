"""Decoder-only transformers as pure functions of their weights."""

from atom_jax.models.config import GenerationDefaults, ModelConfig
from atom_jax.models.params import Params, forward

__all__ = ["GenerationDefaults", "ModelConfig", "Params", "forward"]
