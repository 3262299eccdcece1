"""`Proposer`: what a method of speculative decoding must provide, and what it is given."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from atom_jax.cache import Paged
from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models.batches import PagedBatch
from atom_jax.models.graph import ModelGraph, Weights
from atom_jax.models.layers import Hidden
from atom_jax.models.ops import Ops
from atom_jax.sampling.metadata import SamplingMetadata

NO_DRAFT = -1  # in place of a draft: the proposer has no guess

Drafts = Int[Array, "rows drafts"]  # in the target's token ids
Launch = Callable[..., Any]  # `launch(program, *arrays, **static)` runs a jitted program


class ProposerState(NamedTuple):
    """What a proposer keeps on the device between steps."""

    kv_cache: list[Pages]  # one array for each of its `cache_specs`
    by_slot: Any  # arrays as `Proposer.state_shapes` describes them, zeros at first


class Target(NamedTuple):
    """The static facts of the model that is drafted for."""

    graph: ModelGraph
    ops: Ops
    page_size: int
    sampled_vocab_size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TargetPass:
    """A forward pass that the target has just made. Its tokens lie flat, with padding at the end.

    A row may end in drafts. How many of them stand is decided only afterwards.
    """

    target: Target = dataclasses.field(metadata={"static": True})
    batch: PagedBatch  # with the page table that the proposer's pages follow
    slots: Int[Array, " rows"]
    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    features: tuple[Hidden, ...]  # the outputs of `Proposer.feature_layers`

    @property
    def is_real(self) -> Bool[Array, " tokens"]:
        """Whether a token is neither padding nor a repeat, as a paused row of a multi-step is."""
        return self.batch.slot_mapping >= 0

    @property
    def token_rows(self) -> Int[Array, " tokens"]:
        """The row that each token belongs to."""
        return self.batch.ragged.sequence_of(jnp.arange(len(self.tokens)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DraftRows:
    """The decoding sequences of a step with drafts. Padding rows come last.

    A row has pages up to `positions + counts`, and a proposer must write no further.
    """

    target: Target = dataclasses.field(metadata={"static": True})
    num_drafts: int = dataclasses.field(metadata={"static": True})
    slots: Int[Array, " rows"]
    last_tokens: Int[Array, " rows"]  # drawn, but not yet read by the target
    positions: Int[Array, " rows"]  # of `last_tokens`
    counts: Int[Array, " rows"]  # drafts that will be verified: up to `num_drafts`; -1 for padding
    page_ids: Int[Array, " entries"]
    page_starts: Int[Array, " rows"]
    sampling: SamplingMetadata

    def batch_at(self, offset: Int[Array, ""] | int, width: int = 1) -> tuple[PagedBatch, Array]:
        """A batch of `width` tokens a row, from `positions + offset` on, and their positions.

        A row that has no drafts, or no pages that far, stores nothing and attends to next to
        nothing.
        """
        active = (self.counts > 0) & (offset + width - 1 <= self.counts)
        query_lens = jnp.where(self.counts >= 0, width, 0)
        ragged = RaggedBatch(
            query_lens=query_lens,
            context_lens=jnp.where(active, self.positions + offset + width, query_lens),
            page_starts=self.page_starts,
            page_ids=self.page_ids,
            decode_only=width == 1,
            short_queries=True,
        )
        positions, slot_mapping = ragged.locate(len(active) * width, self.target.page_size)
        return PagedBatch(ragged, jnp.where(active.repeat(width), slot_mapping, -1)), positions


class Proposer:
    """The static half of a method. Subclasses are frozen dataclasses, since they key programs.

    Its functions are pure, and are traced into the target's step. Their `weights` hold the target's
    `"embed"` and `"head"`, and the proposer's own as `"drafter"`. A wrong draft costs only time.
    """

    drafts_in_one_pass = False  # or else it takes a pass for each draft

    @property
    def cache_specs(self) -> tuple[Paged, ...]:
        """Its layers' keys and values. They lie in the engine's pool, and no window frees them."""
        return ()

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers whose outputs `observe` gets."""
        return ()

    @property
    def is_built_in(self) -> bool:
        """Whether all of its code is this package's own, so that its programs may be stored."""
        return True

    def reads_last_layer_of(self, target: ModelGraph) -> bool:
        return len(target.layers) - 1 in self.feature_layers

    def state_shapes(self, slots: int, max_length: int, max_drafts: int, dtype: jnp.dtype) -> Any:
        """`ProposerState.by_slot`, as a pytree of `jax.ShapeDtypeStruct`. No mesh splits it."""
        raise NotImplementedError

    def weights_of_a_pass(self, weights: Weights) -> Any:
        """The matrices that one pass multiplies by, from which its time is predicted."""
        raise NotImplementedError

    def weights_to_observe(self, weights: Weights) -> Weights:
        """The part of `weights` that `observe` gets, since each argument costs the host time."""
        return {"embed": weights["embed"], "drafter": weights["drafter"]}

    def observe(self, weights: Weights, state: ProposerState, seen: TargetPass) -> ProposerState:
        """Follow the target. Every step ends with this, with or without drafts, so it is cheap."""
        raise NotImplementedError

    def propose(
        self, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        """Guess the `rows.num_drafts` tokens that follow each row's last."""
        raise NotImplementedError

    def launch_propose(
        self, launch: Launch, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        """Run `propose` where a step is several launches, as on a CPU: by default, as one."""
        return launch(_propose, weights, state, rows, proposer=self)


class Drafter(NamedTuple):
    """A proposer and its weights, which lie on the target's devices."""

    proposer: Proposer
    weights: Any
    max_drafts: int


@functools.partial(jax.jit, static_argnames="proposer", donate_argnames="state")
def _propose(
    weights: Weights, state: ProposerState, rows: DraftRows, *, proposer: Proposer
) -> tuple[Drafts, ProposerState]:
    return proposer.propose(weights, state, rows)


@functools.partial(jax.jit, static_argnames="proposer", donate_argnames="state")
def observe(
    weights: Weights, state: ProposerState, seen: TargetPass, *, proposer: Proposer
) -> ProposerState:
    with jax.named_scope("observe"):
        return proposer.observe(weights, state, seen)
