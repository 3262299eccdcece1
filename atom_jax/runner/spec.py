"""What fixes a runner's shapes, and the short lists of buckets that follow from it."""

import bisect
import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from atom_jax.kernels.paged_attention import AttentionBackend
from atom_jax.models import ModelConfig

SCORED_ROWS = 128  # prompt logprobs are computed this many positions at a time


class Bucket(NamedTuple):
    """The shape of a forward pass."""

    tokens: int
    rows: int
    decode_only: bool


def ladder(lowest: int, highest: int, halves_from: int) -> tuple[int, ...]:
    """Powers of two, and from `halves_from` on the sizes half-way between them."""
    powers = [1 << bit for bit in range(highest.bit_length())]
    sizes = powers + [size * 3 // 2 for size in powers if size >= halves_from]
    return (*sorted(size for size in sizes if lowest <= size < highest), highest)


def _round_up(size: int, sizes: tuple[int, ...]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerSpec:
    config: ModelConfig
    dtype: jnp.dtype
    device: Any
    backend: AttentionBackend
    page_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    num_tokens: int  # ids from here on only pad the output layer

    # A CPU pays for every padding row and compiles fast. On a GPU a small step is bound by reading
    # the weights, and each bucket adds seconds to the start.
    @functools.cached_property
    def row_counts(self) -> tuple[int, ...]:
        if self.device.platform == "cpu":
            return ladder(1, self.max_num_seqs, halves_from=16)
        return tuple(sorted({1, min(4, self.max_num_seqs), *ladder(16, self.max_num_seqs, 256)}))

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        lowest, halves_from = (16, 64) if self.device.platform == "cpu" else (128, 1024)
        return ladder(lowest, self.max_num_batched_tokens, halves_from)

    def rows_for(self, num_rows: int) -> int:
        return _round_up(num_rows, self.row_counts)

    def bucket_for(self, num_tokens: int, decode_only: bool) -> Bucket:
        tokens = _round_up(num_tokens, self.row_counts if decode_only else self.token_counts)
        return Bucket(tokens, min(tokens, self.max_num_seqs), decode_only)

    def buckets(self) -> list[Bucket]:
        mixed = [self.bucket_for(tokens, False) for tokens in reversed(self.token_counts)]
        return mixed + [self.bucket_for(rows, True) for rows in reversed(self.row_counts)]
