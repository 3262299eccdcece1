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

    @property
    def _free_rows(self) -> int:
        """Up to here a step is bound by reading the weights, so padding costs little."""
        return 16 if self.device.platform == "cpu" else 128

    @functools.cached_property
    def row_counts(self) -> tuple[int, ...]:
        return ladder(1, self.max_num_seqs, self._free_rows)

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        return ladder(self._free_rows, self.max_num_batched_tokens, 4 * self._free_rows)

    def rows_for(self, num_rows: int) -> int:
        return _round_up(num_rows, self.row_counts)

    def bucket_for(self, num_tokens: int, decode_only: bool) -> Bucket:
        tokens = _round_up(num_tokens, self.row_counts if decode_only else self.token_counts)
        return Bucket(tokens, min(tokens, self.max_num_seqs), decode_only)

    def buckets(self) -> list[Bucket]:
        mixed = [self.bucket_for(tokens, False) for tokens in reversed(self.token_counts)]
        return mixed + [self.bucket_for(rows, True) for rows in reversed(self.row_counts)]
