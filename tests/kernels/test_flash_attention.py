"""Flash attention and its gradient on packed sequences, against each sequence by itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from atom_jax.kernels.flash_attention import FLASH_ATTENTION, xla
from atom_jax.kernels.packing import Packing
from atom_jax.kernels.paged_attention import AttentionVariant

# Each sequence's own tokens, those that it takes from its leader, and that leader.
GROUPS = (150, 0, 0), (9, 96, 0), (70, 96, 0), (1, 0, 3), (20, 0, 4), (3, 16, 4), (0, 0, 6)
CASES = {
    "plain": (2, 2, 64, {}),
    "window-cap-sinks": (1, 2, 80, {"window": 40, "soft_cap": 3.0, "sinks": [[0.5, 3.0]]}),
    "head256": (1, 1, 256, {}),
}


def by_the_book(queries, keys_values, variant, sequences):
    """Each sequence's own rows of `softmax(q k) v`, one sequence after another."""
    starts, results = np.cumsum([0, *(own for own, _, _ in sequences)]), []
    for start, (own, shared, leader) in zip(starts, sequences, strict=False):
        seen = np.r_[starts[leader] : starts[leader] + shared, start : start + own]
        keys, values = jnp.unstack(keys_values[seen], axis=2)
        scores = jnp.einsum("qhgd,khd->hgqk", queries[start : start + own], keys) * variant.scale
        if variant.soft_cap:
            scores = variant.soft_cap * jnp.tanh(scores / variant.soft_cap)
        behind = shared + np.arange(own)[:, None] - np.arange(len(seen))
        weights = jnp.exp(scores) * ((behind >= 0) & (behind < (variant.window or 1 << 20)))
        sinks = 0 if variant.sinks is None else jnp.exp(variant.sinks)[..., None, None]
        weights /= weights.sum(-1, keepdims=True) + sinks
        results.append(jnp.einsum("hgqk,khd->qhgd", weights, values))
    return jnp.concatenate(results)


def operands(name, dtype, sequences=GROUPS):
    kv_heads, group, head_dim, fields = CASES[name]
    rng, count = np.random.default_rng(0), sum(own for own, _, _ in sequences)
    shapes = [(count + 7, kv_heads, heads, head_dim) for heads in (group, 2, group)]
    queries, keys_values, d_out = (jnp.asarray(rng.normal(size=each), dtype) for each in shapes)
    variant = AttentionVariant(head_dim**-0.5, **fields)
    variant = dataclasses.replace(variant, sinks=variant.sinks and jnp.array(variant.sinks))
    longest = max(own + shared for own, shared, _ in sequences)
    packing = Packing.of(*jnp.array(sequences).T, count + 7, longest)
    return (queries, keys_values, variant), d_out[:count], packing


def with_gradients(attend, given, d_out):
    out, backward = jax.vjp(lambda *given: attend(*given)[: len(d_out)], *given)
    return out, backward(d_out)


def check(backend, name, dtype, sequences=GROUPS):
    given, d_out, packing = operands(name, dtype, sequences)
    run = FLASH_ATTENTION.named(backend).run
    ours = jax.jit(functools.partial(with_gradients, lambda q, kv, v: run(q, kv, packing, v)))
    reference = functools.partial(by_the_book, sequences=sequences)
    with jax.default_matmul_precision("highest"):
        exact = jax.tree.map(jnp.float32, (given, d_out))
        expected = jax.jit(functools.partial(with_gradients, reference))(*exact)
    tolerance = 1e-5 if dtype == "float32" else 2e-2
    for a, b in zip(*map(jax.tree.leaves, (ours(given, d_out), expected)), strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max(), rtol=0)


@pytest.mark.parametrize("name", ["plain", "window-cap-sinks"])
def test_the_reference_in_small_blocks(name, monkeypatch):
    monkeypatch.setattr(xla, "block_size", lambda: 16)
    check("xla", name, "float32")


def test_a_nan_stays_in_its_sequence():
    (queries, keys_values, variant), _, packing = operands("plain", "float32")
    out = jax.jit(xla.attend)(queries, keys_values.at[155, :, 1].set(np.nan), packing, variant)
    assert np.flatnonzero(np.isnan(out).any((1, 2, 3))).tolist() == [155, 156, 157, 158]


def test_the_memory_of_the_gradient_is_linear_in_the_length():
    def temporary_bytes(length):
        def total(queries, keys_values):
            packing = Packing.of(*jnp.array([[length], [0], [0]]), length, length)
            return xla.attend(queries, keys_values, packing, AttentionVariant(1.0)).sum()

        x = jax.ShapeDtypeStruct((length, 1, 2, 16), jnp.float32)
        compiled = jax.jit(jax.grad(total, (0, 1))).lower(x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32_768) < 4.5 * temporary_bytes(8192) < 32_768**2 / 8


@pytest.mark.mosaic
@pytest.mark.parametrize("name", CASES)
def test_mosaic_in_the_interpreter(name, interpreted_mosaic, monkeypatch):
    from atom_jax.kernels.paged_attention import mosaic_prefill

    monkeypatch.setattr(mosaic_prefill, "multiprocessors", lambda: 2)
    check("mosaic", name, "bfloat16")


@pytest.mark.mosaic
def test_mosaic_lowers_for_cuda(real_triton, fresh_traces):
    given, d_out, packing = operands("window-cap-sinks", "bfloat16")
    run = FLASH_ATTENTION.named("mosaic").run
    both = jax.jit(functools.partial(with_gradients, lambda q, kv, v: run(q, kv, packing, v)))
    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        text = both.trace(given, d_out).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_mosaic_on_a_gpu(name):
    check("mosaic", name, "bfloat16", [(7 * own, 7 * shared, at) for own, shared, at in GROUPS])


@pytest.mark.gpu
def test_cudnn_on_a_gpu():
    check("cudnn", "plain", "bfloat16", [(1017, 0, 0)])
