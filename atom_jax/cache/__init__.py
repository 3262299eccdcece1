"""What layers keep between steps: each layer's spec, and how the specs share one pool of pages."""

from atom_jax.cache.layout import CacheLayout, cache_layout
from atom_jax.cache.specs import Cache, CacheSpec, PagedKV

__all__ = ["Cache", "CacheLayout", "CacheSpec", "PagedKV", "cache_layout"]
