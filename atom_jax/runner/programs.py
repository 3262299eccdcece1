"""The jitted functions of a step. They live at module level, so all engines share compilations."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention import AttentionBackend, RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models import ModelConfig, transformer
from atom_jax.models.attending import Paged
from atom_jax.models.rope import Rotation
from atom_jax.models.transformer import Weights
from atom_jax.runner.packing import FROM_DEVICE, ROW_FIELDS
from atom_jax.runner.spec import Bucket
from atom_jax.sampling.controls import Logits

# Tuning XLA's own GPU matmuls takes most of a cold start, and they win only at a few rows.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


class StepShape(NamedTuple):
    """The static half of a forward pass."""

    config: ModelConfig
    bucket: Bucket
    page_size: int
    backend: AttentionBackend


class Pool(NamedTuple):
    """The page table stays on the device, so a step uploads only the entries that are new."""

    layers: list[Pages]
    page_table: Int[Array, " slots_times_width"]


@functools.partial(jax.jit, donate_argnums=0)
def write_table(
    page_table: Int[Array, " entries"], writes: Int[Array, "2 writes"]
) -> Int[Array, " entries"]:
    return page_table.at[writes[0]].set(writes[1], mode="drop")


@functools.partial(jax.jit, static_argnames=("shape",), donate_argnames="table")
def _begin(
    weights: Weights,
    table: Int[Array, " entries"],
    last_tokens: Int[Array, " slots"],
    packed: Int[Array, " packed"],
    *,
    shape: StepShape,
) -> tuple[Paged, Float[Array, "tokens embed"], Rotation | None]:
    """Unpack the step, enter its new pages in the table, and embed its tokens."""
    config, bucket, page_size, backend = shape
    slots, starts, counts, new_pages = packed[: -bucket.tokens].reshape(ROW_FIELDS, -1)
    tokens = packed[-bucket.tokens :]

    page_starts = slots * (len(table) // len(last_tokens))
    opens_page = (counts > 0) & (new_pages >= 0)
    entries = jnp.where(opens_page, page_starts + starts // page_size, len(table))
    table = table.at[entries].set(new_pages, mode="drop")
    batch = RaggedBatch(counts, starts + counts, page_starts, table, bucket.decode_only)
    positions, kv_slots = batch.locate(bucket.tokens, page_size)

    # Decodes come first, so a decode's token and its row have the same index.
    sampled = jnp.pad(last_tokens[slots], (0, bucket.tokens - bucket.rows))
    tokens = jnp.where(tokens == FROM_DEVICE, sampled, tokens)
    return Paged(batch, kv_slots, backend), *transformer.embed(config, weights, tokens, positions)


@functools.partial(jax.jit, static_argnames="num_slots")
def _last_of_each_row(
    x: Float[Array, "tokens embed"], batch: RaggedBatch, *, num_slots: int
) -> Float[Array, "slots embed"]:
    """One shape for all buckets, so that the head is compiled by row count alone."""
    last = x[jnp.maximum(batch.query_starts + batch.query_lens - 1, 0)]
    return jnp.pad(last, ((0, num_slots - len(last)), (0, 0)))


def forward_in_parts(
    weights: Weights,
    pool: Pool,
    last_tokens: Int[Array, " slots"],
    packed: Int[Array, " packed"],
    *,
    shape: StepShape,
    call: Callable[..., Any] = operator.call,
) -> tuple[Pool, Float[Array, "tokens embed"], Float[Array, "slots embed"]]:
    """Run the layers. Returns the pool, every token's hidden state, and each row's last."""
    inputs = {"embed": weights["embed"]}, pool.page_table, last_tokens, packed
    attending, x, rotation = call(_begin, *inputs, shape=shape)
    x, layers = transformer.run_layers(
        shape.config, weights, x, rotation, attending, pool.layers, call=call
    )
    last = call(_last_of_each_row, x, attending.batch, num_slots=len(last_tokens))
    return Pool(layers, attending.batch.page_ids), x, last


forward = jax.jit(
    forward_in_parts, static_argnames="shape", donate_argnames="pool", compiler_options=_CUBLAS
)


@jax.jit
def take_rows(
    hidden: Float[Array, "tokens embed"], index: Int[Array, " rows"]
) -> Float[Array, "rows embed"]:
    return hidden[index]


@functools.partial(jax.jit, static_argnames=("config", "rows"), compiler_options=_CUBLAS)
def head(
    weights: Weights, hidden: Float[Array, "any embed"], *, config: ModelConfig, rows: int
) -> tuple[Logits, Bool[Array, " rows"]]:
    """The logits of the first `rows`, and whether each row's are all finite."""
    logits = transformer.head(config, weights, hidden[:rows])
    return logits, jnp.isfinite(logits).all(-1)
