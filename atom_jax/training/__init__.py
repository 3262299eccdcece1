"""The model as a differentiable function: logits, and the logprobs of given completions."""

from atom_jax.training.forward import forward, unembed
from atom_jax.training.packed import Packed, pack
from atom_jax.training.scoring import Scores, ScoresWithEntropies, score, score_packed

__all__ = [
    "Packed",
    "Scores",
    "ScoresWithEntropies",
    "forward",
    "pack",
    "score",
    "score_packed",
    "unembed",
]
