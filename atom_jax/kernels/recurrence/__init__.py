"""Layers that carry a state from token to token, such as Gated DeltaNet."""

from atom_jax.kernels.recurrence.convolution import CausalConv
from atom_jax.kernels.recurrence.delta_rule import GatedDeltaRule
from atom_jax.kernels.recurrence.layout import InputParts, Inputs, Outputs, Rule, StateRows, joined
from atom_jax.kernels.recurrence.op import DELTA_RULE, Problem, recur
from atom_jax.kernels.recurrence.packed import recur_packed

__all__ = [
    "DELTA_RULE",
    "CausalConv",
    "GatedDeltaRule",
    "InputParts",
    "Inputs",
    "Outputs",
    "Problem",
    "Rule",
    "StateRows",
    "joined",
    "recur",
    "recur_packed",
]
