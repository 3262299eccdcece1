"""Hugging Face checkpoints to `Params`."""

from atom_jax.checkpoints.files import CheckpointError
from atom_jax.checkpoints.loader import load, load_with

__all__ = ["CheckpointError", "load", "load_with"]
