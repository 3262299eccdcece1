"""One table from the weights' logical axes to mesh axes."""

from atom_jax.sharding.rules import TENSOR_PARALLEL, Axes, Rules, sharding_for

__all__ = ["TENSOR_PARALLEL", "Axes", "Rules", "sharding_for"]
