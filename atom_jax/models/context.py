"""`Context`: all that a layer is told of the pass that it is part of."""

import dataclasses
import functools

import jax
from jaxtyping import Array, Float, Int, Shaped

from atom_jax.cache import Cache, CacheSpec, PagedKV, PagedLatent, RecurrentState, SharedKV
from atom_jax.hooks import PATTERN
from atom_jax.kernels.latent_attention import Expansion, LatentQueries, Results
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.kernels.paged_attention.layout import Queries
from atom_jax.kernels.recurrence import InputParts, Inputs, Outputs, Rule, joined
from atom_jax.kernels.recurrence.xla import state_size
from atom_jax.kernels.rope_cache import Heads, Rotation
from atom_jax.kernels.sparse_attention import ChosenBlocks, Indexer
from atom_jax.models.batches import PagedBatch
from atom_jax.models.hooks import Hooks, LayerHooks
from atom_jax.models.ops import Ops
from atom_jax.models.packed_batch import PackedBatch
from atom_jax.models.rope import Rope


@dataclasses.dataclass(eq=False)
class AttentionLog:
    """The window of each call that reaches other tokens, noted while one layer is traced."""

    spec: CacheSpec = None  # the layer's
    windows: list[int | None] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def parts(self) -> list["AttentionLog"]:
        """A log for each part, if the spec is a tuple."""
        return [AttentionLog(part) for part in self.spec] if isinstance(self.spec, tuple) else []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """A layer's view of a pass, be it a paged step or the differentiable pass, on a mesh or not.

    The pass's tokens lie flat, and belong to several sequences. So a layer may compute anything on
    each token alone, but reaches other tokens only through `attend`, `attend_shared`,
    `attend_latents`, `recur` and their kin: whichever suits its `cache_spec`.

    Attributes:
        ops: Matmuls and lookups, with the engine's kernels and the mesh's collectives.
        positions: Each token's position in its sequence.
        lengths: The length of each token's sequence, as far as it is known.
        hooks: `hooks(point, x)` applies the caller's interventions and captures to `x`.
        layer_input: This layer's entry in the embedding's `layer_inputs`, if it has that method.

    The head works on tokens that were picked from a pass, so its context has only `ops`.
    """

    ops: Ops = dataclasses.field(metadata={"static": True})
    positions: Int[Array, " tokens"]
    lengths: Int[Array, " tokens"]
    batch: PagedBatch | tuple[PagedBatch, ...] | PackedBatch | None = None  # a tuple by cache part
    hooks: Hooks = dataclasses.field(default=Hooks(LayerHooks()), metadata={"static": True})
    # The rotations that the model's layers use, worked out once for all of them.
    ropes: tuple[Rope, ...] = dataclasses.field(default=(), metadata={"static": True})
    rotations: tuple[Rotation, ...] = ()
    kv_scales: Float[Array, " 2"] | None = None  # this layer's, for an FP8 cache
    output_rows: Int[Array, " rows"] | None = None  # see `output_rows_of`
    layer_input: Shaped[Array, "tokens ..."] | None = None
    slots_by_token: Int[Array, " tokens"] | None = None  # see `adapter_slots`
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

    @property
    def adapter_slots(self) -> Int[Array, " rows"]:
        """In an engine with adapters, the slot of each row that the layer is working on."""
        assert self.slots_by_token is not None
        has_attended = self.log is not None and self.log.windows
        return self.output_rows_of(self.slots_by_token) if has_attended else self.slots_by_token

    def part(self, index: int) -> "Context":
        """The context for one part of a layer's cache, whose `cache_spec` is a tuple."""
        if self.log is None or not self.log.parts:
            raise TypeError("Only a layer whose cache_spec is a tuple has parts.")
        batch = self.batch[index] if isinstance(self.batch, tuple) else self.batch
        return dataclasses.replace(self, batch=batch, log=self.log.parts[index])

    def attend(
        self, heads: Heads, cache: Cache, variant: AttentionVariant
    ) -> tuple[Queries, Cache]:
        """Store the keys and values, and attend each query to its sequence up to itself."""
        batch = self._batch_for(PagedKV, variant.window)
        return batch.attend(heads, cache, variant, self.ops, self.kv_scales)

    def attend_shared(self, queries: Queries, cache: Cache, variant: AttentionVariant) -> Queries:
        """Attend to the keys and values of an earlier layer, with that layer's window."""
        batch = self._batch_for(SharedKV, variant.window)
        return batch.attend_shared(queries, cache, variant, self.ops, self.kv_scales)

    def attend_latents(
        self,
        queries: LatentQueries,
        latents: Float[Array, "tokens size"],
        expansion: Expansion,
        cache: Cache,
        variant: AttentionVariant,
    ) -> tuple[Results, Cache]:
        """Store the latents, and attend to the keys and values that they expand into."""
        batch = self._batch_for(PagedLatent, variant.window)
        return batch.attend_latents(queries, latents, expansion, cache, variant, self.ops)

    def choose_blocks(self, indexer: Indexer, cache: Cache) -> tuple[ChosenBlocks, Cache]:
        """Store an indexer's keys, as latents, and pick the earlier blocks that each token sees."""
        return self._batch_for(PagedLatent, None).choose_blocks(indexer, cache, self.ops)

    def attend_to_blocks(
        self, heads: Heads, chosen: ChosenBlocks, cache: Cache, scale: float
    ) -> tuple[Queries, Cache]:
        """`attend`, to the chosen blocks and to a token's own unfinished one."""
        batch = self._batch_for(PagedKV, None)
        return batch.attend(heads, cache, AttentionVariant(scale), self.ops, self.kv_scales, chosen)

    def recur(self, rule: Rule, inputs: Inputs | InputParts, cache: Cache) -> tuple[Outputs, Cache]:
        """Take each sequence's state through its tokens. See `kernels.recurrence.Rule`."""
        batch, (_, heads, input_size) = self._batch_for(RecurrentState, None), joined(inputs).shape
        needed = RecurrentState(heads, state_size(rule, heads), input_size)
        if self.log is not None and self.log.spec != needed:
            raise TypeError(f"This recurrence needs the cache_spec {needed}, not {self.log.spec}.")
        return batch.recur(rule, inputs, cache, self.ops)

    def _batch_for(self, kind: type, window: int | None) -> PagedBatch | PackedBatch:
        """The batch, for a call that needs that kind of cache."""
        if self.batch is None or self.log is None:
            raise ValueError("Only a layer can attend: the embedding and the head have no batch.")
        if isinstance(self.batch, tuple) or self.log.parts:
            raise TypeError("This layer's cache has several parts. Use context.part(index).")
        if self.log.spec is not None and not isinstance(self.log.spec, kind):
            raise TypeError(
                f"This call needs a {kind.__name__} as cache_spec, not {self.log.spec}."
            )
        self.log.windows.append(window)
        if isinstance(self.batch, PackedBatch) and self.hooks.wants(PATTERN):
            return dataclasses.replace(self.batch, pattern_hooks=self.hooks)
        return self.batch

    def output_rows_of(self, x: Shaped[Array, "tokens ..."]) -> Shaped[Array, "rows ..."]:
        """The rows of `x` that the layer must go on with, once it has attended.

        That is all of them, except in the last layer of a large step on the standard decoder.
        There only the tokens that are sampled from need the output projection and the MLP.
        """
        return x if self.output_rows is None else x[self.output_rows]
