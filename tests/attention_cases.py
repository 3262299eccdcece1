"""Ragged batches over shuffled, NaN-filled pages, and what dense NumPy attention makes of them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from atom_jax.kernels.paged_attention import RaggedBatch, pages_shape
from atom_jax.kernels.paged_attention.layout import FP8

TOLERANCE = {"float32": 1e-5, "bfloat16": 2.5e-2, "float16": 3e-3}


def bfloat16(x):
    return np.asarray(x, np.float32).astype(jnp.bfloat16).astype(np.float64)


@dataclasses.dataclass(frozen=True)
class Case:
    sequences: tuple[tuple[int, int], ...]  # (queries, context)
    kv_heads: int = 1
    group: int = 2
    head_dim: int = 64
    page_size: int = 16
    window: int | None = None
    dtype: str = "bfloat16"
    shared_pages: tuple[int, ...] = ()  # that each sequence has in common with the one before
    poisoned: int | None = None  # a sequence whose last value is NaN, and so its last result
    padding: tuple[int, int] = (1, 5)  # sequences, and tokens
    fp8: bool = False
    alibi: bool = False
    soft_cap: float | None = None
    with_sinks: bool = False
    latent: bool = False  # pages hold only keys, which are the values too
    value_dim: int | None = None

    @property
    def scale(self):
        return self.head_dim**-0.5

    @property
    def slopes(self):
        """Steep enough that leaving out a rounding to bfloat16 shows."""
        heads = self.kv_heads * self.group
        return np.geomspace(0.9, 0.01, heads, dtype=np.float32).reshape(self.kv_heads, -1)

    @property
    def sinks(self):
        """From a sink that takes most of a head's weight to one that takes little."""
        heads = self.kv_heads * self.group
        return np.linspace(8, 1, heads, dtype=np.float32).reshape(self.kv_heads, -1)

    def build(self, seed=0):
        """Returns the op's three arguments and the expected result."""
        rng = np.random.default_rng(seed)
        decode_only = all(queries == 1 for queries, _ in self.sequences)
        query_lens, context_lens = np.array(
            [*self.sequences, *[(0, 0)] * self.padding[0]], np.int32
        ).T
        tokens = len(query_lens) if decode_only else query_lens.sum() + self.padding[1]
        counts = -(-context_lens // self.page_size)
        page_starts = np.cumsum(counts) - counts
        page_ids = 1 + rng.permutation(counts.sum() + 2)  # page 0 stays full of NaN

        stored = FP8 if self.fp8 else jnp.dtype(self.dtype)

        def draw(*shape, dtype=stored):
            return rng.normal(size=shape).astype(dtype).astype(np.float64)

        shape = tokens, self.kv_heads, self.group, self.head_dim
        queries = 2 * draw(*shape, dtype=jnp.dtype(self.dtype))  # peaked attention
        shape = pages_shape(1 + len(page_ids), self.kv_heads, self.page_size, self.head_dim)
        pages, expected, row = np.full(shape, np.nan), np.zeros(queries.shape), 0
        shared = np.zeros(len(query_lens), int)
        shared[1 : 1 + len(self.shared_pages)] = self.shared_pages
        kv = draw(0, self.kv_heads, 2, self.head_dim)
        for seq, (count, length) in enumerate(self.sequences):
            start, before, common = page_starts[seq], page_starts[seq - 1], shared[seq]
            own = draw(length - common * self.page_size, *kv.shape[1:])
            kv, at = np.concatenate([kv[: common * self.page_size], own]), np.arange(length)
            if seq == self.poisoned:
                kv[-1, :, 1] = np.nan
            if self.latent:
                kv[:, :, 0] = kv[:, :, 1]
            page_ids[start : start + common] = page_ids[before : before + common]
            pages[page_ids[start + at // self.page_size], :, :, at % self.page_size] = kv
            expected[row : row + count] = self.dense(queries[row : row + count], kv)
            row += count
        for start, (count, length) in zip(page_starts, self.sequences, strict=False):
            behind_window = max(length - count + 1 - (self.window or length), 0)
            page_ids[start : start + behind_window // self.page_size] = 0  # they have been freed
        pages = pages[:, :, :1] if self.latent else pages
        columns = query_lens, context_lens, page_starts, page_ids
        hint = jnp.asarray(shared * self.page_size, jnp.int32) if shared.any() else None
        batch = RaggedBatch(*(jnp.asarray(x, jnp.int32) for x in columns), decode_only, hint)
        return (jnp.asarray(queries, self.dtype), jnp.asarray(pages, stored), batch), expected[
            ..., : self.value_dim
        ]

    def dense(self, queries, kv):
        behind = np.arange(len(kv) - len(queries), len(kv))[:, None] - np.arange(len(kv))
        visible = (behind >= 0) & (behind < (self.window or len(kv)))
        scores = queries.transpose(1, 2, 0, 3) @ kv[:, :, 0].transpose(1, 2, 0)[:, None]
        if self.alibi:
            scores += bfloat16(bfloat16(self.slopes)[..., None, None] * bfloat16(range(len(kv))))
        scores *= self.scale
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        scores = np.where(visible, scores, -np.inf)
        if self.with_sinks:
            sinks = np.broadcast_to(self.sinks[..., None, None], (*scores.shape[:-1], 1))
            scores = np.concatenate([scores, sinks], axis=-1)
        probs = softmax(scores, axis=-1)[..., : len(kv)]
        return (probs @ kv[:, :, 1].transpose(1, 0, 2)[:, None]).transpose(2, 0, 1, 3)

    def jitted(self, attend, **options):
        options |= {"slopes": self.slopes} if self.alibi else {}
        options |= {"soft_cap": self.soft_cap} if self.soft_cap else {}
        options |= {"sinks": self.sinks} if self.with_sinks else {}
        options |= {"value_dim": self.value_dim} if self.value_dim else {}
        return jax.jit(functools.partial(attend, scale=self.scale, window=self.window, **options))

    def check(self, attend, **options):
        arguments, expected = self.build()
        actual = np.asarray(self.jitted(attend, **options)(*arguments), np.float64)
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE[self.dtype], rtol=0)


DECODES = ((1, 1), (1, 64), (1, 65), (1, 300))
MIXED = ((1, 70), (1, 3), (70, 70), (2, 131), (1, 16), (67, 270))
SHORT = ((1, 70), (20, 150), (1, 3), (60, 300))

CASES = {
    "decode": Case(DECODES, kv_heads=2),
    "decode-group7-head128": Case(DECODES, group=7, head_dim=128),
    "decode-group12-float16": Case(DECODES, group=12, dtype="float16"),
    "one-token": Case(((1, 300),), kv_heads=2, group=3, padding=(0, 0)),
    "decode-window": Case(DECODES, group=3, window=70),
    "decode-page8": Case(DECODES[2:], group=1, page_size=8),
    "decode-page128": Case(DECODES[2:], page_size=128),
    "mixed": Case(MIXED, kv_heads=2),
    "mixed-group3-head128": Case(MIXED, group=3, head_dim=128, page_size=32),
    "mixed-window-float16": Case(MIXED, group=1, window=40, dtype="float16"),
    "mixed-page128": Case(MIXED, group=1, page_size=128),
    "short-prefills": Case(((3, 3), (5, 21), (2, 2)), group=7, window=4),
    "no-spare-row": Case(((1, 90), (9, 99)), window=20, padding=(0, 182)),
    "decode-shared": Case(((1, 161), (1, 200), (1, 260)), shared_pages=(10, 10)),
    "mixed-shared": Case(((1, 161), (100, 200), (40, 260)), kv_heads=2, shared_pages=(10, 10)),
    "shared-tree": Case(
        tuple((1, 260 + 3 * seq) for seq in range(11)),
        group=8,
        shared_pages=(16, 5, 12, 16, 0, 9, 4, 16, 16, 8),
        poisoned=2,
        padding=(0, 0),
    ),
    "mixed-poisoned": Case(((1, 70), (1, 90), (30, 40), (1, 9)), poisoned=1, padding=(0, 7)),
    "fp8-head128": Case(SHORT, group=4, head_dim=128, fp8=True, poisoned=0),
    "fp8-head256-window": Case(SHORT, group=1, head_dim=256, window=70, fp8=True, dtype="float16"),
    "head80-alibi": Case(SHORT[2:], kv_heads=2, head_dim=80, alibi=True),
    "fp8-head96-group19": Case(
        DECODES[2:], kv_heads=2, group=19, head_dim=96, fp8=True, alibi=True
    ),
    "group71-alibi": Case(((1, 300), (1, 70)), group=71, alibi=True, shared_pages=(4,)),
    # The first sequence has freed shared pages that the others still need.
    "window-shared": Case(((1, 400), (1, 165), (30, 200)), window=100, shared_pages=(10, 10)),
    "window-within-a-page": Case(((1, 53), (3, 120), (70, 245)), window=3, page_size=32),
    "soft-cap-head256-window": Case(SHORT, head_dim=256, window=70, soft_cap=3.0),
    "soft-cap-fp8-head96": Case(SHORT, group=1, head_dim=96, fp8=True, soft_cap=3.0, poisoned=0),
    "sinks-shared": Case(
        ((1, 161), (1, 200), (70, 260)), kv_heads=2, shared_pages=(10, 10), with_sinks=True
    ),
    "every-feature-group19": Case(
        ((1, 300), (9, 150)), group=19, window=40, alibi=True, soft_cap=30.0, with_sinks=True
    ),
}

# Mosaic takes none of these.
WIDE_CASES = {
    "head512-group16": Case(SHORT[:3], group=16, head_dim=512, poisoned=0),
    "head512-fp8": Case(DECODES[2:], kv_heads=2, group=8, head_dim=512, fp8=True),
    "latent-group20": Case(
        SHORT[:3], group=20, head_dim=576, latent=True, poisoned=0, value_dim=512
    ),
    "latent-group40-fp8": Case(DECODES[2:], group=40, head_dim=576, latent=True, fp8=True),
    "latent-shared": Case(((1, 161), (9, 200)), head_dim=96, latent=True, shared_pages=(10,)),
}

# Those that the Mosaic prefill kernel gives to two consumers at once.
TWIN_CASES = {
    "head512": Case(((1, 70), (20, 50), (50, 75)), head_dim=512, poisoned=0),
    "latent-window": Case(((70, 131), (3, 3)), head_dim=576, latent=True, value_dim=512, window=40),
}

# Too slow for the interpreter. Between them they fill a GPU, with and without split contexts.
_RAGGED = tuple((1, length) for length in range(5, 1400, 23))
_PROMPTS = (700, 700), (1, 5), (1301, 1400), (90, 2000)
_WINDOWED = (1, 5003), (1, 700), (600, 4850), (90, 90)
LARGE_CASES = {
    "many-decodes": Case(_RAGGED, kv_heads=8, group=4, head_dim=128),
    "one-long-decode": Case(((1, 9001),), kv_heads=4, group=7, head_dim=128),
    "long-prefill": Case((*_RAGGED[:9], (900, 1500), (333, 333)), kv_heads=3, group=3),
    "few-shot": Case(
        tuple((1, 1050 + 3 * seq) for seq in range(70)),
        kv_heads=8,
        head_dim=128,
        shared_pages=(64,) * 69,
    ),
    "many-prefills": Case(_PROMPTS, kv_heads=8, head_dim=128),
    "long-window": Case(((1, 3000), (700, 2000)), group=7, head_dim=128, window=512),
    "many-decodes-fp8": Case(_RAGGED, kv_heads=8, group=4, head_dim=128, fp8=True),
    "many-prefills-fp8": Case(_PROMPTS, kv_heads=8, head_dim=128, fp8=True),
    "many-prefills-head256": Case(_PROMPTS, kv_heads=4, head_dim=256),
    "many-prefills-head80-alibi": Case(_PROMPTS, kv_heads=8, head_dim=80, alibi=True),
    "long-prefill-group71": Case((*_RAGGED[:9], (600, 700)), group=71),
    "gemma2": Case(_WINDOWED, kv_heads=4, head_dim=256, window=4096, soft_cap=50.0),
    "gemma2-fp8": Case(_WINDOWED, kv_heads=2, head_dim=256, window=1024, soft_cap=5.0, fp8=True),
    "gemma2-head128-shared": Case(
        _PROMPTS[2:], kv_heads=4, head_dim=128, soft_cap=5.0, shared_pages=(6,)
    ),
    "gemma3": Case(_WINDOWED, group=4, head_dim=256, window=512),
    "phi3": Case(_WINDOWED, kv_heads=4, group=1, head_dim=96, window=2047),
    "gpt-oss": Case(_WINDOWED, kv_heads=2, group=8, window=128, with_sinks=True),
    "gpt-oss-fp8": Case(_PROMPTS, group=8, with_sinks=True, fp8=True),
}
