"""The Flax NNX layers that architectures are made of. Activations are `[tokens, ...]`."""

from atom_jax.models.layers.attention import QKV, Attention
from atom_jax.models.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from atom_jax.models.layers.embedding import Embedding, LMHead, Logits
from atom_jax.models.layers.latent_attention import LatentAttention, LatentConfig
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.mlp import MLP, MoE
from atom_jax.models.layers.norm import AnyNorm, LayerNorm, RMSNorm, make_norm, normed
from atom_jax.models.layers.param import Hidden, param

__all__ = [
    "MLP",
    "QKV",
    "AnyNorm",
    "Attention",
    "DeltaNetConfig",
    "Embedding",
    "GatedDeltaNet",
    "Hidden",
    "LMHead",
    "LatentAttention",
    "LatentConfig",
    "LayerNorm",
    "Linear",
    "Logits",
    "MoE",
    "RMSNorm",
    "make_norm",
    "normed",
    "param",
]
