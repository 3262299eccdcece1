"""Hugging Face and Orbax checkpoints, to and from `Params`."""

from atom_jax.checkpoints.drafters import load_drafter
from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.loader import load, open_model
from atom_jax.checkpoints.peft import load_lora, save_lora
from atom_jax.checkpoints.saving import save

__all__ = [
    "CheckpointError",
    "load",
    "load_drafter",
    "load_lora",
    "open_model",
    "save",
    "save_lora",
]
