"""Layers that carry a state from token to token, such as Gated DeltaNet."""

from atom_jax.kernels.recurrence.convolution import CausalConv
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.recurrence.layout import Inputs, Outputs, Rule, StateRows
from atom_jax.kernels.recurrence.xla import recur, recur_from_start

__all__ = [
    "CausalConv",
    "GatedDeltaRule",
    "Inputs",
    "Outputs",
    "Rule",
    "StateRows",
    "recur",
    "recur_from_start",
]
