"""The rules as a traced function sees them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from atom_jax.sharding.rules import Axes, Table


@dataclasses.dataclass(frozen=True)
class Split:
    """How one stage's arrays are split over its mesh, by their logical axes.

    It names no device, so replicas share their traces. Without a mesh it changes nothing.
    """

    mesh: AbstractMesh | None = None
    rules: Table = ()

    def mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return dict(self.rules).get(axis or "", ())

    def ways(self, axis: str) -> int:
        sizes = self.mesh.shape if self.mesh else {}
        return math.prod(sizes[name] for name in self.mesh_axes(axis))

    def assign(self, axes: Axes) -> list[tuple[str, ...]]:
        """The mesh axes of each logical axis. Where two of them want one, the first gets it."""
        found: list[tuple[str, ...]] = []
        for axis in axes:
            found.append(tuple(n for n in self.mesh_axes(axis) if not any(n in f for f in found)))
        return found

    def spec(self, *axes: str | None) -> PartitionSpec:
        """The `PartitionSpec` of an array with these logical axes.

        It has no trailing `None`s, as JAX writes it: any other form would be traced again.
        """
        parts = [names or None for names in self.assign(axes)]
        while parts and parts[-1] is None:
            parts.pop()
        return PartitionSpec(*parts)

    def rows(self, count: int, axis: str = "tokens") -> str | None:
        """The logical axis of that many tokens. Those picked out of a step may not divide."""
        return None if count % self.ways(axis) else axis

    def for_whole_sequences(self) -> "Split":
        """The rules of the differentiable pass, which is one program for all the replicas.

        It has three more logical axes. Each part of the "batch" has sequences of its own: that is
        the replicas, and any split of the tokens that attention does not need for its heads or its
        context. Attention's "queries" are split over the batch and the context.
        And the "logits" stay split as the vocabulary is.
        """
        tokens, context = self.mesh_axes("tokens"), self.mesh_axes("context")
        attention = context + self.mesh_axes("cache_heads")
        batch = self.mesh_axes("replicas") + tuple(name for name in tokens if name not in attention)
        queries = batch + context
        tokens = queries + tuple(name for name in tokens if name not in queries)
        rules = dict(self.rules) | {"batch": batch, "queries": queries, "tokens": tokens}
        return Split(
            self.mesh, tuple(sorted((rules | {"logits": self.mesh_axes("vocab")}).items()))
        )

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        if self.mesh is None:
            return x
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, self.spec(*axes)))

    def on_shards(
        self,
        function: Callable[..., Any],
        inputs: Any = PartitionSpec(),  # noqa: B008
        outputs: Any = PartitionSpec(),  # noqa: B008
    ) -> Callable[..., Any]:
        """Run it on each device's part, by default the whole. XLA cannot split a Pallas kernel."""
        if self.mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
