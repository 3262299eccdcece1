"""One suite for every backend: XLA anywhere, Mosaic in the interpreter, and both on a GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import CASES, LARGE_CASES, Case

from atom_jax.kernels.paged_attention import (
    Problem,
    RaggedBatch,
    choose_backend,
    paged_attention,
    pages_shape,
    write_pages,
)

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_xla(case):
    dtype = case.dtype if case.dtype == "float16" else "float32"
    dataclasses.replace(case, dtype=dtype).check(paged_attention, backend="xla")


def test_xla_takes_any_shape():
    Case(((1, 9), (40, 90)), head_dim=24, page_size=5).check(paged_attention, backend="xla")


@pytest.mark.gpu
@pytest.mark.parametrize("case", (CASES | LARGE_CASES).values(), ids=CASES | LARGE_CASES)
def test_mosaic_on_the_card(case):
    case.check(paged_attention, backend="mosaic")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_xla_on_the_card(dtype):
    dataclasses.replace(CASES["mixed-shared"], dtype=dtype).check(paged_attention, backend="xla")


def race_detector():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))


@pytest.mark.mosaic
@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES.values())), ids=CASES)
def test_mosaic_in_the_interpreter(index, case):
    from atom_jax.kernels.paged_attention import mosaic, mosaic_flash

    with race_detector():
        case.check(mosaic.attend, tiles=mosaic_flash.Tiles(max_splits=1 + index % 3))


@pytest.mark.mosaic
@every_case
def test_mosaic_lowers_for_cuda(case):
    from atom_jax.kernels.paged_attention import mosaic

    traced = case.jitted(mosaic.attend).trace(*case.build()[0])
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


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


def test_padding_leaves_the_last_slot_intact():
    pages = jnp.arange(2 * 2 * 2 * 4 * 8, dtype=jnp.float32).reshape(pages_shape(2, 2, 4, 8))
    batch = RaggedBatch(*jnp.array([[1, 0], [3, 0], [0, 0]]), jnp.array([0, 1]))
    positions, slots = batch.locate(4, page_size=4)
    assert positions[0] == slots[0] == 2
    expected = np.array(pages)
    expected[0, :, :, 2] = -1
    np.testing.assert_array_equal(write_pages(pages, -jnp.ones((4, 2, 2, 8)), slots), expected)


class Hopper:
    compute_capability, device_kind = "9.0", "H100"


def test_a_named_backend_runs_or_raises():
    problem = Problem(jax.devices()[0], jnp.bfloat16, 128, 4, 16)
    assert choose_backend("auto", problem).name == "xla"
    with pytest.raises(ValueError, match="Hopper"):
        choose_backend("mosaic", problem)
    with pytest.raises(ValueError, match=r"'flash'.*mosaic, xla"):
        choose_backend("flash", problem)


@pytest.mark.mosaic
@pytest.mark.parametrize(
    "change", [{"dtype": jnp.float32}, {"head_dim": 80}, {"group": 71}, {"page_size": 24}]
)
def test_auto_takes_mosaic_on_hopper_where_it_fits(change):
    problem = Problem(Hopper(), jnp.bfloat16, 128, 7, 16)
    assert choose_backend("auto", problem).name == "mosaic"
    assert choose_backend("auto", problem._replace(**change)).name == "xla"
    with pytest.raises(ValueError, match="cannot run"):
        choose_backend("mosaic", problem._replace(**change))


@pytest.mark.mosaic
def test_the_interpreter_would_report_a_race():
    """Last in the file, because a race leaves the interpreter unusable."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def both_threads_write(out):
        out[...] = jnp.zeros(128)

    out_type = jax.ShapeDtypeStruct((128,), jnp.float32)
    with race_detector(), pytest.raises(RuntimeError, match="RACE DETECTED"):
        kernel = plgpu.kernel(both_threads_write, out_type=out_type, num_threads=2, thread_name="t")
        kernel().block_until_ready()
