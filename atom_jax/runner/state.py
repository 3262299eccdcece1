"""What stays on the devices from one step to the next, and what a stage's programs are keyed by."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.cache import CacheLayout, Paged
from atom_jax.kernels.paged_attention.layout import Pages, pages_dtype
from atom_jax.models.graph import ModelGraph
from atom_jax.models.ops import Ops
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.speculation.proposer import Proposer, ProposerState, Target
from atom_jax.sampling.draw import LastTokens
from atom_jax.sharding import Layout

PageTable = Int[Array, " slots_times_width"]
Lengths = Int[Array, " slots_plus_1"]  # padding rows write to the last entry
Zeros = Callable[[tuple[int, ...], DTypeLike, Sharding], Array]


class StageModel(NamedTuple):
    """With a bucket, the static half of a stage's forward pass."""

    graph: ModelGraph
    layers: range
    cache: CacheLayout
    page_size: int
    ops: Ops
    cascade: bool
    sampled_vocab_size: int
    proposer: Proposer | None = None
    forced_length: float | None = None  # `Speculation.forced_length`
    max_loras: int = 0
    processed_logprobs: bool = False

    @property
    def target(self) -> Target:
        """The model as a proposer sees it."""
        return Target(self.graph, self.ops, self.page_size, self.sampled_vocab_size)

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.graph.layers)


class DeviceState(NamedTuple):
    """What a forward pass updates in place.

    `hidden` is here so that the pass has no fresh output: XLA may use outputs as scratch space, and
    must patch its CUDA graph wherever an address differs from the last step's.
    """

    kv_cache: list[Pages]
    page_tables: tuple[PageTable, ...]  # by page group; a step uploads only the new entries
    lengths: Lengths  # tokens that each slot has read, which the host learns a step late
    hidden: Float[Array, "max_tokens embed"] | None  # the model's last layer's output
    proposer: ProposerState | None = None


@dataclasses.dataclass
class Stage:
    """A range of layers on its own devices. Without a pipeline, the whole model is one."""

    model: StageModel
    layout: Layout
    state: DeviceState
    last_tokens: LastTokens  # the last stage draws them, and the first reads them

    @functools.cached_property
    def whole(self) -> Sharding:
        """The sharding of an array of which each of the stage's devices has all."""
        return self.layout.sharding()

    @functools.cached_property
    def by_token(self) -> Sharding:
        return self.layout.sharding("tokens")


def page_table_width(spec: RunnerSpec, num_pages: int) -> int:
    """The entries that each slot has in a page table."""
    return max(-(-spec.longest_sequence(num_pages) // spec.page_size), spec.cache.state_pages)


def proposer_shapes(spec: RunnerSpec, max_length: int) -> Any:
    """The shapes of `ProposerState.by_slot`, for sequences of up to that length."""
    if (speculation := spec.speculation) is None:
        return None
    slots, drafts = spec.max_num_seqs, speculation.max_drafts
    return speculation.proposer.state_shapes(slots, max_length, drafts, spec.dtype)


def allocate_stage(
    spec: RunnerSpec, num_pages: int, replica: int, index: int, zeros: Zeros
) -> Stage:
    """One stage of one replica, with a KV cache as its layers' specs describe it."""
    layout, cache, slots = spec.layout.part((index,), replica), spec.cache, spec.max_num_seqs
    model = StageModel(
        graph=spec.graph,
        layers=spec.layout.stages[index],
        cache=cache,
        page_size=spec.page_size,
        ops=Ops(dataclasses.replace(spec.kernels, prefetch=spec.prefetches), layout.split),
        cascade=spec.cascade,
        sampled_vocab_size=spec.sampled_vocab_size,
        proposer=spec.proposer,
        forced_length=spec.speculation.forced_length if spec.speculation else None,
        max_loras=spec.max_loras,
        processed_logprobs=spec.processed_logprobs,
    )
    whole, pool_pages = layout.sharding(), num_pages * len(cache.windows)
    stored = pages_dtype(spec.cache_dtype, spec.device.platform)
    entries = slots * page_table_width(spec, num_pages)
    hidden = spec.buckets.token_counts[-1], spec.config.residual_size

    def pages(array: Paged) -> Pages:
        shape = array.shape(pool_pages, spec.page_size)
        return zeros(shape, stored, layout.sharding(*array.logical_axes))

    proposer = None
    if spec.speculation is not None:
        by_slot = proposer_shapes(spec, page_table_width(spec, num_pages) * spec.page_size)
        proposer = ProposerState(
            kv_cache=list(map(pages, cache.drafter_arrays)),
            by_slot=jax.tree.map(lambda array: zeros(array.shape, array.dtype, whole), by_slot),
        )
    state = DeviceState(
        kv_cache=list(map(pages, cache.arrays[index])),
        page_tables=tuple(zeros((entries,), np.int32, whole) for _ in range(cache.num_tables)),
        lengths=zeros((slots + 1,), np.int32, whole),
        hidden=zeros(hidden, spec.dtype, whole) if model.is_last else None,
        proposer=proposer,
    )
    return Stage(model, layout, state, last_tokens=zeros((slots + 1,), np.int32, whole))
