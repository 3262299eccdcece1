"""Cache specs: how a layer declares the state that it keeps between steps."""

import dataclasses
import math
from typing import ClassVar, TypeAlias

import jax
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
    # The names of the leading axes of `shape`, which the sharding rules may split.
    logical_axes: ClassVar[Axes] = None, "cache_heads", None, "context"

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of an array of that many pages."""
        return pages_shape(num_pages, self.num_kv_heads, page_size, self.head_dim)

    def bytes_a_token(self, dtype: jnp.dtype, split: Split) -> int:
        """What one token takes on each device."""
        values = math.prod(self.shape(num_pages=1, page_size=1)) // split.ways("cache_heads")
        return -(-values * jnp.dtype(dtype).itemsize // split.ways("context"))


@dataclasses.dataclass(frozen=True)
class PagedLatent:
    """One vector for each token, which all heads read as their key and as their value.

    Unless the context is split, every device of a mesh holds all of them.
    """

    size: int
    window: int | None = None
    # The names of the leading axes of `shape`, which the sharding rules may split.
    logical_axes: ClassVar[Axes] = None, None, None, "context"

    @property
    def head_dim(self) -> int:
        """The width of the one head as which the attention op reads the latents."""
        return self.size

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of KV pages with one head, and with keys alone."""
        return num_pages, 1, 1, page_size, self.size

    def bytes_a_token(self, dtype: jnp.dtype, split: Split) -> int:
        """What one token takes on each device."""
        return -(-self.size * jnp.dtype(dtype).itemsize // split.ways("context"))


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
PartSpec: TypeAlias = Paged | SharedKV | RecurrentState | None  # `None` keeps nothing
CacheSpec: TypeAlias = PartSpec | tuple[PartSpec, ...]
# What a layer is handed, and hands back: the array in which its state lies, if there is one yet.
Cache: TypeAlias = "Pages | None"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Caches:
    """The cache of a layer whose `cache_spec` is a tuple. Its parts may lie in one array.

    Example:
        y, updated = self.attention(x, caches[1], context.part(1))
        caches = caches.set(1, updated)
    """

    arrays: tuple[Cache, ...]
    array_of: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # each part's

    def __getitem__(self, part: int) -> Cache:
        return self.arrays[self.array_of[part]]

    def set(self, part: int, cache: Cache) -> "Caches":
        """These caches with that part's updated. Take each part out only when it is needed."""
        arrays = list(self.arrays)
        arrays[self.array_of[part]] = cache
        return Caches(tuple(arrays), self.array_of)
