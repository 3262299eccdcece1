"""Gemma 4's text model, in all sizes. `model.py` has its layers, and `checkpoint.py` reads it."""

from atom_jax.models.families.gemma4.checkpoint import FAMILY

__all__ = ["FAMILY"]
