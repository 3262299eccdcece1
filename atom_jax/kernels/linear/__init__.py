"""A matmul with what comes before and after it: a norm, a bias, an activation, a residual."""

from atom_jax.kernels.linear.op import LINEAR, Problem, linear
from atom_jax.kernels.linear.xla import ACTIVATIONS

__all__ = ["ACTIVATIONS", "LINEAR", "Problem", "linear"]
