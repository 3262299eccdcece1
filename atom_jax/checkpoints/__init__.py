"""Hugging Face checkpoints to `Params`."""

from atom_jax.checkpoints.files import CheckpointError
from atom_jax.checkpoints.loader import load, open_model

__all__ = ["CheckpointError", "load", "open_model"]
