"""Paged attention's shapes, and cuDNN's kernels beside ours."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.cache import PagedLatent
from atom_jax.kernels.backends import Call
from atom_jax.kernels.paged_attention import AttentionVariant, Problem, RaggedBatch, pages_shape
from atom_jax.kernels.paged_attention.layout import WIDE_HEAD, WIDEST_HEAD
from atom_jax.kernels.paged_attention.op import call_of
from atom_jax.research.ablation.case import CACHE_BYTES, Case, Run, TileSettings, one_change_each
from atom_jax.research.ablation.timing import on_gpu, random_array

PAGE = 16


def _cudnn_paged(queries: Any, kv: Any, batch: Any, *, scale: float, window: None) -> Any:
    # JAX has no public route to cuDNN's paged kernel. If this one moves, only its row fails.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    lengths, table = batch
    flat = queries.reshape(len(queries), 1, -1, queries.shape[-1])
    operands = flat, *kv, jnp.ones_like(lengths), lengths, table, table
    attend: Any = paged_attention
    out = attend(*operands, scale=scale, mask_type=MaskType.PADDING)
    return out.reshape(queries.shape)


def _cudnn_dense(queries: Any, kv: Any, batch: None, *, scale: float, window: None) -> Any:
    flat = queries.reshape(*kv[0].shape[:2], -1, queries.shape[-1])
    out = jax.nn.dot_product_attention(
        flat, *kv, scale=scale, is_causal=True, implementation="cudnn"
    )
    return out.reshape(queries.shape)


@dataclasses.dataclass
class Attention(Case):
    """A batch to time paged attention on, such as `Attention("8 decodes", [(1, 1000)] * 8)`."""

    name: str
    sequences: list[tuple[int, int]]  # (queries, context)
    group: int = 4
    kv_heads: int = 8
    head_dim: int = 128
    shared: int = 0  # tokens that all begin with
    hinted: bool = True  # whether the op is told so
    fp8: bool = False
    alibi: bool = False
    soft_cap: float | None = None
    sinks: bool = False
    latent: bool = False
    decode_only: bool = False  # these two are the hints of an engine's decode step
    narrow: bool = False
    op = "attention"
    calls = 16

    def __post_init__(self) -> None:
        self.queries, self.contexts = np.array(self.sequences, np.int32).T
        stored = int(self.contexts.sum()) - self.shared * (len(self.contexts) - 1)
        in_pages = stored * (1 if self.fp8 else 2) * (1 if self.latent else 2)
        per_head = in_pages + 4 * int(self.queries.sum()) * self.group
        self.bytes = per_head * self.kv_heads * self.head_dim
        pairs = (self.queries * (self.contexts - (self.queries - 1) / 2)).sum()
        both_sizes = self.head_dim + (self.variant.value_dim or self.head_dim)
        self.flops = float(2 * pairs * self.kv_heads * self.group * both_sizes)

    @property
    def variant(self) -> AttentionVariant:
        def per_head(first: float, last: float) -> Any:
            spread = np.geomspace(first, last, self.kv_heads * self.group, dtype=np.float32)
            return spread.reshape(self.kv_heads, self.group)

        return AttentionVariant(
            scale=self.head_dim**-0.5,
            soft_cap=self.soft_cap,
            slopes=per_head(0.8, 2**-8) if self.alibi else None,
            sinks=per_head(10, 1) if self.sinks else None,
            value_dim=min(self.head_dim, 512) if self.latent else None,
        )

    def problem(self) -> Problem:
        problem = Problem(
            jax.devices()[0], jnp.bfloat16, self.head_dim, PAGE, self.narrow, self.fp8
        )
        return problem._replace(features=self.variant.features, latent=self.latent)

    def inputs(self) -> tuple[Any, ...]:
        counts, common = -(-self.contexts // PAGE), self.shared // PAGE
        is_used = np.arange(counts.max()) < counts[:, None]
        if self.queries.max() == 1:  # cuDNN's paged kernel wants a page for every entry
            is_used[:] = True
        table, num_pages = np.zeros(is_used.shape, np.int32), int(is_used.sum())
        table[is_used] = np.random.default_rng(0).permutation(num_pages)
        table[:, :common] = table[0, :common]
        starts = np.arange(len(table), dtype=np.int32) * table.shape[1]
        hint = np.full_like(starts, self.shared) if self.shared and self.hinted else None
        fields: Any = self.queries, self.contexts, starts, table.ravel(), self.decode_only, hint
        batch = dataclasses.replace(RaggedBatch(*fields), narrow=self.narrow)

        shape = pages_shape(num_pages, self.kv_heads, PAGE, self.head_dim)
        if self.latent:
            shape = PagedLatent(self.head_dim).shape(num_pages, PAGE)
        copies = min(int(CACHE_BYTES // self.bytes) + 1, self.calls)
        dtype = jnp.float8_e4m3fn if self.fp8 else jnp.bfloat16
        pages = [random_array(seed, shape).astype(dtype) for seed in range(copies)]
        shape = int(self.queries.sum()), self.kv_heads, self.group, self.head_dim
        queries = [random_array(99 + seed, shape, 2.0) for seed in range(self.calls)]
        return queries, pages, jax.device_put(batch)

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        queries, pages, batch = inputs
        attend = jax.jit(functools.partial(run, **self.variant.keywords()))
        return [attend(queries[i], pages[i % len(pages)], batch) for i in range(calls)]

    def call(self, *inputs: Any) -> Call:
        queries, pages, batch = inputs
        return call_of(queries[0], pages[0], batch)

    def tile_settings(self, backend: str) -> TileSettings:
        if backend == "triton":
            return self._triton_tiles()
        return self._mosaic_tiles() if backend == "mosaic" else {}

    def _triton_tiles(self) -> TileSettings:
        from atom_jax.kernels.paged_attention.triton import NARROW, Tiles

        other: TileSettings = {"narrow": {"tiles": NARROW}}
        if self.head_dim > WIDEST_HEAD:
            return other | one_change_each(Tiles(), deep=[False])
        if self.narrow:
            other = {"wide": {"tiles": Tiles()}}
        return other | one_change_each(
            NARROW if self.narrow else Tiles(),
            context=[32, 128],
            warps=[2 if self.narrow else 8],
            stages=[2, 3, 4],
            workers_per_multiprocessor=[1, 2, 4],
        )

    def _mosaic_tiles(self) -> TileSettings:
        from atom_jax.kernels.paged_attention.mosaic import Tiles

        if self.head_dim > WIDE_HEAD:  # the defaults fill shared memory
            return {}
        if self.queries.min() > 1:
            shorter = Tiles(prefill_context=64, prefill_stages=4)
            return {"prefill_context=64,prefill_stages=4": {"tiles": shorter}}
        if self.queries.max() > 1:  # give the prompts to the kernel that would not get them
            is_small = self.queries.sum() <= Tiles().prefill_above
            return one_change_each(Tiles(), prefill_above=[0 if is_small else 1 << 20])
        return one_change_each(Tiles(), stages=[3])

    def peers(self) -> dict[str, Any]:
        def paged(queries: Any, pages: Any, batch: RaggedBatch) -> tuple[Any, ...]:
            halves = [tuple(p[:, :, half].swapaxes(1, 2) for half in range(2)) for p in pages]
            table = batch.page_ids.reshape(len(self.queries), 1, -1, 1)
            return queries, halves, (batch.context_lens, table)

        def dense(queries: Any, pages: Any, batch: RaggedBatch) -> tuple[Any, ...]:
            _, halves, (_, table) = paged(queries, pages, batch)
            shape = len(table), -1, self.kv_heads, self.head_dim
            return queries, [[x[table.ravel()].reshape(shape) for x in kv] for kv in halves], None

        if self.fp8 or self.variant.features or self.latent or self.head_dim > WIDEST_HEAD:
            return {}
        if on_gpu() and self.queries.max() == 1:
            return {"cuDNN": (_cudnn_paged, paged)}
        if on_gpu() and (self.queries == self.contexts.max()).all():
            return {"cuDNN": (_cudnn_dense, dense)}
        return {}


def _decodes(count: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    return [(1, n) for n in np.random.default_rng(0).integers(shortest, longest, count).tolist()]


def cases(small: bool) -> list[Case]:
    if small:
        sizes: dict[str, Any] = {"group": 2, "kv_heads": 1, "head_dim": 64}
        return [Attention("mixed", [*_decodes(3, 70, 200), (20, 90)], shared=64, **sizes)]
    few_shot = _decodes(256, 2080, 2276)
    prompts = [(n, n) for n in (912, 131, 640, 1024, 377, 555, 808, 249, 990, 716, 463, 1327)]
    decodes, prefills = _decodes(64, 500, 3500), [(2048, 2048)] * 4
    variants: dict[str, dict[str, Any]] = {
        "FP8": {"fp8": True},
        "heads of 80": {"group": 1, "kv_heads": 32, "head_dim": 80},
        "heads of 256": {"group": 2, "head_dim": 256},
        "heads of 512": {"group": 16, "kv_heads": 1, "head_dim": 512},
        "latents, 20 heads": {"group": 20, "kv_heads": 1, "head_dim": 576, "latent": True},
        "group of 71": {"group": 71, "kv_heads": 1, "head_dim": 64},
        "ALiBi": {"group": 1, "kv_heads": 32, "head_dim": 64, "alibi": True},
        "soft cap": {"soft_cap": 50.0},
        "heads of 256, soft cap": {"group": 2, "head_dim": 256, "soft_cap": 50.0},
        "sinks": {"sinks": True},
    }
    return [
        Attention("decode 256 x 100-1,600", _decodes(256, 100, 1600), group=2),
        Attention("decode 64 x 500-3,500", decodes),
        Attention("decode 1 x 8,192", [(1, 8192)]),
        Attention("decode 1 x 512", [(1, 512)], group=2),
        Attention("few-shot 256", few_shot, shared=2048),
        Attention("few-shot 256, no hint", few_shot, shared=2048, hinted=False),
        Attention("mixed 128 + 128", [*_decodes(128, 100, 1600), (128, 640)]),
        Attention("mixed 128 + 896", [*_decodes(128, 100, 1600), (896, 896)]),
        Attention("prefill 4 x 2,048", prefills),
        Attention("prefill 1 x 8,192", [(8192, 8192)]),
        Attention("prefill 12 ragged", prompts),
        Attention("prefill 1 x 8,192, heads of 64", [(8192, 8192)], 7, kv_heads=2, head_dim=64),
        Attention("decode 256 x 100-1,600, FP8", _decodes(256, 100, 1600), fp8=True),
        *(
            Attention(f"{name}, {label}", sequences, **sizes)
            for label, sizes in variants.items()
            for name, sequences in (("decode 64", decodes), ("prefill 4 x 2,048", prefills))
        ),
    ]
