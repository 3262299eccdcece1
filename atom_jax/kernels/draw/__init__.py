"""A token for each row of logits, under that row's temperature, top-k, min-p and top-p."""

from atom_jax.kernels.draw.op import DRAW, draw
from atom_jax.kernels.draw.rows import FAILED, Logits, Rows

__all__ = ["DRAW", "FAILED", "Logits", "Rows", "draw"]
