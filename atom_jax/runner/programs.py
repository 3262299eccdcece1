"""The jitted functions of a step. They live at module level, so all engines share compilations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention import AttentionBackend, RaggedBatch
from atom_jax.kernels.paged_attention.layout import Pages
from atom_jax.models import ModelConfig, transformer
from atom_jax.models.attending import Paged
from atom_jax.models.transformer import Weights
from atom_jax.runner.packing import FROM_DEVICE, ROW_FIELDS
from atom_jax.runner.spec import Bucket
from atom_jax.sampling.controls import Logits


class Pool(NamedTuple):
    """The page table stays on the device, so a step uploads only the entries that are new."""

    layers: list[Pages]
    page_table: Int[Array, " slots_times_width"]


@functools.partial(jax.jit, donate_argnums=0)
def write_table(
    page_table: Int[Array, " entries"], writes: Int[Array, "2 writes"]
) -> Int[Array, " entries"]:
    return page_table.at[writes[0]].set(writes[1], mode="drop")


@functools.partial(jax.jit, static_argnames=("config", "bucket", "backend"), donate_argnums=1)
def forward(
    weights: Weights,
    pool: Pool,
    last_tokens: Int[Array, " slots"],
    packed: Int[Array, " packed"],
    *,
    config: ModelConfig,
    bucket: Bucket,
    backend: AttentionBackend,
) -> tuple[Pool, Float[Array, "tokens embed"], Float[Array, "slots embed"]]:
    """Run the layers. Returns the pool, every token's hidden state, and each row's last."""
    slots, starts, counts, new_pages = packed[: -bucket.tokens].reshape(ROW_FIELDS, -1)
    tokens, table = packed[-bucket.tokens :], pool.page_table
    page_size, num_slots = pool.layers[0].shape[3], len(last_tokens)

    page_starts = slots * (len(table) // num_slots)
    opens_page = (counts > 0) & (new_pages >= 0)
    entries = jnp.where(opens_page, page_starts + starts // page_size, len(table))
    table = table.at[entries].set(new_pages, mode="drop")
    batch = RaggedBatch(counts, starts + counts, page_starts, table, bucket.decode_only)
    positions, kv_slots = batch.locate(bucket.tokens, page_size)

    # Decodes come first, so a decode's token and its row have the same index.
    sampled = jnp.pad(last_tokens[slots], (0, bucket.tokens - bucket.rows))
    tokens = jnp.where(tokens == FROM_DEVICE, sampled, tokens)

    x = transformer.embed(config, weights, tokens, positions)
    attending = Paged(batch, kv_slots, backend)
    x, layers = transformer.run_layers(config, weights, x, positions, attending, pool.layers)
    # One shape for all buckets, so that the head is compiled by row count alone.
    last = x[jnp.maximum(batch.query_starts + counts - 1, 0)]
    return Pool(layers, table), x, jnp.pad(last, ((0, num_slots - bucket.rows), (0, 0)))


@jax.jit
def take_rows(
    hidden: Float[Array, "tokens embed"], index: Int[Array, " rows"]
) -> Float[Array, "rows embed"]:
    return hidden[index]


@functools.partial(jax.jit, static_argnames=("config", "rows"))
def head(
    weights: Weights, hidden: Float[Array, "any embed"], *, config: ModelConfig, rows: int
) -> tuple[Logits, Bool[Array, " rows"]]:
    """The logits of the first `rows`, and whether each row's are all finite."""
    logits = transformer.head(config, weights, hidden[:rows])
    return logits, jnp.isfinite(logits).all(-1)
