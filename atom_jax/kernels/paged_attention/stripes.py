"""Context parallelism: each of several devices holds every n-th token of every sequence.

A device attends all the queries to its own keys, and the devices' results are merged by their
log-sum-exp (LSE). Stripes keep the shares equal, whatever the lengths, the windows and the pages.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.paged_attention.layout import Queries

Positions = Int[Array, "*shape"]


@dataclasses.dataclass(frozen=True)
class Stripes:
    """The mesh axes over which pages are striped. Use it under `shard_map`.

    With no axes, one device holds every token, and each method returns what it is given.
    """

    over: tuple[str, ...] = ()

    @property
    def ways(self) -> int:
        return lax.axis_size(self.over) if self.over else 1

    @property
    def own(self) -> Int[Array, ""]:
        """This device's stripe: the first position that it holds."""
        return lax.axis_index(self.over)

    def held(self, tokens: Positions) -> Positions:
        """How many of a sequence's first so many tokens this device holds."""
        return (tokens - self.own + self.ways - 1) // self.ways if self.over else tokens

    def positions(self, held: Positions) -> Positions:
        """The positions in their sequence of the tokens that this device holds at these places."""
        return held * self.ways + self.own if self.over else held

    def own_slots(self, slots: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
        """A slot mapping for this device's part of the pages, with -1 for the others' tokens."""
        if not self.over:
            return slots
        return jnp.where(slots % self.ways == self.own, slots // self.ways, -1)

    def own_sinks(self, sinks: Float[Array, "*heads"] | None) -> Float[Array, "*heads"] | None:
        """A sink must count once, so only the first device has it."""
        if sinks is None or not self.over:
            return sinks
        return jnp.where(self.own == 0, sinks, -jnp.inf)

    def merge(self, attended: Queries, lse: Float[Array, "tokens kv_heads group 1"]) -> Queries:
        """Attention to all the keys, from each device's to its own. `lse` is in base e."""
        if not self.over:
            return attended
        every = lax.all_gather(lse, self.over)
        share = jnp.exp(lse - every.max(0)) / jnp.exp(every - every.max(0)).sum(0)
        # A device that holds none of a query's keys has no result. Nor has any, for padding.
        weighted = jnp.where(lse == -jnp.inf, 0, attended * share)
        return lax.psum(weighted, self.over).astype(attended.dtype)
