"""Drafters that read a target model's hidden states: EAGLE-3, DFlash and MTP."""

from atom_jax.models.drafters.config import DrafterConfig
from atom_jax.models.drafters.dense import target_features
from atom_jax.models.drafters.fitting import check_fit, place
from atom_jax.models.drafters.params import DrafterParams

__all__ = ["DrafterConfig", "DrafterParams", "check_fit", "place", "target_features"]
