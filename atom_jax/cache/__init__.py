"""What layers keep between steps: each layer's spec, and how the specs share one pool of pages."""

from atom_jax.cache.layout import CacheLayout, cache_layout, with_states
from atom_jax.cache.specs import (
    Cache,
    Caches,
    CacheSpec,
    Paged,
    PagedKV,
    PagedLatent,
    PartSpec,
    RecurrentState,
    SharedKV,
)

__all__ = [
    "Cache",
    "CacheLayout",
    "CacheSpec",
    "Caches",
    "Paged",
    "PagedKV",
    "PagedLatent",
    "PartSpec",
    "RecurrentState",
    "SharedKV",
    "cache_layout",
    "with_states",
]
