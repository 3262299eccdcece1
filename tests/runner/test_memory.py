"""Pool sizing, against a pretend GPU. tests/gpu checks it on a real one."""

import jax
import pytest
import tiny

import atom_jax
from atom_jax.engine import functional
from atom_jax.runner import Runner, executor, memory
from atom_jax.runner.memory import GIB, DeviceMemory


@pytest.fixture
def gpu(monkeypatch):
    """Pages are 1 MiB, steps need 1 GiB, and the GPU has 10."""
    monkeypatch.setattr(memory, "page_bytes", lambda *_: 1 << 20)
    monkeypatch.setattr(memory, "workspace_bytes", lambda *_: GIB)

    def with_available(available, cap=10):
        found = DeviceMemory(10 * GIB, int(available * GIB), int(cap * GIB))
        monkeypatch.setattr(memory, "read_device_memory", lambda device: found)

    with_available(10)
    return with_available


def pool_gib(llm):
    return llm.kv_cache_tokens / 16 / 1024


def sized(params, **options):
    return tiny.engine(params, num_gpu_blocks_override=None, **options)


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_the_pool_takes_what_the_share_leaves(params, gpu, share):
    room = 10 * share - 1
    assert 0.98 * room < pool_gib(sized(params, gpu_memory_utilization=share)) <= room


def test_a_backend_that_started_capped_is_reported(params, gpu, caplog):
    gpu(7.5, cap=7.5)
    assert 6 < pool_gib(sized(params)) < 6.5
    assert "7.2 GiB is available" in caplog.text
    assert "capped at 75%" in caplog.text


def test_the_error_works_out_the_setting(params, gpu):
    with pytest.raises(ValueError, match=r"Raise gpu_memory_utilization to 0\.12"):
        sized(params, gpu_memory_utilization=0.101, max_model_len=512)
    assert sized(params, gpu_memory_utilization=0.12, max_model_len=512).max_model_len == 512
    with pytest.raises(ValueError, match="20000 pages does not fit"):
        tiny.engine(params, num_gpu_blocks_override=20000)


def test_a_rebuilt_pool_shrinks_to_what_is_free(params, gpu):
    llm = sized(params)
    expected = tiny.ids(tiny.run(tiny.engine(params), "go"))
    gpu(1.3 + 6.5 / 1024)
    assert tiny.ids(tiny.run(llm, "go")) == expected
    assert llm.max_model_len == llm.kv_cache_tokens == 96


def test_generate_takes_at_most_half_of_what_is_free(params, gpu):
    atom_jax.release()
    gpu(1.3 + 600 / 1024)
    atom_jax.generate(params, [[5] * 20] * 64, max_tokens=400, stop_token_ids=range(320))
    assert [engine.executor.num_pages for engine in functional._engines.values()] == [256]
    atom_jax.release()
    gpu(1.3 + 9.5 / 1024)
    with pytest.raises(ValueError, match="416 tokens, but the device has room for 144"):
        atom_jax.generate(params, [5], max_tokens=400)
    (output,) = atom_jax.generate(params, [5], max_tokens=None, ignore_eos=True)
    assert (len(output["token_ids"]), output["finish_reason"]) == (4 * 16 - 1, "length")


def test_a_pool_that_fragmentation_defeats_is_tried_smaller(params, gpu, monkeypatch, caplog):
    def runner(spec, num_pages, replica):
        if num_pages > 1700:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return Runner(spec, num_pages)

    monkeypatch.setattr(executor, "Runner", runner)
    assert 1500 < sized(params, gpu_memory_utilization=0.3).kv_cache_tokens / 16 <= 1700
    assert "fragmented" in caplog.text
