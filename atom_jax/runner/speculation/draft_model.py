"""A smaller model of the same vocabulary as the proposer.

Its passes are too dear to follow every step. So it reads a sequence's prompt, and whatever was
generated without it, only when that sequence is next to get drafts: it *catches up*.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from atom_jax.cache import Paged
from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models import Context, transformer
from atom_jax.models.batches import PagedBatch
from atom_jax.models.graph import ModelGraph, Weights
from atom_jax.models.hooks import LayerHooks
from atom_jax.models.layers import Hidden
from atom_jax.runner.speculation.history import History, HistoryProposer
from atom_jax.runner.speculation.proposer import DraftRows, Drafts, Launch, ProposerState, Target
from atom_jax.sampling import draw
from atom_jax.scheduler import Plan

CATCH_UP_TOKENS = 128, 2048  # the sizes of its launches
CATCH_UP_ROWS = 64

CatchUp = Int[np.ndarray, "3 rows"]  # slots, first positions, and counts of tokens


@dataclasses.dataclass(frozen=True)
class DraftModel(HistoryProposer):
    """Drafts by sampling from a whole model.

    It draws with the random numbers that the target will use at the same position. So the closer
    the two distributions are, the likelier the same token, at any temperature.
    """

    graph: ModelGraph

    @property
    def cache_specs(self) -> tuple[Paged, ...]:
        return self.graph.cache_specs

    @property
    def is_built_in(self) -> bool:
        return self.graph.is_built_in

    def weights_of_a_pass(self, weights: Weights) -> Any:
        own = weights["drafter"]
        return own["layers"], own["embed" if self.graph.config.tied_embeddings else "head"]

    def propose(
        self, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        def next_pass(carried: tuple[Array, list[Pages]], index: Array) -> tuple[Any, Array]:
            tokens, kv_cache = self._pass(operator.call, weights, *carried, rows, index)
            return (tokens, kv_cache), tokens

        first = self._first_pass(operator.call, weights, state, rows)
        (_, kv_cache), later = lax.scan(next_pass, first, jnp.arange(1, rows.num_drafts))
        return jnp.concatenate([first[0][None], later]).T, state._replace(kv_cache=kv_cache)

    def launch_propose(
        self, launch: Launch, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Drafts, ProposerState]:
        """A launch for each layer, as the target has: all layers then share one small program."""
        tokens, kv_cache = self._first_pass(launch, weights, state, rows)
        drafts = [tokens]
        for index in np.arange(1, rows.num_drafts, dtype=np.int32):
            tokens, kv_cache = self._pass(launch, weights, tokens, kv_cache, rows, index)
            drafts.append(tokens)
        return launch(_side_by_side, drafts), state._replace(kv_cache=kv_cache)

    def catch_up(
        self,
        launch: Launch,
        weights: Weights,
        state: ProposerState,
        page_ids: Int[Array, " entries"],
        runs: Int[Array, "3 rows"],
        target: Target,
        size: int,
    ) -> ProposerState:
        """Read runs of known tokens, `size` at most, for their keys and values."""
        inputs = weights["embed"], state.by_slot, page_ids, runs
        x, context = launch(_embed_runs, *inputs, graph=self.graph, target=target, size=size)
        _, kv_cache = _run_layers(launch, self.graph, weights, x, state.kv_cache, context)
        return state._replace(kv_cache=kv_cache)

    def _first_pass(
        self, launch: Launch, weights: Weights, state: ProposerState, rows: DraftRows
    ) -> tuple[Array, list[Pages]]:
        """It reads two tokens a row: if every draft was accepted, it has not seen the last one."""
        tokens = launch(_last_two, state.by_slot, rows)
        return self._pass(launch, weights, tokens, state.kv_cache, rows, np.int32(0))

    def _pass(
        self,
        launch: Launch,
        weights: Weights,
        tokens: Int[Array, " tokens"],
        kv_cache: list[Pages],
        rows: DraftRows,
        index: Any,
    ) -> tuple[Int[Array, " rows"], list[Pages]]:
        """Read each row's newest tokens, and draw its draft of that index."""
        own, graph = weights["drafter"], self.graph
        x, context = launch(_embed_drafts, own["embed"], tokens, rows, index, graph=graph)
        x, kv_cache = _run_layers(launch, graph, own, x, kv_cache, context)
        ends = {"embed": own["embed"], "head": own["head"]}
        return launch(_draw_draft, ends, x, rows, index, graph=graph), kv_cache


@jax.jit
def _last_two(history: History, rows: DraftRows) -> Int[Array, " tokens"]:
    return jnp.stack([history[rows.slots, rows.positions - 1], rows.last_tokens], axis=1).ravel()


@jax.jit
def _side_by_side(drafts: list[Int[Array, " rows"]]) -> Drafts:
    return jnp.stack(drafts, axis=1)


def _embed(
    graph: ModelGraph,
    embed: Weights,
    tokens: Int[Array, " tokens"],
    batch: PagedBatch,
    positions: Int[Array, " tokens"],
    target: Target,
) -> tuple[Hidden, Context]:
    context = Context(target.ops, positions, positions + 1, batch).with_rotations(graph.ropes)
    tokens = tokens.clip(0, graph.config.vocab_size - 1)
    return transformer.embed(graph, {"embed": embed}, tokens, context).x, context


@functools.partial(jax.jit, static_argnames="graph")
def _embed_drafts(
    embed: Weights, tokens: Array, rows: DraftRows, index: Array, *, graph: ModelGraph
) -> tuple[Hidden, Context]:
    width = len(tokens) // len(rows.slots)
    batch, positions = rows.batch_at(index - width + 1, width)
    return _embed(graph, embed, tokens, batch, positions, rows.target)


def _run_layers(
    launch: Launch,
    graph: ModelGraph,
    weights: Weights,
    x: Hidden,
    kv_cache: list[Pages],
    context: Context,
) -> tuple[Hidden, list[Pages]]:
    caches, updated = iter(kv_cache), []
    for layer, held in zip(graph.layers, weights["layers"], strict=True):
        cache = next(caches) if layer.cache_spec else None
        x, cache, _ = launch(
            transformer.run_layer, held, x, cache, context, LayerHooks(), layer=layer
        )
        updated += [] if cache is None else [cache]
    return x, updated


@functools.partial(jax.jit, static_argnames="graph")
def _draw_draft(
    weights: Weights, x: Hidden, rows: DraftRows, index: Array, *, graph: ModelGraph
) -> Int[Array, " rows"]:
    target = rows.target
    newest = x.reshape(len(rows.slots), -1, x.shape[-1])[:, -1]
    logits = transformer.head(graph, weights, newest, target.ops)
    position = jnp.where(index < rows.counts, rows.positions + index + 1, 0)
    on_one_device = functools.partial(
        draw.draw_tokens,
        vocab_size=min(target.sampled_vocab_size, graph.config.vocab_size),
        kernels=target.ops.kernels,
    )
    metadata = rows.sampling._replace(position=position)
    return target.ops.split.on_shards(on_one_device)(logits, metadata)


# Catching up


@functools.partial(jax.jit, static_argnames=("graph", "target", "size"))
def _embed_runs(
    embed: Weights,
    history: History,
    page_ids: Array,
    runs: Array,
    *,
    graph: ModelGraph,
    target: Target,
    size: int,
) -> tuple[Hidden, Context]:
    slots, starts, counts = runs
    ragged = RaggedBatch(
        query_lens=counts,
        context_lens=starts + counts,
        page_starts=slots * (len(page_ids) // len(history)),
        page_ids=page_ids,
    )
    positions, slot_mapping = ragged.locate(size, target.page_size)
    tokens = history[slots[ragged.sequence_of(jnp.arange(size))], positions]
    return _embed(graph, embed, tokens, PagedBatch(ragged, slot_mapping), positions, target)


class ReadingProgress:
    """The host's record of what the draft model has read, from which it plans to catch up."""

    def __init__(self, slots: int, width: int, pool_pages: int, page_size: int) -> None:
        self._page_size = page_size
        self._page_table = np.zeros((slots, width), np.int32)
        self._page_is_read = np.zeros(pool_pages, bool)  # so a shared prefix is read only once
        self._first_unread = np.zeros(slots, np.int64)  # a position; it may be too low
        self._is_behind = np.zeros(slots, bool)

    def follow(self, plan: Plan, max_drafts: int) -> Iterator[tuple[CatchUp, int]]:
        """Note a plan. Yields the launches that it needs first: their runs and their sizes."""
        self._note_pages(plan)
        drafts = (plan.counts > 1) & (plan.drafts > 0)
        runs = []
        for row in np.flatnonzero(drafts & self._is_behind[plan.slots]).tolist():
            slot, end = int(plan.slots[row]), int(plan.starts[row])  # exact after no drafts
            runs.append((slot, self._read_up_to(slot, end), end))
        self._is_behind[plan.slots] = ~drafts
        self._first_unread[plan.slots[drafts]] = np.maximum(plan.starts[drafts] - max_drafts, 0)
        return _in_launches(runs)

    def _note_pages(self, plan: Plan) -> None:
        borrowed = {new.slot: new.num_cached_tokens // self._page_size for new in plan.admitted}
        self._first_unread[list(borrowed)] = 0
        for run in plan.new_pages:
            if run.group == 0:
                self._page_table[run.slot, run.first : run.first + len(run.pages)] = run.pages
            own = run.pages[max(borrowed.get(run.slot, 0) - run.first, 0) :]
            self._page_is_read[list(own)] = False

    def _read_up_to(self, slot: int, end: int) -> int:
        """Mark the slot's whole pages before `end` as read. Returns where to start reading."""
        size, start = self._page_size, int(self._first_unread[slot])
        pages = self._page_table[slot, start // size : end // size]
        already_read = int(self._page_is_read[pages].cumprod().sum())
        self._page_is_read[pages] = True
        return max(start, (start // size + already_read) * size)


def _in_launches(runs: list[tuple[int, int, int]]) -> Iterator[tuple[CatchUp, int]]:
    """Cut runs of (slot, start, end) into launches, keeping their order."""
    most, rows, total = CATCH_UP_TOKENS[-1], list[tuple[int, int, int]](), 0
    for slot, start, end in runs:
        while start < end:
            count = min(end - start, most - total)
            rows.append((slot, start, count))
            start, total = start + count, total + count
            if total == most or len(rows) == CATCH_UP_ROWS:
                yield _padded(rows, total)
                rows, total = [], 0
    if rows:
        yield _padded(rows, total)


def blank_runs() -> CatchUp:
    return np.zeros((3, CATCH_UP_ROWS), np.int32)


def _padded(rows: list[tuple[int, int, int]], tokens: int) -> tuple[CatchUp, int]:
    runs = blank_runs()
    runs[:, : len(rows)] = np.transpose(rows)
    return runs, next(size for size in CATCH_UP_TOKENS if size >= tokens)
