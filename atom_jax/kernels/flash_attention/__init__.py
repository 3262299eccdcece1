"""Attention over whole packed sequences, with a gradient, in memory linear in the length."""

from atom_jax.kernels.flash_attention.op import FLASH_ATTENTION, flash_attention

__all__ = ["FLASH_ATTENTION", "flash_attention"]
