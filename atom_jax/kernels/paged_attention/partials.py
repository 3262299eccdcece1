"""The workers' partial results, which a second kernel merges by their log-sum-exp (LSE).

The GPU kernels keep scores in base 2, since the GPU's exponential is `exp2`.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from atom_jax.kernels.paged_attention.work_items import QueryBlock

LOG2_E = math.log2(math.e)
EMPTY_MAX = -1e30  # the maximum of a row that has seen no key; finite, so that it makes no NaN


def sink_score(sinks: Float[Array, "*heads"]) -> Float[Array, "*heads"]:
    """Sinks as base-2 scores. A softmax starts with one, as a key whose value is zero."""
    return jnp.maximum(sinks.astype(jnp.float32) * LOG2_E, EMPTY_MAX)


def partial_types(
    slots: int, head_sets: int, block: QueryBlock, head_dim: int, dtype: jnp.dtype
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The types of what workers write: normalised partial results, and their base-2 LSEs."""
    rows = slots, head_sets, block.rows
    return jax.ShapeDtypeStruct((*rows, head_dim), dtype), jax.ShapeDtypeStruct(rows, jnp.float32)
