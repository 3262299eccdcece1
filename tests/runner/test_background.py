"""How `generate` gets a GPU's programs: when they are needed, in the background, or from a file."""

import dataclasses
import threading

import jax
import pytest
import tiny

import atom_jax
from atom_jax.engine import functional
from atom_jax.models import layers
from atom_jax.runner import buckets, warmup
from atom_jax.runner.background import BackgroundCompiler
from atom_jax.runner.runner import Runner


def background_work():
    return [thread for thread in threading.enumerate() if thread.name == "atom_jax-background"]


@pytest.fixture
def as_on_a_gpu(monkeypatch, tmp_path, no_compile_cache):
    """With few buckets, and a store of its own."""
    plain, sizes = functional.runner_spec, {"max_num_seqs": 2, "max_num_batched_tokens": 16}
    monkeypatch.setattr(
        functional, "runner_spec", lambda *a: dataclasses.replace(plain(*a), fused=True, **sizes)
    )
    monkeypatch.setattr(buckets, "_DECODE_ROWS", ())
    monkeypatch.setattr(functional, "_compilers", {})
    monkeypatch.setattr("atom_jax.runner.store.folder", lambda: tmp_path)
    yield
    atom_jax.release()
    for thread in background_work():
        thread.join()


@pytest.fixture
def go_ahead(as_on_a_gpu, monkeypatch):
    """An event that background work waits for. Otherwise how far it gets during a job is a race."""
    event, wait = threading.Event(), BackgroundCompiler._wait_for_turn
    monkeypatch.setattr(
        BackgroundCompiler, "_wait_for_turn", lambda self: (event.wait(), wait(self))
    )
    yield event
    atom_jax.release()
    event.set()


def let_background_work_end(go_ahead):
    go_ahead.set()
    tiny.wait_until(lambda: not background_work())
    go_ahead.clear()


def as_in_a_new_process():
    functional._compilers.clear()
    jax.clear_caches()


def steps_lowered(params, prompts, expected, **fields):
    with tiny.compilations() as lowered:
        outputs = atom_jax.generate(params, prompts, temperature=0, ignore_eos=True, **fields)
    assert tiny.ids(outputs) == expected
    return [name for name in lowered if "_step" in name or "sample" in name or "logprobs" in name]


@pytest.mark.slow
def test_later_jobs_and_later_processes_compile_nothing(params, llm, go_ahead, tmp_path):
    few, many = [[5]], tiny.random_prompts(40, 3, 300)
    fields = {"logprobs": 1, "presence_penalty": 1}
    expected_few, expected_many = (
        tiny.ids(tiny.run(llm, few)),
        tiny.ids(tiny.run(llm, many, **fields)),
    )

    # A process that ends at once leaves what it had compiled by then.
    assert steps_lowered(params, few, expected_few)
    atom_jax.release()
    let_background_work_end(go_ahead)
    assert [path.stem.endswith("unfinished") for path in tmp_path.iterdir()] == [True]
    as_in_a_new_process()
    assert steps_lowered(params, few, expected_few) == []

    let_background_work_end(go_ahead)
    assert steps_lowered(params, many, expected_many, **fields) == []
    as_in_a_new_process()
    assert steps_lowered(params, many, expected_many, **fields) == []
    assert background_work() == []

    # Weights of another form have programs of their own.
    go_ahead.set()
    packed = atom_jax.quantize(params, "int8")
    assert steps_lowered(packed, few, tiny.ids(tiny.run(tiny.engine(packed), few)))


@pytest.mark.slow
def test_an_edit_between_calls_reaches_no_stored_program(params, llm, go_ahead, monkeypatch):
    few, many = [[5]], tiny.random_prompts(40)
    expected_few, expected_many = tiny.ids(tiny.run(llm, few)), tiny.ids(tiny.run(llm, many))
    steps_lowered(params, few, expected_few)
    with monkeypatch.context() as edit:
        edit.setattr(layers.MLP, "__call__", lambda self, x, *_, **__: x)
        let_background_work_end(go_ahead)
    go_ahead.set()
    assert steps_lowered(params, many, expected_many)


@pytest.mark.slow
def test_the_buckets_that_a_job_meets_are_compiled_before_smaller_ones(
    params, as_on_a_gpu, monkeypatch
):
    few = functional.runner_spec
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 512, "num_scheduler_steps": 4}
    monkeypatch.setattr(functional, "runner_spec", lambda *a: dataclasses.replace(few(*a), **sizes))
    monkeypatch.setattr(buckets, "_DECODE_ROWS", (1, 8, 32))
    met, in_background = [], []

    def only_note(_tracer, _weights, bucket, *_, **__):
        if threading.current_thread() in background_work():
            in_background.append(bucket)

    monkeypatch.setattr(warmup, "dummy_step", only_note)
    monkeypatch.setattr(Runner, "_meet", lambda _, bucket: met.append(bucket))
    prompts = tiny.random_prompts(*[28] * 24)
    atom_jax.generate(params, prompts, max_tokens=10, ignore_eos=True, use_tqdm=False)
    tiny.wait_until(lambda: not background_work())

    _first, *later = dict.fromkeys(bucket for bucket in met if bucket.rows >= len(prompts))
    assert len(later) >= 2
    assert set(later) <= set(in_background[:4])


def test_a_larger_job_compiles_nothing_again(params):
    def job(count, length):
        prompts = tiny.random_prompts(*[length] * count)
        atom_jax.generate(params, prompts, max_tokens=1, use_tqdm=False)

    job(1, 500)
    with tiny.compilations() as lowered:
        job(20, 511)  # the same bucket, and twenty times the pages
    assert not [name for name in lowered if "run_layer" in name]


def test_on_a_cpu_an_engine_compiles_only_what_it_runs(params):
    with tiny.compilations() as lowered:
        llm = atom_jax.LLM(params, num_gpu_blocks_override=37)
    assert not [name for name in lowered if "run_layer" in name]
    assert len(tiny.ids(tiny.run(llm, "go", max_tokens=3))[0]) == 3
