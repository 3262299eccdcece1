"""One suite for every backend: XLA anywhere, Mosaic in the interpreter, and both on a GPU."""

import collections
import dataclasses
import importlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from attention_cases import CASES, LARGE_CASES, TWIN_CASES, WIDE_CASES, Case

from atom_jax.kernels import Backend, rope_cache
from atom_jax.kernels.paged_attention import (
    ATTENTION,
    AttentionVariant,
    Problem,
    RaggedBatch,
    paged_attention,
    pages_shape,
    write_pages,
)
from atom_jax.kernels.paged_attention.layout import FP8, as_computed, is_narrow, pages_dtype
from atom_jax.kernels.paged_attention.work_items import QueryBlock

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
PREFILLS = [name for name, case in CASES.items() if max(case.sequences)[0] > 1]


@every_case
def test_xla(case):
    dtype = case.dtype if case.dtype == "float16" else "float32"
    dataclasses.replace(case, dtype=dtype).check(paged_attention, backend="xla")


def test_xla_takes_any_shape():
    every_feature = {"alibi": True, "soft_cap": 3.0, "with_sinks": True}
    case = Case(((1, 9), (40, 90)), head_dim=24, page_size=5, fp8=True, **every_feature)
    case.check(paged_attention, backend="xla")


@pytest.mark.torch
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_are_those_of_transformers(family):
    import torch

    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    capped = family == "gemma2"
    features = {"soft_cap": 3.0} if capped else {"with_sinks": True}
    case = Case(((16, 16),), kv_heads=2, group=3, dtype="float32", padding=(0, 0), **features)
    (queries, pages, batch), _ = case.build()
    keys, values = torch.tensor(np.array(pages[batch.page_ids[:1]])).unbind(2)
    layer = types.SimpleNamespace(
        num_key_value_groups=3, training=False, sinks=torch.tensor(case.sinks.ravel())
    )
    expected, _ = modeling.eager_attention_forward(
        layer,
        torch.tensor(np.array(queries)).reshape(1, 16, 6, 64).transpose(1, 2),
        keys,
        values,
        torch.full((1, 1, 16, 16), -torch.inf).triu(1),
        scaling=case.scale,
        **({"softcap": case.soft_cap} if capped else {}),
    )
    actual = case.jitted(paged_attention)(queries, pages, batch)
    np.testing.assert_allclose(actual.reshape(1, 16, 6, 64), expected.numpy(), atol=1e-5)


def test_a_users_backend_gets_only_the_features_in_use_and_is_refused_the_rest():
    passed = []

    def plain(queries, pages, batch, *, scale, window):
        passed.append((scale, window))

    def capping(queries, pages, batch, *, scale, window, soft_cap=None):
        passed.append((scale, window, soft_cap))

    def call(run, *variant, **fields):
        paged_attention(*arguments, *variant, backend=Backend("mine", run), **fields)

    arguments, _ = Case(((1, 9),)).build()
    call(plain, scale=0.5)
    call(plain, AttentionVariant(0.5, window=7))
    call(capping, AttentionVariant(0.5, window=7), soft_cap=30.0)
    assert passed == [(0.5, None), (0.5, 7), (0.5, 7, 30.0)]
    with pytest.raises(ValueError, match=r"'mine'.*soft_cap"):
        call(plain, AttentionVariant(0.5, soft_cap=30.0))
    with pytest.raises(ValueError, match=r"'mine'.*sinks"):
        call(capping, AttentionVariant(0.5, sinks=jnp.zeros((1, 2))))


@pytest.mark.parametrize("field", ["window", "soft_cap"])
def test_a_variant_refuses_a_limit_of_zero(field):
    with pytest.raises(ValueError, match=f"{field} must be .* or None"):
        AttentionVariant(0.5, **{field: 0})


@every_case
def test_triton_in_the_interpreter(case, monkeypatch):
    from atom_jax.kernels.paged_attention import triton

    monkeypatch.setattr(triton, "multiprocessors", lambda: 5)
    case.check(triton.attend, tiles=triton.NARROW if case.window or case.group == 7 else None)


@pytest.mark.parametrize("case", WIDE_CASES.values(), ids=WIDE_CASES)
def test_wide_heads_and_latents(case, monkeypatch):
    from atom_jax.kernels.paged_attention import triton

    monkeypatch.setattr(triton, "multiprocessors", lambda: 5)
    case.check(triton.attend)
    dataclasses.replace(case, dtype="float32").check(paged_attention, backend="xla")


@pytest.mark.gpu
@pytest.mark.parametrize("case", (WIDE_CASES | TWIN_CASES).values(), ids=WIDE_CASES | TWIN_CASES)
def test_wide_heads_and_latents_on_a_gpu(case):
    from atom_jax.kernels.paged_attention import triton

    case.check(paged_attention, backend="triton")
    case.check(paged_attention)
    case.check(triton.attend, tiles=triton.NARROW)
    large = {"sequences": LARGE_CASES["many-prefills"].sequences, "shared_pages": ()}
    dataclasses.replace(case, **large, poisoned=None).check(paged_attention)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize("case", (CASES | LARGE_CASES).values(), ids=CASES | LARGE_CASES)
def test_on_a_gpu(case, backend):
    case.check(paged_attention, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("case", (CASES | LARGE_CASES).values(), ids=CASES | LARGE_CASES)
def test_narrow_tiles_on_a_gpu(case):
    from atom_jax.kernels.paged_attention import triton

    case.check(triton.attend, tiles=triton.NARROW)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PREFILLS)
def test_the_prefill_kernel_on_a_gpu(name):
    from atom_jax.kernels.paged_attention import mosaic

    CASES[name].check(mosaic.attend, tiles=mosaic.Tiles(prefill_above=0))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_xla_on_a_gpu(dtype):
    dataclasses.replace(CASES["mixed-shared"], dtype=dtype).check(paged_attention, backend="xla")


# The prefill kernel takes long to interpret, so it gets each feature once. A GPU gets every case.
INTERPRETED_PREFILLS = [
    "short-prefills",
    "mixed-poisoned",
    "mixed-page128",
    "no-spare-row",
    "window-within-a-page",
    "head80-alibi",
    "sinks-shared",
    "soft-cap-head256-window",
    "soft-cap-fp8-head96",
]


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("name", "prefill_above"),
    [*((name, 512) for name in CASES), *((name, 0) for name in INTERPRETED_PREFILLS)],
)
def test_mosaic_in_the_interpreter(name, prefill_above, monkeypatch, interpreted_mosaic):
    from atom_jax.kernels.paged_attention import mosaic, mosaic_prefill, mosaic_stream

    for kernel in (mosaic_prefill, mosaic_stream):
        monkeypatch.setattr(kernel, "multiprocessors", lambda: 2 + len(name) % 2)
    CASES[name].check(mosaic.attend, tiles=mosaic.Tiles(prefill_above=prefill_above))


@pytest.mark.mosaic
@pytest.mark.parametrize("case", TWIN_CASES.values(), ids=TWIN_CASES)
def test_twin_consumers_in_the_interpreter(case, monkeypatch, interpreted_mosaic):
    from atom_jax.kernels.paged_attention import mosaic, mosaic_prefill, triton

    for kernel in (mosaic_prefill, triton):
        monkeypatch.setattr(kernel, "multiprocessors", lambda: 2)
    case.check(mosaic.attend)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    "name",
    [
        "decode-group12-float16",
        "mixed-page128",
        "short-prefills",
        "fp8-head256-window",
        "head80-alibi",
        "group71-alibi",
        "soft-cap-head256-window",
        "every-feature-group19",
    ],
)
def test_mosaic_lowers_for_cuda(name):
    from atom_jax.kernels.paged_attention import mosaic

    attend = CASES[name].jitted(mosaic.attend, tiles=mosaic.Tiles(prefill_above=0))
    traced = attend.trace(*CASES[name].build()[0])
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "name", ["fp8-head96-group19", "fp8-head256-window", "every-feature-group19"]
)
def test_triton_lowers_for_cuda(name, real_triton, fresh_traces):
    """With the kernel that writes the pages. The interpreter accepts casts that Triton does not."""
    from atom_jax.kernels.paged_attention import triton

    (queries, pages, batch), _ = CASES[name].build()
    tokens, kv_heads, group, head_dim = queries.shape
    fused = jnp.zeros((tokens, kv_heads, group + 2, head_dim), queries.dtype)
    heads = rope_cache.Heads(fused, (jnp.zeros((tokens, 10)), jnp.zeros((tokens, 2, 10))), None)

    def layer(heads, pages, slots):
        written = rope_cache.ROPE_CACHE.named("triton").run(heads, pages, slots)
        return CASES[name].jitted(triton.attend)(*written, batch)

    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        traced = jax.jit(layer).trace(heads, pages, jnp.arange(tokens))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") == 3


def test_a_large_group_takes_few_blocks():
    assert QueryBlock.fit(64, 71, token_multiple=8) == QueryBlock(64, heads=40, tokens=1)
    assert QueryBlock.fit(64, 71, token_multiple=1) == QueryBlock(64, heads=36, tokens=1)
    assert QueryBlock.fit(64, 19, token_multiple=8) == QueryBlock(64, heads=7, tokens=8)
    decodes = np.ones(32, int), np.full(32, 500)
    assert is_narrow(*decodes, shared_tokens=0, group=16)
    assert not is_narrow(*decodes, shared_tokens=0, group=71)


def test_xla_memory_does_not_follow_the_context():
    def temporary_bytes(num_pages):
        lens, ids = jnp.zeros(8, jnp.int32), jax.ShapeDtypeStruct((8 * num_pages,), jnp.int32)
        pages = jax.ShapeDtypeStruct(pages_shape(num_pages, 2, 16, 64), jnp.float32)
        attend = Case(()).jitted(paged_attention, backend="xla")
        lowered = attend.lower(
            jnp.zeros((256, 2, 2, 64)), pages, RaggedBatch(lens, lens, lens, ids)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) == temporary_bytes(64)


@pytest.mark.parametrize(
    ("kv_heads", "page_size", "dtype", "cache_dtype", "tokens"),
    [
        (1, 16, "float32", "float32", 1),
        (1, 16, "float16", "float16", 16),
        (1, 16, "bfloat16", FP8, 1),
        (3, 1, "bfloat16", "bfloat16", 1),
    ],
)
def test_a_layer_on_a_cpu_never_copies_the_pool(kv_heads, page_size, dtype, cache_dtype, tokens):
    def layer(fused, pages, batch):
        _, slots = batch.locate(tokens, page_size)
        queries, pages = rope_cache.rope_cache(rope_cache.Heads(fused, None, None), pages, slots)
        return paged_attention(queries, pages, batch, scale=1.0), pages

    stored = pages_dtype(jnp.dtype(cache_dtype), "cpu")
    pages = jax.ShapeDtypeStruct(pages_shape(2**16, kv_heads, page_size, 64), stored)
    fused = jax.ShapeDtypeStruct((tokens, kv_heads, 6, 64), dtype)
    lens = jnp.zeros(1, jnp.int32)
    batch = RaggedBatch(lens, lens, lens, jnp.zeros(64, jnp.int32), decode_only=tokens == 1)
    # The suite turns these emitters off, to compile faster. Users have them, and they can copy.
    as_for_users = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    lowered = jax.jit(layer, donate_argnames="pages").lower(fused, pages, batch)
    compiled = lowered.compile(as_for_users)
    memory, pool_bytes = compiled.memory_analysis(), pages.size * stored.itemsize
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 20


def test_padding_leaves_the_last_slot_intact():
    pages = jnp.arange(2 * 2 * 2 * 4 * 8, dtype=jnp.float32).reshape(pages_shape(2, 2, 4, 8))
    batch = RaggedBatch(*jnp.array([[1, 0], [3, 0], [0, 0]]), jnp.array([0, 1]))
    positions, slots = batch.locate(4, page_size=4)
    assert positions[0] == slots[0] == 2
    expected = np.array(pages)
    expected[0, :, :, 2] = -1
    np.testing.assert_array_equal(write_pages(pages, -jnp.ones((4, 2, 2, 8)), slots), expected)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_fp8_pages_saturate_and_keep_nan(dtype, platform):
    given = jnp.array([1.07, -0.3, 2**-9, 2**-11, 470, -6e4, np.inf, np.nan], dtype)
    pages = jnp.zeros(pages_shape(1, 1, 1, 4), pages_dtype(FP8, platform))
    assert pages.dtype == (jnp.uint8 if platform == "cpu" else FP8)
    pages = jax.jit(write_pages)(pages, given.reshape(1, 1, 2, 4), jnp.array([0]))
    expected = [1.125, -0.3125, 2**-9, 0, 448, -448, 448, np.nan]
    np.testing.assert_array_equal(np.float64(as_computed(pages, given.dtype)).ravel(), expected)


DeviceInfo = collections.namedtuple("DeviceInfo", "compute_capability device_kind")


def test_a_named_backend_runs_or_raises():
    problem = Problem(jax.devices()[0], jnp.bfloat16, 128, 16)
    assert ATTENTION.choose("auto", problem).name == "xla"
    with pytest.raises(ValueError, match="Hopper"):
        ATTENTION.choose("mosaic", problem)
    with pytest.raises(ValueError, match=r"'flash'.*mosaic, triton, invariant, xla"):
        ATTENTION.choose("flash", problem)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("change", "instead"),
    [
        ({"dtype": jnp.float32}, "xla"),
        ({"head_dim": 72}, "xla"),
        ({"head_dim": 272}, "xla"),
        ({"head_dim": 48}, "triton"),
        ({"page_size": 24}, "triton"),
        ({"device": DeviceInfo("8.0", "A100")}, "triton"),
        ({"device": DeviceInfo("12.0", "RTX 5090")}, "triton"),
        ({"device": DeviceInfo("7.5", "T4")}, "xla"),
        ({"device": DeviceInfo("gfx942", "MI300X")}, "xla"),
    ],
)
def test_auto_takes_the_fastest_that_fits(change, instead):
    problem = Problem(DeviceInfo("9.0", "H100"), jnp.bfloat16, 128, 16)
    assert ATTENTION.choose("auto", problem).name == "mosaic"
    assert ATTENTION.choose("auto", problem._replace(narrow=True)).name == "triton"
    assert ATTENTION.choose("mosaic", problem._replace(narrow=True)).name == "mosaic"
    assert ATTENTION.choose("auto", problem._replace(**change)).name == instead
    with pytest.raises(ValueError, match="cannot run"):
        ATTENTION.choose("mosaic", problem._replace(**change))


@pytest.mark.parametrize(
    ("capability", "pool_bytes", "chosen"),
    [
        ("8.9", 2**31, "triton"),
        ("8.9", 2**31 + 1, "xla"),
        ("8.9", 2**32, "xla"),
        ("8.9", 2**32 + 1, "triton"),
        ("8.6", 2**20, "xla"),
    ],
)
def test_where_triton_takes_fp8(capability, pool_bytes, chosen):
    given = DeviceInfo(capability, "a GPU"), jnp.bfloat16, 80
    assert rope_cache.ROPE_CACHE.choose("auto", rope_cache.Problem(*given, False)).name == "triton"
    writing = rope_cache.Problem(*given, False, pool_bytes)
    assert rope_cache.ROPE_CACHE.choose("auto", writing).name == chosen
    reading = ATTENTION.choose("auto", Problem(*given, 16, fp8=True))
    assert reading.name == ("triton" if capability == "8.9" else "xla")
    assert ATTENTION.choose("auto", Problem(*given[:2], 16, 16, fp8=True)).name == "xla"


@pytest.mark.mosaic
def test_the_interpreter_would_report_a_race(interpreted_mosaic):
    """Last in the file, because a race leaves the interpreter unusable."""

    def both_threads_write(out):
        out[...] = jnp.zeros(128)

    out_type = jax.ShapeDtypeStruct((128,), jnp.float32)
    with pytest.raises(RuntimeError, match="RACE DETECTED"):
        kernel = interpreted_mosaic(
            both_threads_write, out_type=out_type, num_threads=2, thread_name="t"
        )
        kernel().block_until_ready()
