"""The Flax NNX layers that architectures are made of. Activations are `[tokens, ...]`."""

from atom_jax.models.layers.attention import Attention
from atom_jax.models.layers.embedding import Embedding, LMHead
from atom_jax.models.layers.linear import Linear
from atom_jax.models.layers.mlp import MLP, MoE
from atom_jax.models.layers.norm import LayerNorm, RMSNorm, make_norm
from atom_jax.models.layers.param import Hidden, param

__all__ = [
    "MLP",
    "Attention",
    "Embedding",
    "Hidden",
    "LMHead",
    "LayerNorm",
    "Linear",
    "MoE",
    "RMSNorm",
    "make_norm",
    "param",
]
