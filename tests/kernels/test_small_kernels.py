"""`linear` and `rope_cache` against NumPy: Triton in the interpreter, and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from atom_jax.kernels import OPS
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.paged_attention import pages_shape
from atom_jax.kernels.rope_cache import Heads

backends = pytest.mark.parametrize(
    "backend", ["xla", "triton", pytest.param("triton", marks=pytest.mark.gpu, id="on-a-gpu")]
)
TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}


def drawer(dtype):
    rng = np.random.default_rng(0)
    return lambda *shape, size=1: jnp.asarray(rng.normal(size=shape) * size, dtype)


def exact(array):
    return np.asarray(array, np.float64)


def normed(x, norm):
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * (norm.offset + exact(norm.scale))
    return x if norm.bias is None else x + exact(norm.bias)


def silu(x):
    return x * expit(x)


def tanh_gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def assert_close(actual, expected, dtype):
    np.testing.assert_allclose(exact(actual), expected, TOLERANCE[dtype], 2 * TOLERANCE[dtype])


@backends
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype", "parts"),
    [
        (1, 2048, (2, 3, 7), "bfloat16", "norm bias wide"),
        (1, 96, (2, 40), "bfloat16", "norm gated"),
        (1, 576, (64,), "float16", "residual"),
        (16, 512, (2, 72), "bfloat16", "norm gated bias"),
        (37, 96, (50,), "bfloat16", "bias residual"),
        (100, 256, (2, 64), "float16", "norm large gated"),
        (16, 128, (64,), "bfloat16", "norm centred bias gelu_new"),
        (1, 96, (2, 40), "bfloat16", "norm offset gated gelu_pytorch_tanh"),
        (5, 96, (2, 40), "bfloat16", "norm offset gated gelu_pytorch_tanh"),
    ],
    ids=str,
)
def test_linear(rows, inputs, outputs, dtype, parts, backend):
    draw, gated = drawer(dtype), "gated" in parts
    x = draw(rows, inputs, size=12_000 if "large" in parts else 1)
    kernel = draw(*outputs, inputs, size=inputs**-0.5)
    offset = float("offset" in parts)
    scale = 1 - offset + draw(inputs, size=0.5)
    norm = Norm(scale, draw(inputs) if "centred" in parts else None, 0.1, offset)
    options = {
        "norm": norm if "norm" in parts else None,
        "bias": draw(*outputs) if "bias" in parts else None,
        "residual": draw(rows, *outputs) if "residual" in parts else None,
    }
    y = np.tensordot(
        normed(exact(x), norm) if "norm" in parts else exact(x), exact(kernel), (1, -1)
    )
    y += exact(options["bias"]) if "bias" in parts else 0
    gelu = next((part for part in parts.split() if part.startswith("gelu")), None)
    activate = tanh_gelu if gelu else silu
    if gated:
        y = activate(y[:, 0]) * y[:, 1]
    elif gelu:
        y = activate(y)
    y += exact(options["residual"]) if "residual" in parts else 0

    activation = gelu or ("silu" if gated else None)
    static = {"activation": activation, "gated": gated}
    static["out_dtype"] = jnp.dtype("float32" if "wide" in parts else dtype)
    run = jax.jit(OPS["linear"].named(backend).run, static_argnames=list(static))
    actual = run(x, kernel, **static, **options)
    assert actual.dtype == static["out_dtype"]
    assert_close(actual, y, dtype)


@backends
@pytest.mark.parametrize(
    ("group", "head_dim", "turned", "dtype", "parts"),
    [
        (2, 128, 128, "bfloat16", "norms rope fp8"),
        (7, 64, 64, "float16", "rope"),
        (1, 32, 0, "bfloat16", ""),
        (1, 80, 20, "float16", "norms rope fp8"),
        (3, 96, 96, "bfloat16", "rope"),
        (2, 64, 16, "bfloat16", "rope"),
        (4, 256, 256, "bfloat16", "norms offset rope"),
    ],
)
def test_rope_cache(group, head_dim, turned, dtype, parts, backend):
    draw, slots = drawer(dtype), np.array([5, -1, 0, 23, 6, -1, -1], np.int32)
    fused, pages = draw(7, 3, group + 2, head_dim), draw(*pages_shape(6, 3, 4, head_dim))
    if "fp8" in parts:
        fused = fused.at[0, 0, -1, :4].set(jnp.array([470, -6e4, np.inf, np.nan], dtype))
    offset = float("offset" in parts)
    norms = tuple(Norm(1 - offset + draw(head_dim, size=0.3), None, 0.1, offset) for _ in "qk")
    angles = np.random.default_rng(1).uniform(0, 7, (7, turned // 2)).astype(np.float32)

    heads = exact(fused)
    if "norms" in parts:
        heads[:, :, :group] = normed(heads[:, :, :group], norms[0])
        heads[:, :, group] = normed(heads[:, :, group], norms[1])
    if "rope" in parts:
        low, high = np.split(heads[:, :, :-1, :turned], 2, axis=-1)
        pairs = (low + 1j * high) * np.exp(1j * angles)[:, None, None]
        heads[:, :, :-1, :turned] = np.concatenate([pairs.real, pairs.imag], axis=-1)
    expected, real = exact(pages), slots >= 0
    expected[slots[real] // 4, :, :, slots[real] % 4] = heads[real, :, group:]

    rotation = np.cos(angles), np.stack([-np.sin(angles), np.sin(angles)], axis=1)
    given = Heads(fused, rotation if "rope" in parts else None, norms if "norms" in parts else None)
    run = jax.jit(OPS["rope_cache"].named(backend).run)
    queries, written = run(given, pages, slots)
    assert_close(queries, heads[:, :, :group], dtype)
    assert_close(written, expected, dtype)
    if "fp8" in parts:  # exactly the same numbers, rounded once more
        _, narrow = run(given, pages.astype(jnp.float8_e4m3fn), slots)
        rounded = np.clip(exact(written), -448, 448).astype(jnp.float8_e4m3fn)
        np.testing.assert_array_equal(exact(narrow), exact(rounded))


@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_and_its_residual_in_one_kernel(centred):
    from atom_jax.kernels.linear import triton_norm

    draw = drawer("bfloat16")
    x, residual, norm = draw(3, 96), draw(3, 96), Norm(draw(96), draw(96) if centred else None, 0.1)
    expected = exact(residual) + normed(exact(x), norm)
    assert_close(jax.jit(triton_norm.normed)(x, norm, residual), expected, "bfloat16")
