"""The quantised and the grouped matmuls against NumPy: interpreted, lowered, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from scipy.special import expit
from test_paged_attention import DeviceInfo
from test_small_kernels import drawer, exact, normed

from atom_jax.kernels import OPS, Backend
from atom_jax.kernels.experts import experts, gradient
from atom_jax.kernels.linear import ACTIVATIONS, LINEAR, Problem, linear
from atom_jax.kernels.linear.triton_tiles import Tiles
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import BITS, FP8, LEVELS, Form, Quantized
from atom_jax.research import ablation
from atom_jax.runner.programs import compiler_options


def random_matrix(kind, shape, groups, dtype, orders=0):
    """A kernel of unit gain, and its values."""
    rng, size = np.random.default_rng(1), shape[-1] ** -0.5
    if kind == "plain":
        return (matrix := jnp.asarray(rng.normal(size=shape) * size, dtype)), exact(matrix)
    by_group, zeros, order = (*shape[:-1], groups), None, None
    if kind == "fp8":
        levels = exact(codes := (rng.normal(size=shape) * 80).clip(-448, 448).astype(FP8))
    else:
        picked = rng.integers(2 ** BITS[kind], size=shape, dtype=np.uint8)
        levels = np.take(LEVELS[kind], picked) if kind in LEVELS else exact(picked)
        codes = (picked if kind == "int8" else picked[..., ::2] | picked[..., 1::2] << 4).view("u4")
    if kind.startswith("int"):
        zeros = rng.integers(2 ** BITS[kind], size=by_group, dtype=np.uint8)
        levels -= zeros.repeat(shape[-1] // groups, -1)
    scales = (rng.uniform(0.5, 1.5, by_group) * size / levels.std()).astype(jnp.dtype(dtype))
    values = levels * exact(scales).repeat(shape[-1] // groups, -1)
    if orders:
        order = rng.random((orders, *[1] * (len(shape) - 2), shape[-1])).argsort(-1)
        np.put_along_axis(values, np.broadcast_to(order, shape), values.copy(), -1)
    return Quantized(codes, scales, zeros, order, kind), values


def assert_close(actual, expected, tolerance):
    """Row by row, so that one wrong row or column stands out."""
    error = np.abs(exact(actual) - expected).max(-1)
    assert (error <= tolerance * np.abs(expected).max(-1)).all(), error.max()


def unchecked(op, name):
    return Backend(name, OPS[op].named(name).run)


def linear_case(kind, rows, inputs, outputs, groups, dtype, parts):
    draw, gated = drawer(dtype), "gated" in parts
    shape = (*(2,) * gated, outputs, inputs)
    kernel, values = random_matrix(kind, shape, groups, dtype, int("ordered" in parts))
    x, offset = draw(rows, inputs), float("offset" in parts)
    norm = Norm(1 - offset + draw(inputs, size=0.5), None, 0.1, offset)
    around = {"norm": norm, "bias": draw(*shape[:-1]), "residual": draw(rows, outputs)}
    around = {name: value for name, value in around.items() if name in parts}
    y = np.tensordot(normed(exact(x), norm) if "norm" in parts else exact(x), values, (1, -1))
    y += exact(around.get("bias", 0))
    y = (y[:, 0] * expit(y[:, 0]) * y[:, 1] if gated else y) + exact(around.get("residual", 0))
    static = {"activation": "silu" if gated else None, "gated": gated}
    backend = unchecked(
        "linear", "fp8" if "w8a8" in parts else "mosaic" if "mosaic" in parts else "triton"
    )
    if "tiled" in parts:
        backend = Backend("tiled", functools.partial(backend.run, tiles=Tiles.usual(rows, True)))
    run = functools.partial(linear, backend=backend, prefetch="prefetch" in parts, **static)
    return lambda x, kernel, around: run(x, kernel, **around), (x, kernel, around), y


def experts_case(kind, tokens, inputs, outputs, groups, dtype, parts):
    rng, gated, count = np.random.default_rng(0), "gated" in parts, 128 if "all" in parts else 5
    shape = (count, *(2,) * gated, outputs, inputs)
    kernel, values = random_matrix(kind, shape, groups, dtype, count * ("ordered" in parts))
    # Some lie on other devices, and the last is never chosen.
    chosen = np.stack([rng.choice([-1, *range(count - 1), count], 4, False) for _ in range(tokens)])
    if "skewed" in parts:
        chosen[:] = [2, 0, count, 3]
    if kind == "plain":
        kernel = kernel.at[-1].set(np.nan)
    x = drawer(dtype)(tokens, 1 if gated else 4, inputs)
    y, each = np.zeros((tokens, 4, *shape[1:-1])), np.broadcast_to(exact(x), (tokens, 4, inputs))
    for expert in range(count):
        y[chosen == expert] = np.tensordot(each[chosen == expert], values[expert], (1, -1))
    y = y[:, :, 0] * expit(y[:, :, 0]) * y[:, :, 1] if gated else y
    static = {"activation": "silu" if gated else None, "gated": gated}
    backend = unchecked("experts", "mosaic" if "mosaic" in parts else "triton")
    run = functools.partial(experts, backend=backend, **static)
    return run, (x, kernel, chosen.astype(np.int32)), y


SMALL = [
    (linear_case, "int4", 1, 2304, 24, 18, "bfloat16", "norm gated bias"),
    (linear_case, "int8", 1, 96, 20, 1, "float16", "residual ordered"),
    (linear_case, "nf4", 1, 192, 16, 3, "bfloat16", "norm offset"),
    (linear_case, "fp8", 1, 384, 10, 3, "bfloat16", "norm gated"),
    (linear_case, "int4", 5, 512, 72, 16, "bfloat16", "norm gated bias ordered"),
    (linear_case, "int4", 3, 48, 8, 12, "float16", ""),  # a word spans two groups
    (linear_case, "fp4", 130, 192, 40, 2, "float16", "residual tiled"),
    (linear_case, "nf4", 6, 128, 24, 2, "bfloat16", "norm gated"),
    (linear_case, "int8", 16, 320, 64, 1, "bfloat16", "bias"),
    (linear_case, "plain", 3, 4096, 8, 1, "float16", "norm bias"),  # summed in parts
    (linear_case, "fp8", 9, 256, 70, 2, "float16", "norm"),
    (linear_case, "int4", 300, 128, 16, 1, "bfloat16", "norm"),
    (linear_case, "fp8", 40, 128, 32, 1, "float16", "norm offset gated bias w8a8"),
    (experts_case, "plain", 1, 96, 12, 1, "bfloat16", "gated"),
    (experts_case, "int4", 1, 128, 16, 2, "float16", "ordered"),
    (experts_case, "plain", 9, 160, 40, 1, "bfloat16", "gated"),
    (experts_case, "plain", 150, 64, 72, 1, "float16", "skewed"),
    (experts_case, "nf4", 7, 256, 16, 4, "bfloat16", "gated ordered"),
]
HOPPER = [
    (linear_case, "int4", 3, 256, 256, 2, "bfloat16", "mosaic norm gated bias"),
    (linear_case, "int4", 130, 768, 256, 3, "float16", "mosaic residual ordered"),
    (linear_case, "int4", 40, 1280, 768, 1, "float16", "mosaic"),
    (linear_case, "int8", 20, 256, 512, 2, "bfloat16", "mosaic norm"),
    (linear_case, "fp8", 128, 640, 256, 5, "float16", "mosaic bias"),
    (linear_case, "plain", 8, 1024, 128, 1, "bfloat16", "mosaic norm offset gated bias prefetch"),
    (linear_case, "plain", 5, 192, 64, 1, "float16", "mosaic norm residual"),
    (linear_case, "plain", 32, 1280, 64, 1, "bfloat16", "mosaic residual bias"),
    (experts_case, "plain", 3, 384, 192, 1, "bfloat16", "mosaic gated"),
    (experts_case, "plain", 40, 64, 256, 1, "float16", "mosaic skewed"),
    (experts_case, "mxfp4", 9, 256, 320, 8, "bfloat16", "mosaic"),
    (experts_case, "int4", 2, 256, 128, 1, "float16", "mosaic gated ordered"),
]
LARGE = [
    (linear_case, "plain", 24, 14336, 1024, 1, "bfloat16", "mosaic residual prefetch"),
    (linear_case, "plain", 16, 2048, 12800, 1, "bfloat16", "mosaic norm gated"),
    (linear_case, "plain", 32, 896, 1152, 1, "bfloat16", "mosaic norm bias"),
    *((linear_case, "int4", n, 4096, 9216, 32, "bfloat16", "mosaic") for n in (16, 256, 2048)),
    *(
        (linear_case, kind, rows, 4096, 1024, groups, "bfloat16", "norm gated")
        for kind, groups in (("int4", 32), ("nf4", 64), ("int8", 1), ("fp8", 32))
        for rows in (1, 16, 128, 256)
    ),
    (linear_case, "fp8", 256, 14336, 1024, 1, "bfloat16", "residual w8a8"),
    *((experts_case, "plain", n, 768, 512, 1, "bfloat16", "all gated") for n in (1, 256, 2048)),
    *(
        (experts_case, kind, tokens, 768, 512, groups, "bfloat16", f"mosaic all {parts}")
        for kind, groups, parts in (("plain", 1, "gated"), ("fp8", 6, "gated"), ("int8", 1, ""))
        for tokens in (16, 2048)
    ),
    *((experts_case, "mxfp4", n, 2880, 2880, 90, "bfloat16", "mosaic") for n in (1, 5, 30, 900)),
]


def unsplit_case(rows, inputs, outputs, adds, dtype):
    from atom_jax.kernels.linear import mosaic_unsplit

    draw, (kernel, values) = (
        drawer("bfloat16"),
        random_matrix("plain", (outputs, inputs), 1, "bfloat16"),
    )
    x, residual = draw(rows, inputs), draw(rows, outputs) if adds else None
    run = functools.partial(mosaic_unsplit.matmul, out_dtype=jnp.dtype(dtype))
    y = run(x, kernel, residual)
    assert_close(y, exact(x) @ values.T + (exact(residual) if adds else 0), 0.01)
    return run, x, kernel, residual, y


@pytest.mark.mosaic
def test_the_unsplit_matmul_in_the_interpreter(interpreted_mosaic):
    from atom_jax.kernels.linear.mosaic_unsplit import Tiles

    unsplit_case(5, 64, 128, False, "float32")
    run, x, kernel, _, y = unsplit_case(70, 192, 128, False, "bfloat16")
    assert_close(run(x, kernel, None, tiles=Tiles(2, 128)), exact(y), 0.01)


@pytest.mark.mosaic
def test_the_ablation_can_call_the_unsplit_matmul(real_triton, fresh_traces):
    case = ablation.Linear(256, 128, 128, "residual")
    program = functools.partial(case.program, LINEAR.named("invariant").run, 1)
    (y,) = jax.eval_shape(program, *jax.eval_shape(case.inputs))
    assert (y.shape, y.dtype) == ((256, 128), jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("adds", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_unsplit_matmul_gives_a_row_the_same_bits_in_any_batch(adds, dtype):
    _, x, kernel, residual, y = unsplit_case(3000, 2048, 4096, adds, dtype)
    run = jax.jit(functools.partial(linear, backend="invariant", out_dtype=jnp.dtype(dtype)))
    for rows in (1, 40, 96, 128, 256):
        added = residual[:rows] if adds else None
        np.testing.assert_array_equal(run(x[:rows], kernel, residual=added), y[:rows])


def name(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


def check(make, *details):
    run, arguments, expected = make(*details)
    tolerance = 0.1 if "w8a8" in details[-1] else 0.025 if "bfloat16" in details else 0.004
    assert_close(jax.jit(run)(*arguments), expected, tolerance)


@pytest.mark.parametrize("case", SMALL, ids=name)
def test_in_the_interpreter(case):
    check(*case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SMALL + HOPPER + LARGE, ids=name)
def test_on_a_gpu(case):
    check(*case)


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [
        ("xla", (21, 40, 24)),
        ("triton", (21, 160, 72)),
        pytest.param("mosaic", (700, 768, 512), marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("parts", ["gated", ""])
def test_the_gradient_of_experts(backend, sizes, parts, monkeypatch):
    _, (x, kernel, chosen), expected = experts_case("plain", *sizes, 1, "bfloat16", parts)
    kernel, weights = jnp.nan_to_num(kernel), drawer("float32")(*expected.shape)
    static = {"activation": "silu" if parts else None, "gated": bool(parts)}
    if backend == "triton":
        monkeypatch.setattr(gradient, "matmul_obstacle", lambda problem: None)
    own = Backend("own", OPS["experts"].named(backend).run)

    def ours(x, kernel):
        y = gradient.differentiable_experts(x, kernel, chosen, backend=own, **static)
        return (y * weights).sum()

    def by_every_expert(x, kernel):
        is_chosen = jax.nn.one_hot(chosen, len(kernel))
        y = jnp.einsum("tci,e...oi,tce->tc...o", x, kernel, is_chosen, precision="highest")
        return ((jax.nn.silu(y[:, :, 0]) * y[:, :, 1] if parts else y) * weights).sum()

    wanted = jax.jit(jax.grad(by_every_expert, (0, 1)))(jnp.float32(x), jnp.float32(kernel))
    for a, b in zip(jax.jit(jax.grad(ours, (0, 1)))(x, kernel), wanted, strict=True):
        np.testing.assert_allclose(exact(a), b, atol=0.02 * np.abs(b).max(), rtol=0)


def test_mxfp4_codes_become_floats_by_their_bits():
    from atom_jax.kernels.linear.triton_runs import _e2m1_as_float

    words = np.random.default_rng(0).integers(0, 2**32, 200, np.uint32)
    for shift in range(0, 32, 4):
        expected = (words >> shift & 15).astype(np.uint8).view(jnp.float4_e2m1fn)
        floats = np.asarray(_e2m1_as_float(jnp.asarray(words), shift))
        np.testing.assert_array_equal(np.float64(floats) * 2.0**126, np.float64(expected))


@pytest.mark.gpu
def test_large_steps_hold_one_dequantised_matrix_at_a_time():
    def layers(x, kernels):
        return functools.reduce(linear, kernels, x)

    x = jax.ShapeDtypeStruct((4096, 8192), jnp.bfloat16)
    kernels = [Form("int4", 64, "bfloat16").shapes((8192, 8192), False)] * 16
    compiled = jax.jit(layers, compiler_options=compiler_options()).lower(x, kernels).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 8192 * 8192 * 2


@pytest.mark.parametrize("case", SMALL, ids=name)
def test_it_lowers_for_cuda(case, real_triton):
    run, arguments, _ = case[0](*case[1:])
    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        text = jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert ("xla.gpu.triton" in text) == (case[-1] != "")


@pytest.mark.parametrize(
    ("kind", "rows", "parts", "in_a_kernel"),
    [
        ("int4", 128, "", True),
        ("int4", 129, "", False),
        ("nf4", 1, "", True),
        ("nf4", 2, "", False),
        ("fp4", 300, "tiled", True),
    ],
)
def test_a_matrix_is_unpacked_in_a_kernel_where_that_beats_a_copy(kind, rows, parts, in_a_kernel):
    run, arguments, _ = linear_case(kind, rows, 128, 16, 2, "bfloat16", parts)
    assert ("pallas_call" in str(jax.make_jaxpr(run)(*arguments))) == in_a_kernel


@pytest.mark.mosaic
@pytest.mark.parametrize("case", HOPPER, ids=name)
def test_mosaic_in_the_interpreter(case, interpreted_mosaic, monkeypatch):
    from atom_jax.kernels.experts import mosaic_matmul
    from atom_jax.kernels.linear import mosaic_decode, mosaic_quantized

    monkeypatch.setattr(mosaic_matmul, "multiprocessors", lambda: 2)
    monkeypatch.setattr(mosaic_quantized, "multiprocessors", lambda: 2)  # several tiles for each
    monkeypatch.setattr(mosaic_decode, "multiprocessors", lambda: 0.5)  # it has no clusters
    check(*case)


@pytest.mark.mosaic
@pytest.mark.parametrize("case", HOPPER, ids=name)
def test_mosaic_lowers_for_cuda(case, real_triton, fresh_traces):
    run, arguments, _ = case[0](*case[1:])
    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        text = jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


@pytest.mark.mosaic
@pytest.mark.parametrize("activation", sorted(set(ACTIVATIONS) - {"gelu"}))  # that one stays in XLA
def test_every_activation_lowers_inside_the_kernels(activation, real_triton):
    x, kernel = jnp.zeros((8, 1, 128), "bfloat16"), jnp.zeros((2, 256, 128), "bfloat16")
    chosen = jnp.zeros((8, 1), "int32")

    def run(x, kernel):
        dense = functools.partial(linear, activation=activation)
        return (
            dense(x[:1, 0], kernel[0], backend=unchecked("linear", "triton")),
            dense(x[:, 0], kernel[0], backend=unchecked("linear", "mosaic")),
            experts(
                x, kernel, chosen, activation=activation, backend=unchecked("experts", "mosaic")
            ),
        )

    with jax.sharding.use_abstract_mesh(tiny.an_h100()):
        text = jax.jit(run).trace(x, kernel).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 2


@pytest.mark.mosaic
@pytest.mark.parametrize("settings", [{"stages": 1}, {"splits": 2}])
def test_mosaic_refuses_tiles_that_would_hang_or_drop_inputs(settings):
    from atom_jax.kernels.linear import mosaic, mosaic_quantized

    kernel, _ = random_matrix("int4", (256, 384), 3, "bfloat16")
    tiles = mosaic_quantized.Tiles(**settings)
    tuned = Backend("tuned", functools.partial(mosaic.linear, tiles=tiles))
    with pytest.raises(ValueError, match="at least 2 stages, and splits that divide 3"):
        linear(jnp.ones((4, 384), jnp.bfloat16), kernel, backend=tuned)


def auto_for(capability, form, size=1):
    fp8_bytes = size if form and form.kind == "fp8" else 0
    problem = Problem(DeviceInfo(capability, "gpu"), jnp.bfloat16, "silu", fp8_bytes, form)
    return LINEAR.choose("auto", problem).name


def test_auto_rounds_the_inputs_only_for_fp8_weights_on_gpus_that_have_it():
    by_row, by_block = Form("fp8", 1, "float32"), Form("fp8", 32, "float32")
    forms = by_row, by_block, None
    assert [auto_for("8.9", form) for form in forms] == ["fp8", "triton", "triton"]
    assert [auto_for("8.0", form) for form in forms] == ["xla", "xla", "triton"]
    assert auto_for("9.0", by_row, 3 << 30) == "xla"


@pytest.mark.mosaic
def test_auto_takes_mosaic_for_other_weights_on_hopper():
    forms = Form("int4", 32, "float16"), Form("fp8", 32, "float32"), Form("fp8", 1, "float32"), None
    assert [auto_for("9.0", form) for form in forms] == ["mosaic", "mosaic", "fp8", "mosaic"]
