"""Qwen4's n-gram embeddings: a large table, which the last few tokens are hashed into."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from atom_jax.cache import Caches, RecurrentState
from atom_jax.kernels.recurrence import CausalConv
from atom_jax.models.config import ModelConfig
from atom_jax.models.context import Context
from atom_jax.models.families.qwen4.streams import StreamNorm, Streams
from atom_jax.models.layers import Linear, param

_DIGIT_BITS = 4  # so that 64-bit arithmetic can be done in 32, for tables of up to 2**28 rows
_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _splitmix64(value: int) -> int:
    value = (value + _GOLDEN) & _WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


@functools.cache
def _primes_from(start: int, count: int) -> tuple[int, ...]:
    numbers = itertools.count(max(start, 2))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))


class NGramHash(NamedTuple):
    """How one layer finds its rows. Each n-gram, from pairs on, has several heads."""

    multipliers: tuple[int, ...]  # of the token, and of each before it
    sizes: tuple[int, ...]  # of each head's part of the table; primes
    rows: int  # of the table, with its padding
    end_token: int  # which no n-gram reaches past

    @classmethod
    def of(
        cls, index: int, *, longest: int, heads: int, base: int, vocab_size: int, seed: int
    ) -> "NGramHash":
        """That of the `index`-th layer with a table, with no padding and no end token yet."""
        bound, start = max((_WORD >> 1) // vocab_size // 2, 1), seed + 10007 * index
        draws = (_splitmix64(start + _GOLDEN * (at + 1) & _WORD) for at in range(longest))
        count = (longest - 1) * heads
        sizes = _primes_from(base, (index + 1) * count)[-count:]
        if max(*sizes, vocab_size) >> 32 - _DIGIT_BITS or sum(sizes) >> 31:
            raise ValueError(f"ngram_vocab_size_base={base} makes more rows than can be addressed.")
        return cls(tuple(2 * (draw % bound) + 1 for draw in draws), sizes, sum(sizes), end_token=0)

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum((0, *self.sizes[:-1]))

    def rows_of(self, recent: Int[Array, "tokens longest"]) -> Int[Array, "tokens heads"]:
        """`xor(token * multiplier) % size`, from each token and those before it, the last first."""
        tokens, carry, digits = recent.astype(jnp.uint32), jnp.zeros((), jnp.uint32), []
        for shift in range(0, 64, _DIGIT_BITS):
            digit = np.array([m >> shift & 2**_DIGIT_BITS - 1 for m in self.multipliers], np.uint32)
            product = tokens * digit + carry
            carry = product >> _DIGIT_BITS
            digits.append(product & 2**_DIGIT_BITS - 1)
        by_token = jnp.unstack(jnp.stack(digits), axis=2)
        mixed = jnp.stack(list(itertools.accumulate(by_token, jnp.bitwise_xor))[1:], axis=2)
        sizes = np.array(self.sizes, np.uint32).reshape(len(self.multipliers) - 1, -1)
        rest = jnp.zeros((), jnp.uint32)
        for next_digit in reversed(jnp.unstack(mixed)):
            rest = ((rest << _DIGIT_BITS) + next_digit[..., None]) % sizes
        return rest.reshape(len(recent), -1).astype(jnp.int32) + self.offsets.astype(np.int32)


class NGramConfig(NamedTuple):
    hash: NGramHash
    embedding_size: int  # of all the heads' rows together
    conv_taps: int
    state_heads: int  # among which its states are shared out, for a mesh to split
    stored_parts: int  # of the table, in a checkpoint


class NGramEmbedding(nnx.Module):
    """What the n-grams add to each stream: a gated value, and a convolution of the earlier ones."""

    def __init__(self, config: ModelConfig, sizes: NGramConfig, *, rngs: nnx.Rngs) -> None:
        self.sizes, width = sizes, (None, sizes.embedding_size)
        row = None, sizes.embedding_size // len(sizes.hash.sizes)
        self.table = param(("vocab", sizes.hash.rows), row, on_host=True, rngs=rngs)
        self.key = Linear(width, (None, config.residual_size), rngs=rngs)
        self.value = Linear(width, ("embed", config.hidden_size), rngs=rngs)
        self.key_norm = StreamNorm(config, rngs=rngs)
        self.query_norm = StreamNorm(config, rngs=rngs)
        self.conv_norm = StreamNorm(config, rngs=rngs)
        self.conv = param((None, config.residual_size), (None, sizes.conv_taps), rngs=rngs)

    @property
    def cache_spec(self) -> tuple[RecurrentState, RecurrentState]:
        """The last tokens, and the convolution's last inputs."""
        heads, longest = self.sizes.state_heads, len(self.sizes.hash.multipliers)
        channels, reach = len(self.conv) // heads, (self.sizes.conv_taps - 1) * longest
        tokens = RecurrentState(heads, (longest - 1) * longest, longest)
        return tokens, RecurrentState(heads, reach * channels, channels)

    def __call__(self, x: Streams, caches: Caches, context: Context) -> tuple[Streams, Caches]:
        recent, caches = self._recent_tokens(caches, context)
        rows = self.sizes.hash.rows_of(recent).ravel()
        embedded = context.ops.lookup(self.table[...], ("vocab", None), rows).reshape(len(x), -1)

        query, key = self.query_norm(x), self.key_norm(self.key(embedded, context))
        match = (query * key).sum(-1, keepdims=True) * query.shape[-1] ** -0.5
        gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        gated = (gate * self.value(embedded, context)[:, None]).reshape(x.shape)

        heads = self.sizes.state_heads
        taps = self.conv[...].reshape(heads, -1, self.sizes.conv_taps)
        inputs = self.conv_norm(gated).reshape(len(x), heads, -1)
        mixed, cache = context.part(1).recur(CausalConv(taps, recent.shape[1]), inputs, caches[1])
        return gated + jax.nn.silu(mixed).reshape(x.shape), caches.set(1, cache)

    def _recent_tokens(
        self, caches: Caches, context: Context
    ) -> tuple[Int[Array, "tokens longest"], Caches]:
        """Each token and those before it. A convolution that only delays them keeps their ids."""
        assert context.layer_input is not None
        heads, end = self.sizes.state_heads, self.sizes.hash.end_token
        longest = len(self.sizes.hash.multipliers)
        delays: Float[Array, "heads longest longest"] = jnp.tile(
            jnp.eye(longest)[::-1], (heads, 1, 1)
        )
        ids = (context.layer_input - end).astype(jnp.float32)  # so that the start is an end token
        inputs = jnp.tile(ids[:, None, None], (1, heads, longest))
        delayed, cache = context.part(0).recur(CausalConv(delays), inputs, caches[0])
        recent = delayed[:, 0].astype(jnp.int32) + end
        is_past_an_end = jnp.cumsum((recent == end) & (jnp.arange(longest) > 0), axis=1) > 0
        return jnp.where(is_past_an_end, end, recent), caches.set(0, cache)
