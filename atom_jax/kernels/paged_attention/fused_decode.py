"""When a batch of decodes gets `rope_cache` and `paged_attention` as one kernel."""

import jax
import numpy as np
from jaxtyping import Array, Int

from atom_jax.kernels.backends import Wanted, is_auto, lazily, multiprocessors
from atom_jax.kernels.paged_attention.layout import NARROW_ROWS, WIDEST_HEAD, Pages, RaggedBatch
from atom_jax.kernels.paged_attention.op import ATTENTION, Problem
from atom_jax.kernels.paged_attention.variant import AttentionVariant
from atom_jax.kernels.rope_cache import Heads

MOST_ROWS = 64  # from here on, evenly cut shares of work make up for the two kernels more

fused_decode = lazily("paged_attention.mosaic_decode", "decode")


def can_fuse(
    heads: Heads,
    pages: Pages,
    batch: RaggedBatch,
    variant: AttentionVariant,
    backend: Wanted,
    device: jax.Device | None,
) -> bool:
    """Whether `fused_decode` can take this call, for which attention's `backend` was asked for."""
    tokens, _, width, head_dim = heads.fused.shape
    mosaic = ATTENTION.named("mosaic")
    problem = Problem.of(heads.fused, pages, batch, variant, device)
    if not (is_auto(backend) or backend == mosaic) or mosaic.obstacle(problem):
        return False
    return (
        batch.decode_only
        and tokens <= MOST_ROWS
        and head_dim in range(64, WIDEST_HEAD + 1, 64)
        and width - 2 <= NARROW_ROWS
        and not problem.fp8
        and set(variant.features) <= {"soft_cap"}
        and (heads.norms is None or heads.norms[0].bias is None)
        and (heads.rotation is None or heads.rotation[0].shape[-1] % 32 == 0)
    )


def context_splits(rows: int, kv_heads: int) -> int:
    """How many blocks share a context: as many as fill the GPU twice, up to a cluster's 8."""
    room = max(2 * multiprocessors() // (rows * kv_heads), 1)
    return min(1 << room.bit_length() - 1, 8)


def suits(
    context_lens: Int[np.ndarray | Array, " seqs"], shared_tokens: int, rows: int, kv_heads: int
) -> bool:
    """Whether decodes, padded to `rows`, gain from a kernel that takes each sequence by itself.

    It reads a shared prefix once for each sequence, and one long context has only a few blocks.
    Times are in that of reading one token of one KV head, at the GPU's full rate.
    """
    saved, slowdown_of_one_block = 32_000, 45
    longest = int(context_lens.max()) * slowdown_of_one_block // context_splits(rows, kv_heads)
    everything = int(context_lens.sum()) * kv_heads
    return max(longest, everything) <= everything - shared_tokens * kv_heads + saved
