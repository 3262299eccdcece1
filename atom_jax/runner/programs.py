"""The jitted functions of a step. They live at module level, so all engines share compilations."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.draw import Logits
from atom_jax.kernels.paged_attention import RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models import Context, ModelConfig, transformer
from atom_jax.models.batches import PagedBatch
from atom_jax.models.graph import ModelGraph
from atom_jax.models.ops import Ops
from atom_jax.models.taps import Operands, Rows, Taps
from atom_jax.models.transformer import Weights
from atom_jax.probes import Site, Token
from atom_jax.runner.packing import FROM_DEVICE, ROW_FIELDS, step_size
from atom_jax.runner.probing import Probing, Processing
from atom_jax.runner.spec import Bucket
from atom_jax.sampling import history
from atom_jax.sampling.controls import Packed, unpack
from atom_jax.sampling.draw import LastTokens, constrain, draw
from atom_jax.sampling.history import History
from atom_jax.sharding import Split


def compiler_options(command_buffers: bool = True) -> dict[str, Any]:
    # Tuning XLA's own GPU matmuls would take most of a cold start, and memory that the pool has.
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    return options if command_buffers else options | {"xla_gpu_enable_command_buffer": ""}


class Model(NamedTuple):
    """With a bucket, the static half of a stage's forward pass."""

    graph: ModelGraph
    layers: range
    page_size: int
    ops: Ops
    shares_prefixes: bool
    num_tokens: int  # that can be drawn

    @property
    def config(self) -> ModelConfig:
        return self.graph.config

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.config.layers)


Hidden = Float[Array, "tokens embed"]
Captured = dict[Site, Rows]


class Pool(NamedTuple):
    """What a forward pass updates in place.

    The page table stays on the device, so a step uploads only the entries that are new. `hidden`
    is here so that the pass has no fresh output: XLA may use outputs as scratch space, and must
    patch its CUDA graph wherever an address differs from the last step's.
    """

    layers: list[Pages]
    page_table: Int[Array, " slots_times_width"]
    hidden: Float[Array, "max_tokens embed"] | None  # the model's last layer's output


@functools.partial(jax.jit, donate_argnums=0)
def write_table(
    page_table: Int[Array, " entries"], writes: Int[Array, "2 writes"]
) -> Int[Array, " entries"]:
    return page_table.at[writes[0]].set(writes[1], mode="drop")


@functools.partial(jax.jit, static_argnames=("model", "bucket"), donate_argnames="table")
def _begin(
    weights: Weights,
    table: Int[Array, " entries"],
    last_tokens: LastTokens,
    packed: Int[Array, " packed"],
    *,
    model: Model,
    bucket: Bucket,
    probing: Probing | None = None,
) -> tuple[Context, Hidden | None, tuple[Token, list[Operands]] | None]:
    """Unpack the step and enter its new pages in the table. The first stage embeds its tokens."""
    graph, layers, page_size, ops, shares_prefixes, _ = model
    slots, starts, counts, new_pages, shared = packed[: -bucket.tokens].reshape(ROW_FIELDS, -1)
    tokens = packed[-bucket.tokens :]

    page_starts = slots * (len(table) // (len(last_tokens) - 1))
    opens_page = (counts > 0) & (new_pages >= 0)
    entries = jnp.where(opens_page, page_starts + starts // page_size, len(table))
    table = table.at[entries].set(new_pages, mode="drop")
    hint = shared if shares_prefixes else None
    lengths = counts, starts + counts
    batch = RaggedBatch(*lengths, page_starts, table, bucket.decode_only, hint, bucket.narrow)
    positions, kv_slots = batch.locate(bucket.tokens, page_size)

    # Decodes come first, so a decode's token and its row have the same index.
    sampled = jnp.pad(last_tokens[slots], (0, bucket.tokens - bucket.rows))
    tokens = jnp.where(tokens == FROM_DEVICE, sampled, tokens)
    # The barrier keeps each layer from working these out of `packed` again.
    paged = lax.optimization_barrier(PagedBatch(batch, kv_slots))
    context = Context(ops, positions, positions + 1, paged).with_rotations(graph.ropes)
    x = None if layers.start else transformer.embed(graph, weights, tokens, context)
    by_token = (Token(tokens, positions), probing.operands()) if probing else None
    return context, x, by_token


@functools.partial(jax.jit, static_argnames="split", donate_argnums=0)
def _keep(
    hidden: Float[Array, "max_tokens embed"], x: Hidden, *, split: Split
) -> Float[Array, "max_tokens embed"]:
    rows = split.rows(len(x))

    def keep(hidden: Array, x: Array) -> Array:
        if names := split.mesh_axes(rows):
            x = lax.all_gather(x, names, tiled=True)
        return lax.dynamic_update_slice(hidden, x, (0, 0))

    return split.on_shards(keep, (split.spec(), split.spec(rows)))(hidden, x)


def forward_in_parts(
    weights: Weights,
    pool: Pool,
    last_tokens: LastTokens,
    handed_over: Hidden | None,
    packed: Int[Array, " packed"],
    *,
    model: Model,
    bucket: Bucket,
    call: Callable[..., Any] = operator.call,
    probing: Probing | None = None,
) -> tuple[Pool, Hidden, Captured]:
    """Run the step's tokens through a stage's layers, each part by way of `call`."""
    inputs = {"embed": weights["embed"]}, pool.page_table, last_tokens, packed
    context, x, by_token = call(_begin, *inputs, model=model, bucket=bucket, probing=probing)
    taps = probing.taps(*by_token) if probing else {}
    x = x if handed_over is None else handed_over
    batch, only = context.batch.ragged, None
    if bucket.row_ends_only and model.is_last:
        only = batch.query_starts + batch.query_lens - 1
    layers, captured, scales = [], {}, model.config.kv_scales
    for index, cache in zip(model.layers, pool.layers, strict=True):
        own = dataclasses.replace(
            context,
            output_rows=only if index == model.layers[-1] else None,
            kv_scales=np.float32(scales[index]) if scales else None,
        )
        arrays = weights["layers"][index], x, cache, own, taps.get(index, Taps())
        with jax.named_scope(f"layer_{index}"):
            x, cache, kept = call(transformer.run_layer, *arrays, layer=model.graph.layers[index])
        layers.append(cache)
        captured |= {(point, index): rows for point, rows in kept.items()}
    hidden = call(_keep, pool.hidden, x, split=model.ops.split) if model.is_last else None
    return Pool(layers, batch.page_ids, hidden), x, captured


@functools.partial(jax.jit, static_argnames="model", compiler_options=compiler_options())
def head(
    weights: Weights,
    hidden: Float[Array, "max_tokens embed"],
    index: Int[Array, " rows"],
    *,
    model: Model,
) -> Logits:
    """The logits after the step's tokens at `index`."""
    return transformer.head(model.graph, weights, hidden[index], model.ops)


def _draw(logits: Logits, last_tokens: LastTokens, controls: Packed, model: Model) -> LastTokens:
    static = {"num_tokens": model.num_tokens, "kernels": model.ops.kernels}
    with jax.named_scope("draw"):
        on_shards = model.ops.split.on_shards(functools.partial(draw, **static))
        return on_shards(logits, last_tokens, controls)


def _sample(
    weights: Weights,
    hidden: Float[Array, "max_tokens embed"],
    last_tokens: LastTokens,
    controls: Packed,
    *,
    model: Model,
) -> tuple[Logits, LastTokens]:
    logits = transformer.head(model.graph, weights, hidden[unpack(controls).source], model.ops)
    return logits, _draw(logits, last_tokens, controls, model)


sample = jax.jit(_sample, static_argnames="model")


@functools.partial(jax.jit, static_argnames="model", donate_argnames="seen")
def sample_with_history(
    logits: Logits,
    masks: Int[Array, "rows words"],
    seen: History,
    last_tokens: LastTokens,
    controls: Packed,
    *,
    model: Model,
    probing: Processing | None = None,
) -> tuple[History, LastTokens]:
    logits = logits if probing is None else probing(logits, last_tokens)
    logits = history.adjust(constrain(logits, masks, controls), seen, controls)
    last_tokens = _draw(logits, last_tokens, controls, model)
    return history.count(seen, last_tokens, controls), last_tokens


def _step(
    weights: Weights,
    pool: Pool,
    logits: Logits | None,
    last_tokens: LastTokens,
    handed_over: Hidden | None,
    packed: Int[Array, " all"],
    *,
    model: Model,
    bucket: Bucket,
    probing: Probing | None = None,
) -> tuple[Pool, Logits, LastTokens, Captured]:
    """The forward pass and the draw. `logits` is donated only to lend the new ones its address."""
    packed, controls = packed[: step_size(bucket)], packed[step_size(bucket) :]
    arrays = weights, pool, last_tokens, handed_over, packed
    pool, _, captured = forward_in_parts(*arrays, model=model, bucket=bucket, probing=probing)
    assert pool.hidden is not None
    controls = controls.reshape(bucket.rows, -1)
    return pool, *_sample(weights, pool.hidden, last_tokens, controls, model=model), captured


def _burst(
    weights: Weights,
    pool: Pool,
    last_tokens: LastTokens,
    packed: Int[Array, "steps all"],
    **static: Any,
) -> tuple[Pool, LastTokens, Int[Array, "steps slots_plus_1"]]:
    """Several steps. Also returns `last_tokens` as it was after each."""

    def step(state: tuple[Pool, Array], packed: Array) -> tuple[tuple[Pool, Array], Array]:
        pool, _, tokens, _ = _step(weights, state[0], None, state[1], None, packed, **static)
        return (pool, tokens), tokens

    (pool, last_tokens), tokens = lax.scan(step, (pool, last_tokens), packed)
    return pool, last_tokens, tokens


class Fused(NamedTuple):
    """The programs that hold every layer of a stage."""

    step: Any
    burst: Any
    relay: Any  # a step of any stage but the last


@functools.cache
def fused(command_buffers: bool) -> Fused:
    options = compiler_options(command_buffers)
    jit = functools.partial(jax.jit, static_argnames=("model", "bucket"), compiler_options=options)
    return Fused(
        jit(_step, donate_argnames=("pool", "logits"), keep_unused=True),
        jit(_burst, donate_argnames="pool"),
        jit(forward_in_parts, donate_argnames="pool"),
    )
