"""The model as a differentiable function: logits, and the logprobs of given completions."""

from atom_jax.training.forward import forward, unembed
from atom_jax.training.packed import Packed, pack
from atom_jax.training.rollouts import Rollouts, pack_rollouts
from atom_jax.training.scoring import Scores, ScoresWithEntropies, score, score_packed

__all__ = [
    "Packed",
    "Rollouts",
    "Scores",
    "ScoresWithEntropies",
    "forward",
    "pack",
    "pack_rollouts",
    "score",
    "score_packed",
    "unembed",
]
