"""The jitted functions of a step. They live at module level, so all engines share compilations."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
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
    """What a forward pass updates in place.

    The page table stays on the device, so a step uploads only the entries that are new. `hidden`
    is here so that the pass has no fresh output: XLA may use outputs as scratch space, and must
    patch its CUDA graph wherever an address differs from the last step's.
    """

    layers: list[Pages]
    page_table: Int[Array, " slots_times_width"]
    hidden: Float[Array, "max_tokens embed"]  # the last layer's output for the step's tokens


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
    # The barrier keeps each layer from working these out of `packed` again.
    attending = lax.optimization_barrier(Paged(batch, kv_slots, backend))
    return attending, *transformer.embed(config, weights, tokens, positions)


@functools.partial(jax.jit, donate_argnums=0)
def _keep(
    hidden: Float[Array, "max_tokens embed"], x: Float[Array, "tokens embed"]
) -> Float[Array, "max_tokens embed"]:
    return lax.dynamic_update_slice(hidden, x, (0, 0))


def forward_in_parts(
    weights: Weights,
    pool: Pool,
    last_tokens: Int[Array, " slots"],
    packed: Int[Array, " packed"],
    *,
    shape: StepShape,
    call: Callable[..., Any] = operator.call,
) -> Pool:
    """Run the step's tokens through the layers, each part by way of `call`."""
    inputs = {"embed": weights["embed"]}, pool.page_table, last_tokens, packed
    attending, x, rotation = call(_begin, *inputs, shape=shape)
    x, layers = transformer.run_layers(
        shape.config, weights, x, rotation, attending, pool.layers, call=call
    )
    return Pool(layers, attending.batch.page_ids, call(_keep, pool.hidden, x))


forward = jax.jit(
    forward_in_parts, static_argnames="shape", donate_argnames="pool", compiler_options=_CUBLAS
)


@functools.partial(jax.jit, static_argnames="config", compiler_options=_CUBLAS)
def head(
    weights: Weights,
    hidden: Float[Array, "max_tokens embed"],
    index: Int[Array, " rows"],
    *,
    config: ModelConfig,
) -> tuple[Logits, Bool[Array, " rows"]]:
    """The logits after the step's tokens at `index`, and whether each row's are all finite."""
    logits = transformer.head(config, weights, hidden[index])
    return logits, jnp.isfinite(logits).all(-1)
