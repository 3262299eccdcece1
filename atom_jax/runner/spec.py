"""What fixes a runner's shapes, and the short lists of buckets that follow from it."""

import bisect
import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from atom_jax.kernels import OPS, Kernels, linear, paged_attention, rope_cache
from atom_jax.kernels.paged_attention.layout import NARROW_ROWS
from atom_jax.models import ModelConfig
from atom_jax.models.graph import ModelGraph
from atom_jax.scheduler import Plan
from atom_jax.sharding import Layout

SCORED_ROWS = 128  # prompt logprobs are computed this many positions at a time
EFFICIENT_TOKENS = 2048  # a GPU gains little from larger steps
_BURST_ROWS = 16


class Bucket(NamedTuple):
    """The shape of a forward pass."""

    tokens: int
    rows: int
    decode_only: bool
    row_ends_only: bool = False  # the pass keeps one hidden state a row, so it scores no prompt
    narrow: bool = False  # attention's hint


def ladder(lowest: int, highest: int, halves_from: int) -> tuple[int, ...]:
    """Powers of two, and from `halves_from` on the sizes half-way between them."""
    powers = [1 << bit for bit in range(highest.bit_length())]
    sizes = powers + [size * 3 // 2 for size in powers if size >= halves_from]
    return (*sorted(size for size in sizes if lowest <= size < highest), highest)


def _round_up(size: int, sizes: tuple[int, ...]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerSpec:
    graph: ModelGraph
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    layout: Layout
    kernels: Kernels
    page_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    num_tokens: int  # ids from here on only pad the output layer
    shares_prefixes: bool  # whether attention is told which pages neighbours have in common
    command_buffers: bool
    chunked: bool  # whether a step can be cut to a smaller bucket
    burst_steps: int  # decode steps in one launch, for the smallest batches
    # A GPU runs all layers as one program. A CPU launches cheaply, and compiles one layer faster.
    fused: bool

    def __post_init__(self) -> None:
        _ = self.backends  # raises now if one that was asked for cannot run

    @property
    def config(self) -> ModelConfig:
        return self.graph.config

    @property
    def device(self) -> Any:
        """One that stands for all."""
        return self.kernels.device

    @property
    def _fp8_pages(self) -> bool:
        return self.cache_dtype != self.dtype

    @functools.cached_property
    def backends(self) -> dict[str, str]:
        """Each op's backend for this model; where steps differ, their names joined by a plus."""
        device, dtype, config = self.device, self.dtype, self.config
        fp8 = self._fp8_pages  # the pool has no size yet
        attention = paged_attention.Problem(
            device, dtype, config.head_dim, self.page_size, False, fp8
        )
        matmul, centred = linear.Problem(device, dtype, config.activation), config.norm == "layer"
        problems: dict[str, list[Any]] = {
            "attention": [attention._replace(narrow=bucket.narrow) for bucket in self.buckets()],
            "linear": [matmul],
            "experts": [matmul] if config.experts else [],
            "rope_cache": [
                rope_cache.Problem(device, dtype, config.head_dim, centred and config.qk_norm, fp8)
            ],
            "draw": [device],
        }
        return {
            op: "+".join(sorted({OPS[op].choose(getattr(self.kernels, op), p).name for p in each}))
            for op, each in problems.items()
            if each
        }

    # A CPU pays for every padding row and compiles fast. On a GPU a small step is bound by reading
    # the weights, and each bucket adds to the start-up.
    @functools.cached_property
    def row_counts(self) -> tuple[int, ...]:
        if not self.fused:
            return ladder(1, self.max_num_seqs, halves_from=16)
        return tuple(sorted({min(tokens, self.max_num_seqs) for tokens in self.token_counts}))

    @functools.cached_property
    def token_counts(self) -> tuple[int, ...]:
        most = self.max_num_batched_tokens
        sizes = 1, 16, 128, 256, 512, *(EFFICIENT_TOKENS << 2 * n for n in range(8))
        sizes = sizes if self.fused else ladder(16, most, halves_from=64)
        return tuple(sorted({self._divisible(min(size, most)) for size in (*sizes, most)}))

    @functools.cached_property
    def _token_ways(self) -> int:
        return self.layout.split.ways("tokens")

    def _divisible(self, tokens: int) -> int:
        return tokens + -tokens % self._token_ways

    def sampled_rows(self, bucket: Bucket, num_rows: int) -> int:
        return bucket.rows if self.fused else _round_up(num_rows, self.row_counts)

    def bucket_for(self, num_tokens: int, decode_only: bool) -> Bucket:
        """On a GPU, decodes take the same buckets as any other step."""
        decode_only &= not self.fused and self._token_ways == 1
        tokens = _round_up(num_tokens, self.row_counts if decode_only else self.token_counts)
        row_ends_only = self.fused and self.chunked and tokens > self._divisible(EFFICIENT_TOKENS)
        narrow = self.fused and self._fp8_pages and tokens <= _BURST_ROWS
        narrow &= self.config.group <= NARROW_ROWS
        return Bucket(tokens, min(tokens, self.max_num_seqs), decode_only, row_ends_only, narrow)

    def bucket_of(self, plan: Plan) -> Bucket:
        tokens = plan.num_tokens
        return self.bucket_for(tokens, decode_only=tokens == plan.num_rows)

    def buckets(self) -> list[Bucket]:
        mixed = [self.bucket_for(tokens, False) for tokens in reversed(self.token_counts)]
        decodes = [self.bucket_for(rows, True) for rows in reversed(self.row_counts)]
        narrow = [bucket._replace(narrow=True) for bucket in mixed if self.narrows(bucket)]
        return list(dict.fromkeys(narrow + mixed + decodes))

    def narrows(self, bucket: Bucket) -> bool:
        """Whether it has a narrow twin. Smaller steps need no choice, and larger ones are prompts.

        Narrow steps gain the most with FP8 pages.
        """
        return self.fused and _BURST_ROWS < bucket.tokens <= (512 if self._fp8_pages else 256)

    def bursts(self, bucket: Bucket) -> bool:
        small = bucket.tokens <= _BURST_ROWS and (self.fused or bucket.decode_only)
        return small and self.burst_steps > 1
