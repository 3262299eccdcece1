"""How a ragged batch and a layer's KV pages lie in memory."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from atom_jax.kernels.quantized import FP8

# Axis 2 holds keys, then values. A head's page is contiguous, so one copy fetches it.
# Pages may be FP8, with no scales. Pages of latents have one head, and keys that are the values.
Pages = Float[Array, "pages kv_heads 2 page_size head_dim"]
# Query heads are grouped under the KV head that they read.
Queries = Float[Array, "tokens kv_heads group head_dim"]

NARROW_ROWS = 16  # query rows in a matmul, in steps that would leave most of the usual 64 idle
WIDE_HEAD = 128  # past this size, a kernel runs short of registers and shared memory
WIDEST_HEAD = 256  # of most kernels
WIDER_HEADS = 512, 576  # Gemma 4's, and DeepSeek's latents
# What kernels multiply FP8 pages in. A GPU widens to it in one instruction, and to bfloat16 in
# four. It holds a bfloat16 query exactly from 2**-17 to 65,504.
WIDENED = jnp.dtype(jnp.float16)


def sum_before(counts: Int[Array, " items"], keys: Array, limits: Array) -> Array:
    """For each limit, the sum of the counts with a lower key. Unlike a scan, it is one kernel."""
    return jnp.where(keys < limits[:, None], counts, 0).sum(1)


def unless_dropped(rows: Int[Array, "*shape"], wanted: Array, size: int) -> Int[Array, "*shape"]:
    """Rows of an array of this size to write to, with the unwanted ones moved past its end.

    Each gets a place of its own: a GPU needs atomic writes unless the places are known to differ.
    """
    return jnp.where(wanted, rows, size + jnp.arange(rows.size).reshape(rows.shape))


def set_rows(array: Array, rows: Int[Array, "*shape"], values: Array, wanted: Array) -> Array:
    """`array[rows] = values`, where `wanted`. The wanted rows must all differ."""
    places = array.at[unless_dropped(rows, wanted, len(array))]
    return places.set(values, mode="drop", unique_indices=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """The lengths and page tables of a step's sequences: vLLM's attention metadata.

    The step's tokens lie flat, one sequence's after another's. A sequence's queries are the last
    `query_lens` of its `context_lens` tokens, and its pages are `page_ids[page_starts:]`. Padding
    sequences come last, and have both lengths zero.
    """

    query_lens: Int[Array, " seqs"]
    context_lens: Int[Array, " seqs"]
    page_starts: Int[Array, " seqs"]
    page_ids: Int[Array, " entries"]
    # Promises that no sequence has more than one query, and that there is one token a sequence.
    decode_only: bool = dataclasses.field(default=False, metadata={"static": True})
    # A hint: how many leading tokens each sequence holds in the same pages as the one before it.
    shared_lens: Int[Array, " seqs"] | None = None
    # A hint that `is_narrow` holds, so that a kernel may take few queries at a time.
    narrow: bool = dataclasses.field(default=False, metadata={"static": True})
    # A hint that every sequence has only a few queries, as when drafts are verified.
    short_queries: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def query_starts(self) -> Int[Array, " seqs"]:
        """The flat index of each sequence's first query."""
        if self.decode_only:
            return jnp.arange(len(self.query_lens), dtype=jnp.int32)
        seqs = jnp.arange(len(self.query_lens))
        return sum_before(self.query_lens, seqs, seqs)

    def sequence_of(self, tokens: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
        """The sequence that each flat index falls in; the last one for padding."""
        if self.decode_only:
            return tokens
        ends = self.query_starts + self.query_lens
        found = jnp.searchsorted(ends, tokens, side="right", method="compare_all")
        return jnp.minimum(found, len(ends) - 1)

    def locate(
        self, num_tokens: int, page_size: int
    ) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
        """Each token's position in its sequence, and its slot in the pool (-1 for padding)."""
        tokens = jnp.arange(num_tokens, dtype=jnp.int32)
        seq = self.sequence_of(tokens)
        offset = tokens - self.query_starts[seq]
        real = offset < self.query_lens[seq]
        positions = jnp.where(real, (self.context_lens - self.query_lens)[seq] + offset, 0)
        pages = self.page_ids[self.page_starts[seq] + positions // page_size]
        return positions, jnp.where(real, pages * page_size + positions % page_size, -1)


def with_decodes(
    prefilled: Float[Array, "tokens ..."],
    attend: Callable[[Array, RaggedBatch], Array],
    queries: Float[Array, "tokens ..."],
    batch: RaggedBatch,
) -> Float[Array, "tokens ..."]:
    """Fill in the rows of the sequences of one query, which `attend` gets as a batch of decodes."""
    decoding, rows = batch.query_lens == 1, batch.query_starts
    decodes = dataclasses.replace(
        batch,
        query_lens=jnp.ones_like(rows),
        context_lens=jnp.where(decoding, batch.context_lens, 0),
        decode_only=True,
    )
    decoded = attend(queries.at[rows].get(mode="clip"), decodes)
    return set_rows(prefilled, rows, decoded, wanted=decoding)


def is_narrow(
    query_lens: Int[np.ndarray, " seqs"],
    context_lens: Int[np.ndarray, " seqs"],
    shared_tokens: int,
    group: int,
) -> bool:
    """Whether taking `NARROW_ROWS` query heads at a time would read few pages more than once."""
    if group > NARROW_ROWS:
        return False
    pairs = shared_tokens + ((query_lens - 1) * (context_lens - query_lens // 2)).sum()
    return bool(2 * pairs * group / NARROW_ROWS <= context_lens.sum() - shared_tokens)


def pages_shape(num_pages: int, kv_heads: int, page_size: int, head_dim: int) -> tuple[int, ...]:
    """The shape of one layer's KV cache."""
    return num_pages, kv_heads, 2, page_size, head_dim


def pages_dtype(dtype: jnp.dtype, platform: str) -> jnp.dtype:
    """The dtype in which to allocate pages that hold `dtype`.

    A CPU keeps narrow floats as bits, or XLA would widen the whole pool to update one row.
    """
    as_bits = platform == "cpu" and dtype in (jnp.bfloat16, jnp.float16, FP8)
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}") if as_bits else dtype


def holds_fp8(pages: Pages) -> bool:
    return pages.dtype in (FP8, jnp.uint8)


def holds_latents(pages: Pages) -> bool:
    return pages.shape[2] == 1


def saturated(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """A cast that stops at the largest finite number. In a kernel, `clip` would lose a NaN."""
    x, most = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    return jnp.where(x > most, most, jnp.where(x < -most, -most, x)).astype(dtype)


def as_stored(x: Float[Array, "*shape"], pages: Pages) -> Array:
    """Keys or values as these pages hold them. FP8 has no infinity, so it saturates."""
    return (saturated(x, FP8) if holds_fp8(pages) else x).view(pages.dtype)


def as_computed(stored: Array, dtype: jnp.dtype) -> Float[Array, "*shape"]:
    """A part of the pages in the model's dtype, which holds every FP8 number exactly."""
    return stored.view(FP8).astype(dtype) if holds_fp8(stored) else stored.view(dtype)


def write_pages(
    pages: Pages,
    keys_values: Float[Array, "tokens kv_heads halves head_dim"],
    slots: Int[Array, " tokens"],
) -> Pages:
    """Store each token's key and value in its slot. A negative slot stores nothing."""
    num_pages, kv_heads, halves, page_size, _ = pages.shape
    page = unless_dropped(slots // page_size, slots >= 0, num_pages)
    # XLA writes in place only if every leading axis is indexed. It would transpose the pool around
    # a sliced axis, and copy it to reshape it if an axis has size one.
    head, half = jnp.arange(kv_heads)[:, None], jnp.arange(halves)
    places = pages.at[page[:, None, None], head, half, slots[:, None, None] % page_size]
    return places.set(as_stored(keys_values, pages), mode="drop", unique_indices=True)
