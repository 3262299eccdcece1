"""Qwen4's text model, dense or a mixture. Start with `model.py`."""

from atom_jax.models.families.qwen4.checkpoint import FAMILY, MOE_FAMILY

__all__ = ["FAMILY", "MOE_FAMILY"]
