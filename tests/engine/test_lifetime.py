"""Interrupts, event loops, memory over an engine's life, and what gets compiled when."""

import asyncio
import gc
import os
import random
import subprocess
import sys

import jax
import pytest
import tiny
from interrupts import interrupt_at

import atom_jax
from atom_jax import SamplingParams, StructuredOutputsParams

BUSY = SamplingParams(max_tokens=4, seed=0, n=2, logprobs=1, frequency_penalty=1, stop="never")
PROMPTS = tiny.random_prompts(20, 3, shared=16)


def essence(outputs):
    return [
        (c.text, c.token_ids, len(c.logprobs), c.finish_reason) for o in outputs for c in o.outputs
    ]


def test_an_interrupt_anywhere_in_a_step_leaves_the_next_call_correct(llm):
    expected = essence(llm.generate(PROMPTS, BUSY, use_tqdm=False))
    with interrupt_at(None) as lines:
        llm.generate(PROMPTS, BUSY, use_tqdm=False)
    for line in random.Random(0).sample(range(1, lines[0]), 60):
        with pytest.raises(KeyboardInterrupt), interrupt_at(line):
            llm.generate(PROMPTS, BUSY, use_tqdm=False)
        assert not llm._engine.busy
        assert essence(llm.generate(PROMPTS, BUSY, use_tqdm=False)) == expected


@pytest.mark.slow
def test_requests_added_by_hand_survive_an_interrupt(llm):
    expected = essence(llm.generate(PROMPTS, BUSY, use_tqdm=False))

    def drive(line):
        last, interrupts = {}, 0
        llm.reset_prefix_cache()
        for name, prompt in zip("ab", PROMPTS, strict=True):
            llm.add_request(name, prompt, BUSY)
        with interrupt_at(line) as lines:
            while llm.has_unfinished_requests():
                try:
                    last |= {output.request_id: output for output in llm.step()}
                except KeyboardInterrupt:
                    interrupts += 1
        assert essence([last["a"], last["b"]]) == expected
        assert interrupts == (line is not None)
        return lines[0]

    for line in random.Random(0).sample(range(1, drive(None)), 200):
        drive(line)


def test_inside_event_loops(llm):
    async def call():
        return tiny.ids(tiny.run(llm, "go"))

    assert asyncio.run(call()) == asyncio.run(call()) == tiny.ids(tiny.run(llm, "go"))


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if not array.is_deleted())


@pytest.mark.parametrize("how", ["del", "close"])
def test_memory_returns_to_the_baseline(folder, how):
    tiny.run(tiny.engine(folder), "go", presence_penalty=1)
    atom_jax.release()
    gc.collect()
    baseline = live_bytes()
    for _ in range(3):
        llm = tiny.engine(folder)
        tiny.run(llm, "go", presence_penalty=1)
        assert live_bytes() > baseline
        if how == "close":
            llm.close()
            with pytest.raises(RuntimeError, match="closed"):
                llm.generate("go")
        else:
            del llm
        assert live_bytes() <= baseline


def test_an_idle_engine_gives_up_its_pool_and_a_busy_one_does_not(params):
    (prompt,) = tiny.random_prompts(40)
    idle = tiny.engine(params)
    busy = tiny.engine(params)
    expected = tiny.ids(tiny.run(idle, prompt))
    busy.add_request("a", prompt)
    pools = [llm._engine.executor.runners[0].stages[0].state.kv_cache[0] for llm in (idle, busy)]
    newcomer = tiny.engine(params)
    assert [pool.is_deleted() for pool in pools] == [True, False]
    assert tiny.ids(tiny.run(newcomer, prompt)) == tiny.ids(tiny.run(idle, prompt)) == expected


def test_nothing_compiles_after_warm_up(params):
    with tiny.compilations() as at_start:
        llm = tiny.engine(params, enforce_eager=False, num_gpu_blocks_override=61)
    variants = [
        {"temperature": 0},
        {"top_k": 4, "logprobs": 0},
        {"top_p": 0.5, "logprobs": 7, "prompt_logprobs": 2},
        {"presence_penalty": 1, "logit_bias": {4: 1}, "min_tokens": 2, "prompt_logprobs": 0},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z]{9}"), "logprobs": 1},
    ]
    with tiny.compilations() as later:
        for fields in variants:
            for lengths in ([1], [17, 2], [5, 70, 31], [9] * 7):
                llm.generate(tiny.random_prompts(*lengths), SamplingParams(**fields))
    assert at_start
    assert later == []


@pytest.mark.slow
def test_a_second_process_compiles_nothing(folder, tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(f"""
import collections, jax, atom_jax
jax.numpy.zeros(1) + 1  # a compilation before the cache is set up must not switch it off
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
params = atom_jax.load({str(folder)!r}, skip_tokenizer_init=True)
atom_jax.generate(params, [5], max_tokens=2, temperature=0)
print(events["cache_misses"], events["cache_hits"])
""")
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del env["JAX_COMPILATION_CACHE_DIR"]
    (misses, _), second = (
        subprocess.check_output([sys.executable, script], env=env, text=True).split() for _ in "12"
    )
    assert int(misses) > 0
    assert second == ["0", misses]
