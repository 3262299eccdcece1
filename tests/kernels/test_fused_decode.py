"""The kernel that does RoPE, the cache write and attention of decodes, against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import CASES, DECODES, LARGE_CASES, TOLERANCE, Case
from test_paged_attention import DeviceInfo
from test_small_kernels import drawer, exact

from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention import ATTENTION, AttentionVariant, paged_attention
from atom_jax.kernels.paged_attention.fused_decode import can_fuse
from atom_jax.kernels.rope_cache import Heads, rope_cache

FUSED = {name: case for name, case in CASES.items() if name.startswith("decode")}
FUSED |= {
    "one-token": CASES["one-token"],
    "shared-tree": CASES["shared-tree"],
    "soft-cap-head256-window": Case(DECODES, head_dim=256, window=64, soft_cap=3.0),
}
LARGE = {name: LARGE_CASES[name] for name in ("many-decodes", "one-long-decode")}


def with_tiles(**settings):
    from atom_jax.kernels.paged_attention import mosaic_decode

    return functools.partial(mosaic_decode.decode, tiles=mosaic_decode.Tiles(**settings))


def before_the_write(case):
    """The kernel's arguments, with each newest key and value taken out of the pages."""
    (queries, pages, batch), expected = case.build()
    _, slots = batch.locate(len(queries), case.page_size)
    newest = pages.at[slots // case.page_size, :, :, slots % case.page_size]
    heads = Heads(jnp.concatenate([queries, newest.get()], axis=2), None, None)
    variant = AttentionVariant(case.scale, case.window, case.soft_cap)
    emptied = newest.set(jnp.where(slots[:, None, None, None] < 0, newest.get(), np.nan))
    return (heads, emptied, slots, batch, variant), expected, pages


def check(case, decode):
    arguments, expected, expected_pages = before_the_write(case)
    attended, pages = decode(*arguments)
    np.testing.assert_allclose(exact(attended), expected, atol=TOLERANCE[case.dtype], rtol=0)
    np.testing.assert_array_equal(exact(pages), exact(expected_pages))


def with_norms_and_rope(half=64):
    (heads, *others), *_ = before_the_write(Case(DECODES, kv_heads=2, head_dim=128))
    draw, angles = drawer("bfloat16"), np.random.default_rng(0).uniform(0, 7, (5, half))
    sines = jnp.stack([-jnp.sin(angles), jnp.sin(angles)], axis=1)
    norms = tuple(Norm(draw(128, size=0.3), None, 0.1, offset=1.0) for _ in "qk")
    return Heads(heads.fused, (jnp.cos(angles), sines), norms), *others


def check_norms_and_rope(decode, half):
    """The reference of `rope_cache` has its own test against NumPy."""
    heads, pages, slots, batch, variant = arguments = with_norms_and_rope(half)
    queries, written = rope_cache(heads, pages, slots, backend="xla")
    expected = paged_attention(queries, written, batch, variant, backend="xla"), written
    for ours, theirs in zip(decode(*arguments), expected, strict=True):
        np.testing.assert_allclose(exact(ours), exact(theirs), atol=0.04, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("case", (FUSED | LARGE).values(), ids=FUSED | LARGE)
def test_on_a_gpu(case, splits):
    check(case, with_tiles(splits=splits))


@pytest.mark.gpu
@pytest.mark.parametrize("half", [64, 32])
def test_norms_and_rope_on_a_gpu(half):
    check_norms_and_rope(with_tiles(), half)


@pytest.mark.mosaic
@pytest.mark.parametrize("name", ["decode-window", "decode-page8", "decode-group12-float16"])
def test_in_the_interpreter(name, interpreted_mosaic):
    """It has no clusters, so only a GPU checks split contexts."""
    check(FUSED[name], with_tiles(splits=1))


@pytest.mark.mosaic
def test_norms_and_rope_in_the_interpreter(interpreted_mosaic):
    check_norms_and_rope(with_tiles(splits=1), half=32)


@pytest.mark.mosaic
def test_it_lowers_for_cuda(fresh_traces):
    traced = jax.jit(with_tiles()).trace(*with_norms_and_rope())
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.mosaic
def test_it_is_taken_only_for_what_it_computes():
    heads, pages, _, batch, variant = with_norms_and_rope()
    given = {"heads": heads, "pages": pages, "batch": batch, "variant": variant}
    given |= {"backend": "auto", "device": DeviceInfo("9.0", "H100")}
    assert can_fuse(**given)
    for change in [
        {"backend": ATTENTION.named("triton")},
        {"device": DeviceInfo("8.0", "A100")},
        {"pages": pages.astype(jnp.float8_e4m3fn)},
        {"batch": dataclasses.replace(batch, decode_only=False)},
        {"variant": AttentionVariant(1.0, sinks=jnp.zeros((2, 2)))},
        {"heads": heads._replace(rotation=jax.tree.map(lambda x: x[..., :16], heads.rotation))},
        {"heads": heads._replace(norms=(Norm(jnp.ones(128), jnp.ones(128), 0.1),) * 2)},
    ]:
        assert not can_fuse(**given | change), list(change)
