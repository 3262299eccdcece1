"""A token for each row of logits, under that row's temperature, top-k, min-p and top-p."""

from atom_jax.kernels.draw.op import DRAW, draw
from atom_jax.kernels.draw.params import FAILED, DrawParams, Logits

__all__ = ["DRAW", "FAILED", "DrawParams", "Logits", "draw"]
