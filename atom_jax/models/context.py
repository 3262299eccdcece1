"""`Context`: all that a layer is told of the pass that it is part of."""

import dataclasses

import jax
from jaxtyping import Array, Float, Int, Shaped

from atom_jax.cache import Cache
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.rope_cache import Heads, Rotation
from atom_jax.models.batches import DenseBatch, PagedBatch
from atom_jax.models.hooks import Hooks, LayerHooks
from atom_jax.models.ops import Ops
from atom_jax.models.rope import Rope


@dataclasses.dataclass(eq=False)
class AttentionLog:
    """The window of each call of `Context.attend`, noted while one layer is traced."""

    windows: list[int | None] = dataclasses.field(default_factory=list)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """A layer's view of a pass, be it a paged step or the differentiable pass, on a mesh or not.

    The pass's tokens lie flat, and belong to several sequences. So a layer may compute anything on
    each token alone, but reaches other tokens only through `attend`.

    Attributes:
        ops: Matmuls and lookups, with the engine's kernels and the mesh's collectives.
        positions: Each token's position in its sequence.
        lengths: The length of each token's sequence, as far as it is known.
        hooks: `hooks(point, x)` applies the caller's interventions and captures to `x`.

    The head works on tokens that were picked from a pass, so its context has only `ops`.
    """

    ops: Ops = dataclasses.field(metadata={"static": True})
    positions: Int[Array, " tokens"]
    lengths: Int[Array, " tokens"]
    batch: PagedBatch | DenseBatch | None = None
    hooks: Hooks = dataclasses.field(default=Hooks(LayerHooks()), metadata={"static": True})
    # The rotations that the model's layers use, worked out once for all of them.
    ropes: tuple[Rope, ...] = dataclasses.field(default=(), metadata={"static": True})
    rotations: tuple[Rotation, ...] = ()
    kv_scales: Float[Array, " 2"] | None = None  # this layer's, for an FP8 cache
    output_rows: Int[Array, " rows"] | None = None  # see `output_rows_of`
    log: AttentionLog | None = dataclasses.field(default=None, metadata={"static": True})

    def with_rotations(self, ropes: tuple[Rope, ...]) -> "Context":
        """This context with the rotation of each of `ropes` worked out."""
        rotations = tuple(rope.rotation(self.positions, self.lengths) for rope in ropes)
        return dataclasses.replace(self, ropes=ropes, rotations=rotations)

    def rotation(self, rope: Rope) -> Rotation:
        """The cosines and sines by which `rope` turns each token's queries and keys."""
        if rope in self.ropes:
            return self.rotations[self.ropes.index(rope)]
        return rope.rotation(self.positions, self.lengths)

    def attend(
        self, heads: Heads, cache: Cache, variant: AttentionVariant
    ) -> tuple[Queries, Cache]:
        """Store the keys and values, and attend each query to its sequence up to itself."""
        if self.batch is None or self.log is None:
            raise ValueError("Only a layer can attend: the embedding and the head have no batch.")
        self.log.windows.append(variant.window)
        return self.batch.attend(heads, cache, variant, self.ops, self.kv_scales)

    def output_rows_of(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "rows ..."]:
        """The rows of `x` that the layer must go on with, once it has attended.

        That is all of them, except in the last layer of a large step on the standard decoder.
        There only the tokens that are sampled from need the output projection and the MLP.
        """
        return x if self.output_rows is None else x[self.output_rows]
