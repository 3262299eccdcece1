"""Cache specs: how a layer declares the state that it keeps between steps."""

import dataclasses
import math
from typing import TypeAlias

import jax.numpy as jnp

from atom_jax.kernels.paged_attention.layout import Pages, pages_shape
from atom_jax.kernels.recurrence.layout import stored_size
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


@dataclasses.dataclass(frozen=True)
class PagedLatent:
    """One vector for each token, which all heads read as their key and as their value.

    Every device of a mesh holds all of them.
    """

    size: int
    window: int | None = None

    @property
    def logical_axes(self) -> Axes:
        """The names of the leading axes of `shape`, none of which is split."""
        return ()

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of KV pages with one head, and with keys alone."""
        return num_pages, 1, 1, page_size, self.size

    def bytes_a_token(self, dtype: jnp.dtype, split: Split) -> int:
        """What one token takes on each device."""
        return self.size * jnp.dtype(dtype).itemsize


@dataclasses.dataclass(frozen=True)
class SharedKV:
    """Nothing of the layer's own: it reads the keys and values of the earlier `layer`."""

    layer: int


@dataclasses.dataclass(frozen=True)
class RecurrentState:
    """A float32 state for each sequence, whatever its length. It lies in pages of the KV pool.

    The sizes count one head's numbers: those of its state, and those of one token's inputs.
    """

    num_heads: int
    state_size: int
    input_size: int

    def bytes_a_sequence(self, max_pending: int) -> int:
        """What one sequence takes on all devices together, with room for unverified tokens."""
        return 4 * self.num_heads * stored_size(self.state_size, self.input_size, max_pending)


Paged: TypeAlias = PagedKV | PagedLatent
CacheSpec: TypeAlias = Paged | SharedKV | RecurrentState | None  # `None` keeps nothing
# What a layer is handed, and hands back: the array in which its state lies, if there is one yet.
Cache: TypeAlias = "Pages | None"
