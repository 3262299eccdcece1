"""Cache specs: how a layer declares the state that it keeps between steps."""

import dataclasses
import math
from typing import TypeAlias

import jax.numpy as jnp

from atom_jax.kernels.paged_attention.layout import Pages, pages_shape
from atom_jax.sharding import Axes, Split


@dataclasses.dataclass(frozen=True)
class PagedKV:
    """A key and a value for each token and KV head, in pages that equal prefixes share.

    With a `window`, a query reads only that many tokens, and the pages behind them are freed.
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def logical_axes(self) -> Axes:
        """The names of the leading axes of `shape`, which the sharding rules may split."""
        return None, "cache_heads"

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of an array of that many pages."""
        return pages_shape(num_pages, self.num_kv_heads, page_size, self.head_dim)

    def bytes_a_token(self, dtype: jnp.dtype, split: Split) -> int:
        """What one token takes on each device."""
        values = math.prod(self.shape(num_pages=1, page_size=1)) // split.ways("cache_heads")
        return values * jnp.dtype(dtype).itemsize


CacheSpec: TypeAlias = PagedKV | None  # `None` for a layer that keeps nothing
Cache: TypeAlias = "Pages | None"  # a layer's state; `None` also in a pass that has no cache
