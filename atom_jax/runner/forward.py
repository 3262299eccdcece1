"""A step's forward pass on the device: unpack the plan, embed, and run a stage's layers."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from atom_jax.cache import Cache, Caches, SharedKV
from atom_jax.cache.layout import Place
from atom_jax.hooks import Site, Token
from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models import Context, transformer
from atom_jax.models.adapter import EMBEDDING, attached
from atom_jax.models.batches import PagedBatch, StateBatch
from atom_jax.models.graph import Weights
from atom_jax.models.hooks import Activations, LayerHooks, Operands
from atom_jax.models.layers import Hidden
from atom_jax.runner import inputs
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.hooks import HookInputs
from atom_jax.runner.speculation import proposer
from atom_jax.runner.state import DeviceState, Lengths, PageTable, StageModel
from atom_jax.sampling.draw import LastTokens
from atom_jax.sharding import Split

Captured = dict[Site, Activations]


class Prepared(NamedTuple):
    """What all the layers of a step need, worked out once."""

    context: Context
    batches: tuple[PagedBatch, ...]  # by page table; each holds its own, updated
    lengths: Lengths
    x: Hidden | None  # the embedded tokens, on the first stage
    layer_inputs: tuple[Array, ...]  # what the embedding has for each layer, if anything
    slots: Int[Array, " rows"]  # these two are for a proposer and for hooks
    tokens: Token
    operands: list[Operands] | None
    captured: Captured  # at the embedding


def forward(
    weights: Weights,
    state: DeviceState,
    last_tokens: LastTokens,
    x: Hidden | None,
    packed: Int[Array, " packed"],
    *,
    model: StageModel,
    bucket: Bucket,
    paused: Bool[Array, " rows"] | None = None,
    hooks: HookInputs | None = None,
    call: Callable[..., Any] = operator.call,
) -> tuple[DeviceState, Hidden, Captured]:
    """Run a step's tokens through a stage's layers. `x` is what the stage before handed over.

    A GPU traces this whole as one program. A CPU runs it as it stands, so that each part that goes
    through `call` is a launch, and all layers share one small program.
    """
    tables_and_lengths = state.page_tables, state.lengths
    prepared: Prepared = call(
        _prepare,
        {"embed": _adapted(weights["embed"], EMBEDDING, weights, model)},
        tables_and_lengths,
        last_tokens,
        packed,
        paused,
        hooks,
        model=model,
        bucket=bucket,
    )
    x = prepared.x if x is None else x
    hooks_of = {}
    if hooks is not None and prepared.operands is not None:
        hooks_of = hooks.by_layer(prepared.tokens, prepared.operands)

    kv_cache, captured, features = list(state.kv_cache), prepared.captured, {}
    for index in model.layers:
        cache, arrays = _cache_of(index, kv_cache, model)
        with jax.named_scope(f"layer_{index}"):
            output: transformer.LayerOutput = call(
                transformer.run_layer,
                _adapted(weights["layers"][index], index, weights, model),
                x,
                cache,
                _context_of(index, prepared, model, bucket),
                hooks_of.get(index, LayerHooks()).of_embedding(False),
                layer=model.graph.layers[index],
            )
        x = output.x
        if model.proposer is not None and index in model.proposer.feature_layers:
            features[index] = x
        for array, pages in zip(arrays, jax.tree.leaves(output.cache), strict=False):
            kv_cache[array] = pages
        captured |= {(point, index): rows for point, rows in output.captured.items()}

    assert x is not None
    hidden = call(_keep, state.hidden, x, split=model.ops.split) if model.is_last else None
    page_tables = tuple(batch.ragged.page_ids for batch in prepared.batches)
    followed = _show_proposer(call, weights, state.proposer, prepared, features, model)
    return DeviceState(kv_cache, page_tables, prepared.lengths, hidden, followed), x, captured


def _adapted(own: Weights, layer: int, weights: Weights, model: StageModel) -> Weights:
    """A layer's own weights, with the factors of the adapters' slots if the engine has any."""
    if not model.max_loras:
        return own
    return attached(own, weights["adapters"].get(layer, {}), model.max_loras)


def _show_proposer(
    call: Callable[..., Any],
    weights: Weights,
    state: proposer.ProposerState | None,
    prepared: Prepared,
    features: dict[int, Hidden],
    model: StageModel,
) -> proposer.ProposerState | None:
    """Let the proposer of speculative decoding, if there is one, follow the pass."""
    if model.proposer is None:
        return None
    seen = proposer.TargetPass(
        target=model.target,
        batch=prepared.batches[0],
        slots=prepared.slots,
        tokens=prepared.tokens.id,
        positions=prepared.tokens.position,
        features=tuple(features[layer] for layer in model.proposer.feature_layers),
    )
    held = model.proposer.weights_to_observe(weights)
    return call(proposer.observe, held, state, seen, proposer=model.proposer)


def _places_of(layer: int, model: StageModel) -> list[Place]:
    """Where each part of a layer's cache lies."""
    places = (model.cache.places[part] for part in model.graph.parts_of(range(layer, layer + 1)))
    return [place for place in places if place is not None]


def _cache_of(
    layer: int, kv_cache: list[Pages], model: StageModel
) -> tuple["Cache | Caches", list[int]]:
    """What a layer is handed as its cache, and which of the pool's arrays that is."""
    by_part = [place.array for place in _places_of(layer, model)]
    arrays = list(dict.fromkeys(by_part))
    held = tuple(kv_cache[array] for array in arrays)
    if isinstance(model.graph.layers[layer].cache_spec, tuple):
        return Caches(held, tuple(map(arrays.index, by_part))), arrays
    return held[0] if held else None, arrays


def _context_of(layer: int, prepared: Prepared, model: StageModel, bucket: Bucket) -> Context:
    def batch_at(place: Place) -> PagedBatch:
        batch, first_page = prepared.batches[place.group], cast(Array, np.int32(place.first))
        if place.group < len(model.cache.windows):
            return batch
        pending, has_drafts = model.cache.max_pending, bucket.drafts > 0
        return StateBatch(batch.ragged, batch.slot_mapping, first_page, pending, has_drafts)

    spec = model.graph.layers[layer].cache_spec
    batches = tuple(map(batch_at, _places_of(layer, model))) or prepared.batches[:1]
    output_rows = None
    if bucket.row_ends_only and layer == len(model.graph.layers) - 1:
        output_rows = batches[0].ragged.query_starts + batches[0].ragged.query_lens - 1
    scales = model.graph.config.kv_scales
    owner = spec.layer if isinstance(spec, SharedKV) else layer
    kv_scales: Any = np.array(scales[owner], np.float32) if scales else None
    return dataclasses.replace(
        prepared.context,
        batch=batches if isinstance(spec, tuple) else batches[0],
        output_rows=output_rows,
        kv_scales=kv_scales,
        layer_input=prepared.layer_inputs[layer] if prepared.layer_inputs else None,
    )


@functools.partial(jax.jit, static_argnames=("model", "bucket"), donate_argnames="updated")
def _prepare(
    weights: Weights,
    updated: tuple[tuple[PageTable, ...], Lengths],
    last_tokens: LastTokens,
    packed: Int[Array, " packed"],
    paused: Bool[Array, " rows"] | None,
    hooks: HookInputs | None,
    *,
    model: StageModel,
    bucket: Bucket,
) -> Prepared:
    """Fill in what only the device knows, and bring the page tables and lengths up to date.

    A `paused` row has used up its part of a launch of several steps. Attention allows no gap among
    the rows, so it repeats its last position, and stores nothing.
    """
    step, (page_tables, lengths) = inputs.unpack(packed, bucket), updated
    num_slots = len(lengths) - 1

    def by_token(of_decodes: Array) -> Array:
        """Decodes come first, so a decode's token has the index of its row."""
        return jnp.pad(of_decodes, (0, bucket.tokens - bucket.rows))

    from_device = step.tokens == inputs.FROM_DEVICE
    tokens = jnp.where(from_device, by_token(last_tokens[step.slots]), step.tokens)
    starts = jnp.where(step.starts == inputs.FROM_DEVICE, lengths[step.slots], step.starts)
    ends = starts + step.counts if paused is None else starts + step.counts - paused
    lengths = lengths.at[jnp.where(step.counts > 0, step.slots, num_slots)].set(ends)

    batches = []
    for table in write_pages(page_tables, step.page_writes):
        ragged = RaggedBatch(
            query_lens=step.counts,
            context_lens=ends,
            page_starts=step.slots * (len(table) // num_slots),
            page_ids=table,
            decode_only=bucket.decode_only,
            shared_lens=step.shared_lens if model.cascade else None,
            narrow=bucket.narrow,
            short_queries=bucket.drafts > 0,
        )
        positions, slot_mapping = ragged.locate(bucket.tokens, model.page_size)
        if paused is not None:
            slot_mapping = jnp.where(by_token(paused), -1, slot_mapping)
        batches.append(PagedBatch(ragged, slot_mapping))

    row = ragged.sequence_of(jnp.arange(bucket.tokens))
    adapters = step.adapters[row] if model.max_loras else None
    context = Context(
        model.ops, positions, jnp.maximum(step.known, ends)[row], slots_by_token=adapters
    )
    context = context.with_rotations(model.graph.ropes)
    x, layer_inputs, captured = None, tuple[Array, ...](), Captured()
    token, operands = Token(tokens, positions), None if hooks is None else hooks.operands()
    hooks_of = {} if hooks is None else hooks.by_layer(token, operands or ())
    if model.layers.start == 0:
        first = hooks_of.get(0, LayerHooks())
        x, layer_inputs, captured = transformer.embed(model.graph, weights, tokens, context, first)
    return Prepared(
        context=context,
        # The barrier keeps each layer from working these out of `packed` again.
        batches=lax.optimization_barrier(tuple(batches)),
        lengths=lengths,
        x=x,
        layer_inputs=layer_inputs,
        slots=step.slots,
        tokens=token,
        operands=operands,
        captured=captured,
    )


def write_pages(
    page_tables: tuple[PageTable, ...], writes: Int[Array, "2 writes"]
) -> tuple[PageTable, ...]:
    """Set entries, which are numbered through all the tables."""
    (entries, pages), size = writes, len(page_tables[0])
    return tuple(
        table.at[entries - group * size].set(pages, mode="drop", wrap_negative_indices=False)
        for group, table in enumerate(page_tables)
    )


write_page_tables = jax.jit(write_pages, donate_argnames="page_tables")


@functools.partial(jax.jit, donate_argnames="kv_cache")
def copy_pages(kv_cache: list[Pages], pairs: Int[Array, "2 pages"]) -> list[Pages]:
    """Copy pages within each array. All are read before any is written."""
    sources, targets = pairs
    return [pages.at[targets].set(pages[sources], mode="drop") for pages in kv_cache]


@functools.partial(jax.jit, static_argnames="split", donate_argnames="hidden")
def _keep(
    hidden: Float[Array, "max_tokens embed"], x: Hidden, *, split: Split
) -> Float[Array, "max_tokens embed"]:
    """Copy the last layer's output to where the head reads it, whole on every device."""
    rows = split.rows(len(x))

    def keep(hidden: Array, x: Array) -> Array:
        if names := split.mesh_axes(rows):
            x = lax.all_gather(x, names, tiled=True)
        return lax.dynamic_update_slice(hidden, x, (0, 0))

    return split.on_shards(keep, (split.spec(), split.spec(rows)))(hidden, x)
