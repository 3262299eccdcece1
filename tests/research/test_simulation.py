"""`simulate` against the real engine and against queueing theory; trace files; recordings."""

import asyncio
import gzip
import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import atom_jax
from atom_jax import SamplingParams, scheduler
from atom_jax.research import CostModel, Step, TraceRequest, read_trace
from benchmarks import simulation

LLAMA = tiny.ROOT / "benchmarks" / "configs" / "llama-3.1-8b"
TIGHT = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4}
TIGHT |= {"num_gpu_blocks_override": 20}
PROMPTS = [
    *tiny.random_prompts(3, 30, 11, shared=13),
    *tiny.random_prompts(9, 5, 2, seed=1, shared=9),
]
PROMPTS = PROMPTS[::2] + PROMPTS[1::2]
EACH = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (20, 9, 30, 25, 12, 28)]
COUNTS = ["decodes", "prefill_tokens", "running", "waiting", "preempted"]


def one_second(step):
    return 1.0


def shortest_uncached(request, num_cached_tokens):
    return len(request.prompt) - num_cached_tokens


def each_step(run):
    return np.repeat(run.steps[COUNTS], run.steps.steps).tolist()


@pytest.mark.parametrize("policy", [*scheduler.POLICIES, shortest_uncached])
def test_a_simulation_takes_the_steps_of_the_real_engine(params, policy):
    llm = tiny.engine(
        params, **TIGHT, scheduling_policy=policy, async_scheduling=False, reorder_offline=False
    )
    priorities = [3, 1, 2, 0, 1, -1] if policy == "priority" else None
    with atom_jax.record(llm) as recording:
        outputs = llm.generate(PROMPTS, EACH, use_tqdm=False, priority=priorities)
    real, trace = recording.run(), [r._replace(arrival=0) for r in recording.trace()]
    simulated = atom_jax.simulate(trace, policy, one_second, **TIGHT)
    assert each_step(simulated) == each_step(real)
    assert simulated.seconds == len(recording)
    assert simulated.preemptions == real.preemptions == llm._engine.outputs.totals["preempted"] > 0
    for run in (real, simulated):
        assert run.requests.cached_tokens.tolist() == [out.num_cached_tokens for out in outputs]
        assert run.requests.output_tokens.tolist() == [each.max_tokens for each in EACH]
    assert real.latencies("e2e") == pytest.approx([out.metrics.latency for out in outputs], abs=0.5)
    order = np.argsort(real.requests.admitted, kind="stable").tolist()
    assert (order == sorted(order)) == (policy == "fcfs")
    if priorities:
        assert np.all(np.diff(real.requests.admitted[np.argsort(priorities, kind="stable")]) >= 0)


def test_one_seat_is_the_queue_that_lindleys_recursion_describes():
    rng = np.random.default_rng(0)
    arrivals, lengths = rng.exponential(14, 200).cumsum(), rng.integers(1, 20, 200)
    trace = pd.DataFrame({"arrival": arrivals, "prompt": 5, "output_tokens": lengths})
    run = atom_jax.simulate(trace, "fcfs", one_second, max_num_seqs=1)
    waits = [0.0]
    for gap, service in zip(np.diff(arrivals), lengths, strict=False):
        waits.append(max(0, waits[-1] + service - gap))
    np.testing.assert_allclose(run.latencies("queue"), waits, atol=1e-9)
    np.testing.assert_allclose(run.latencies("e2e"), waits + lengths)
    assert run.summary()["ttft_p90"] == pytest.approx(np.percentile(waits, 90) + 1)
    assert run.percentile("tpot", 50) == pytest.approx(1)
    total = arrivals[-1] + waits[-1] + lengths[-1] - arrivals[0]
    assert run.tokens_per_second == pytest.approx(lengths.sum() / total)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from([*scheduler.POLICIES]))
def test_fast_forwarding_over_decode_steps_changes_nothing(rng, policy):
    size = rng.choice([1, 3, 16])
    options = {"block_size": size, "max_num_seqs": rng.randint(1, 6)}
    options |= {"num_gpu_blocks_override": rng.randint(120, 300) // size}
    options |= {"max_num_batched_tokens": rng.randint(4, 60)}
    trace = [
        (
            rng.uniform(0, 200),
            [rng.randrange(2)] * rng.randint(1, 30),
            rng.randint(0, 80),
            rng.randrange(3),
        )
        for _ in range(12)
    ]

    def simulate():
        seen = []
        run = atom_jax.simulate(trace, policy, lambda step: seen.append(step) or 1.0, **options)
        return seen, pd.DataFrame(run.requests), run

    seen, requests, run = simulate()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "uneventful_steps", lambda state: 0)
        plainly_seen, plain_requests, plain = simulate()
    assert seen == plainly_seen
    assert requests.equals(plain_requests)
    assert {*run.steps[["time", "used_tokens"]].tolist()} <= {
        *plain.steps[["time", "used_tokens"]].tolist()
    }


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from([*scheduler.POLICIES]))
@pytest.mark.slow
def test_lengths_alone_run_as_prompts_that_all_differ(rng, policy):
    options = {"block_size": 4, "num_gpu_blocks_override": rng.randint(25, 50)}
    options |= {"max_num_batched_tokens": rng.randint(4, 60)}
    lengths = [(rng.uniform(0, 300), rng.randint(1, 40), rng.randint(0, 60)) for _ in range(16)]
    spelled = [(at, [index] * n, output) for index, (at, n, output) in enumerate(lengths)]
    ours, plain = (atom_jax.simulate(t, policy, one_second, **options) for t in (lengths, spelled))
    assert each_step(ours) == each_step(plain)


def test_the_h100s_offline_time_is_predicted_within_a_tenth():
    (case,) = simulation.cases("h100-llama-3.1-8b", only="offline")
    assert case.simulate().seconds == pytest.approx(case.measured_s, rel=0.1)


def test_a_small_models_rollouts_which_wait_for_the_host_are_predicted_within_a_fifth():
    (case,) = simulation.cases("h100-qwen3-0.6b", only="rollouts")
    assert case.simulate().seconds == pytest.approx(case.measured_s, rel=0.2)


def test_a_full_prefix_cache_slows_a_small_models_prompts():
    trace, cost = [(0, 2048, 1)] * 20, CostModel(LLAMA.with_name("qwen2-0.5b"))
    small = {"max_num_batched_tokens": 2048, "num_gpu_blocks_override": 256}
    evicting = atom_jax.simulate(trace, "fcfs", cost, **small)
    plain = atom_jax.simulate(trace, "fcfs", cost, **small, enable_prefix_caching=False)
    assert evicting.seconds > 1.1 * plain.seconds


def test_the_cost_model_is_told_of_each_step():
    seen = []
    trace = [(0, 10, 3), (0.5, 6, 1)]
    atom_jax.simulate(trace, "fcfs", lambda step: seen.append(step) or 1, max_num_batched_tokens=8)
    assert seen == [Step(0, 0, ((0, 8),)), Step(0, 0, ((8, 2), (0, 6))), Step(1, 11), Step(1, 12)]
    atom_jax.simulate([(0, [7] * 40, 9)] * 3, "fcfs", lambda step: seen.append(step) or 1)
    assert seen[-8:] == [Step(3, 3 * length, (), 2 * 32) for length in range(41, 49)]


def test_the_cards_cost_model_agrees_with_the_planner():
    cost = CostModel(LLAMA)
    planned = atom_jax.plan(LLAMA, batch=64, context=1000)
    assert cost(Step(64, 64_000)) == pytest.approx(planned.step_seconds)
    run = atom_jax.simulate([(0, 200_000, 1), (0, 100, 5)], "fcfs", cost)
    assert run.kv_cache_tokens == planned.kv_cache_tokens
    assert "max_model_len is 131072" in run.refused[0]
    with pytest.raises(ValueError, match="no room for a pool"):
        atom_jax.simulate([], "fcfs", CostModel(LLAMA.with_name("llama-2-70b")))


def test_requests_that_cannot_run_are_refused_and_the_others_go_on(caplog):
    trace = [(2, 10, 5), (0, 60, 10), (1, 0, 3), (0, 64, 0)]
    run = atom_jax.simulate(trace, "fcfs", one_second, num_gpu_blocks_override=4)
    assert run.refused == {1: "It has 70 tokens, but the pool holds 64.", 2: "Its prompt is empty."}
    assert run.requests[["id", "output_tokens"]].tolist() == [(0, 5), (3, 0)]
    assert "2 requests were refused" in caplog.text
    assert "0 requests in 0.00 s" in repr(atom_jax.simulate([], "fcfs", one_second))


@pytest.mark.parametrize(
    ("trace", "policy", "cost", "options", "message"),
    [
        ([(0, 5)], "fcfs", one_second, {}, "Request 0 of the trace.*output_tokens"),
        ([(0, "text", 1)], "fcfs", one_second, {}, "a length or token ids"),
        ([(float("nan"), 5, 1)], "fcfs", one_second, {}, "number of seconds"),
        ([], "lifo", one_second, {}, "no scheduling policy 'lifo'"),
        ([], lambda: 0, one_second, {}, r"A policy takes \(request\)"),
        ([], "fcfs", 0.01, {}, "CostModel, or a function"),
        ([(0, 5, 1)], "fcfs", lambda step: None, {}, "must return seconds, but gave None"),
        ([], "fcfs", one_second, {"max_num_seq": 1}, "max_num_seqs"),
        ([], "priority", one_second, {"reorder_offline": True}, "itself an order"),
    ],
)
def test_bad_arguments_are_named(trace, policy, cost, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        atom_jax.simulate(trace, policy, cost, **options)


AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.7500000,4808,10
2023-11-17 00:00:00.001163+00:00,110,27
2023-11-17 00:00:02+00:00,7,1
"""
MOONCAKE = [
    {"timestamp": 500, "input_length": 1100, "output_length": 4, "hash_ids": [0, 1, 2]},
    {"timestamp": 9000, "input_length": 1300, "output_length": 2, "hash_ids": [0, 1, 3]},
    {"timestamp": 9000, "input_length": 600, "output_length": 2, "hash_ids": [0, 4]},
]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("plain.csv", AZURE.encode()),
        ("packed.csv.gz", gzip.compress(AZURE.encode())),
        (
            "excel.csv",
            f"Trace;;\n\n{AZURE};;\n".replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        ),
        ("wide.txt", AZURE.lower().replace(",", "\t").encode("utf-16")),
        (
            "images.csv",
            re.sub("(?m)^(.*?),", r"\1,0,", AZURE).replace("P,0", "P,NumImages").encode(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_azures_layout(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    expected = [
        TraceRequest(0, 4808, 10),
        TraceRequest(0.251163, 110, 27),
        TraceRequest(2.25, 7, 1),
    ]
    assert read_trace(tmp_path / name) == expected
    assert read_trace(tmp_path / name, limit=2) == expected[:2]


def test_mooncakes_layout_and_its_shared_blocks(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, MOONCAKE)))
    run = atom_jax.simulate(path, "fcfs", one_second)
    assert run.requests.arrival.tolist() == [0, 8.5, 8.5]
    assert run.requests.cached_tokens.tolist() == [0, 1024, 512]
    assert run.prefix_hit_rate == 1536 / 3000


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a,b\n1,2\n", "holds no request.*ContextTokens"),
        (AZURE.replace("4808", "4,808"), "line 2: it has 4 cells"),
        (AZURE.replace("4808", "4.808"), "line 2: ContextTokens must be a whole number"),
        (AZURE.replace(",27", ",-27"), "line 3: lengths must be whole and not negative"),
        (AZURE.replace("2023-11-16", "11/12/2023"), "line 2: TIMESTAMP must be like"),
        ('{"timestamp": 0, "input_length": 5}', "line 1 has no 'output_length'"),
        (json.dumps(MOONCAKE[0]) + '\n{"timest', "line 2: it must be one JSON object"),
        (json.dumps(MOONCAKE[0] | {"input_length": 48}), "3 blocks .* of 512 tokens"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, contents, message):
    (tmp_path / "trace").write_text(contents)
    with pytest.raises(ValueError, match=message):
        read_trace(tmp_path / "trace")


@pytest.mark.slow
def test_a_replay_gives_every_state_that_the_engine_had(params, fused):
    llm = fused(**TIGHT, num_scheduler_steps=3)
    live, schedule, seen = llm._engine.scheduler, llm._engine.scheduler.schedule, []

    def watch():
        for plan in (plans := schedule()):
            seen.append((len(recording) - 1, live.state, plan.steps))
        return plans

    for index, prompt in enumerate(PROMPTS[:2]):
        llm.add_request(f"before {index}", prompt, EACH[index])
    llm.step()
    live.schedule = watch
    with atom_jax.record(llm) as recording:
        for index in range(2, 6):
            llm.add_request(str(index), PROMPTS[index], EACH[index])
        for step in range(1000):
            if step == 9:
                llm.abort_request("2")
            if step == 14:
                llm.update_params(params, recompute=True)
            llm.step()
            if not llm.has_unfinished_requests():
                break
    steps = list(recording)
    assert {count for *_, count in seen} == {1, 3}
    assert len(steps) == len(recording) == len(seen)
    assert all(steps[number].state == state for number, state, _ in seen)
    assert recording.replay(-1).state == seen[-1][1] != recording[5].state == steps[5].state
    assert recording.run().requests.aborted.tolist() == [True, False, False, False]
    with pytest.raises(IndexError, match=f"{len(steps)} were recorded"):
        recording.replay(len(steps))
    tiny.run(llm, "go")
    assert len(recording) == len(steps)


def test_an_async_engine_is_recorded_and_heeds_priorities(params):
    engine = atom_jax.AsyncLLMEngine(
        params, **tiny.SIZES | {"max_num_seqs": 1}, scheduling_policy="priority"
    )

    async def finish(priority):
        return [output async for output in engine.generate("go", EACH[0], priority=priority)]

    async def main():
        blocker = engine.generate("go", SamplingParams(max_tokens=500, ignore_eos=True), "long")
        await anext(blocker)
        with atom_jax.record(engine) as recording:
            waiting = asyncio.gather(*map(finish, (5, -2, 1)))
            while len(recording.trace()) < 3:
                await asyncio.sleep(0)
            await engine.abort("long")
            await waiting
        return recording.run().requests

    requests = asyncio.run(main())
    engine.shutdown()
    assert requests.priority[np.argsort(requests.admitted)].tolist() == [-2, 1, 5]


def test_a_priority_needs_its_policy_and_a_replay_a_pure_one(params, llm):
    with pytest.raises(ValueError, match="scheduling_policy='priority'"):
        llm.generate("go", priority=1)
    rng = random.Random(0)
    shuffled = tiny.engine(params, scheduling_policy=lambda request: rng.random())
    with atom_jax.record(shuffled) as recording:
        tiny.run(shuffled, PROMPTS)
    with pytest.raises(RuntimeError, match="depend on its arguments alone"):
        recording.run()
