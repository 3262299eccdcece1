"""From the fused projection to attention's inputs: head norms, RoPE and the cache write."""

from atom_jax.kernels.rope_cache.op import ROPE_CACHE, Problem, rope_cache
from atom_jax.kernels.rope_cache.xla import Heads, Rotation, rotate

__all__ = ["ROPE_CACHE", "Heads", "Problem", "Rotation", "rope_cache", "rotate"]
