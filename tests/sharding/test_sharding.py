"""Every strategy on virtual CPU devices, against one device."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
import tiny
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import save_file
from tiny import slow

import atom_jax
from atom_jax import SamplingParams, StructuredOutputsParams, scheduler
from atom_jax.checkpoints.files import ModelFiles
from atom_jax.checkpoints.shards import read_shard
from atom_jax.checkpoints.tensors import StoredTensors
from atom_jax.distributed.routing import Router
from atom_jax.requests import Request
from atom_jax.runner import Executor
from benchmarks import pipeline

# Prompts take several steps, and the pool is too small for a full batch.
TIGHT = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 20}
PROMPTS = tiny.random_prompts(3, 30, 11, 9, 14, 2, 21, 5, shared=13)
EACH = [SamplingParams(max_tokens=20 + n, temperature=n % 2, seed=n) for n in range(8)]
TWO_AXES = {**atom_jax.RULES["megatron"], "embed": "fsdp", "tokens": ("fsdp", "tensor")}


@pytest.fixture(scope="module")
def alone(awkward):
    with tiny.engine(awkward, **TIGHT) as llm:
        yield llm


@pytest.mark.parametrize(
    "strategy",
    [
        {"tensor_parallel_size": 4},
        {"tensor_parallel_size": 4, "rules": "sequence-parallel"},
        slow({"tensor_parallel_size": 4, "rules": "weight-gathered"}),
        slow({"pipeline_parallel_size": 2, "pipeline_layers": [1, 2]}),
        slow({"pipeline_parallel_size": 3, "async_scheduling": False}),
        slow({"data_parallel_size": 2}),
        slow({"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "block_size": 2}),
        slow({"mesh": {"fsdp": 2, "tensor": 4}, "rules": TWO_AXES}),
        slow({"data_parallel_size": 2, "pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_same_tokens_under_chunking_caching_and_preemption(awkward, alone, fused, strategy):
    llm = fused(awkward, **TIGHT | strategy)
    assert tiny.ids(llm.generate(PROMPTS, EACH)) == tiny.ids(alone.generate(PROMPTS, EACH))
    engine = llm._engine
    assert engine.outputs.totals["preempted"]
    assert engine.outputs.totals["cached"]
    assert all(replica.state.last_ticket for replica in engine.scheduler.replicas)
    assert tiny.is_idle(engine)


@pytest.mark.slow
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_every_sampling_stage_on_a_mesh_compiles_nothing_after_the_warm_up(
    awkward, alone, fused, as_on_a_gpu
):
    grammar = StructuredOutputsParams(regex="[a-f]{9}")
    each = [
        SamplingParams(seed=1, prompt_logprobs=1, logprobs=2, frequency_penalty=1),
        SamplingParams(seed=2, prompt_logprobs=0, logprobs=0, structured_outputs=grammar, n=2),
    ]
    expected = alone.generate(PROMPTS[:2], each)
    mesh = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "rules": "sequence-parallel"}
    options = TIGHT | mesh | {"enforce_eager": False, "max_num_seqs": 2}
    llm = (fused if as_on_a_gpu else tiny.engine)(awkward, **options)
    with tiny.compilations() as compiled:
        outputs = llm.generate(PROMPTS[:2], each)
    assert not compiled
    for ours, theirs in zip(outputs, expected, strict=True):
        assert [s.token_ids for s in ours.outputs] == [s.token_ids for s in theirs.outputs]
        np.testing.assert_allclose(tiny.scores(ours), tiny.scores(theirs), atol=1e-3)


@pytest.mark.slow
def test_smollm2_at_tensor_size_3():
    params = atom_jax.load(tiny.SMOLLM, tensor_parallel_size=3, use_tqdm=False)
    cases = tiny.expected("real.json")[tiny.SMOLLM]
    outputs = tiny.run(tiny.engine(params), [case["prompt"] for case in cases], max_tokens=20)
    assert tiny.ids(outputs) == [case["tokens"] for case in cases]


@pytest.mark.slow
def test_a_deep_model_on_every_virtual_device_does_not_deadlock(folder):
    sizes = {"num_hidden_layers": 80, "num_attention_heads": 8, "hidden_size": 256}
    params = tiny.load(folder, load_format="dummy", hf_overrides=sizes, tensor_parallel_size=8)
    (output,) = tiny.run(tiny.engine(params, max_num_batched_tokens=16), [5] * 64, max_tokens=1)
    assert output["finish_reason"] == "length"


def test_gpt2_on_a_users_explicit_mesh_gives_transformers_logits(tmp_path):
    mesh, rules = jax.make_mesh((3,), ("model",)), dict.fromkeys(("kv_heads", "heads"), "model")
    rules |= {"vocab": "model", "embed": "model", "tokens": "model"}
    params = tiny.load(tiny.write_checkpoint(tmp_path, "gpt2"), mesh=mesh, rules=rules)
    (ids, positions), logits = tiny.prompt_of("gpt2"), tiny.expected_logits("gpt2")
    np.testing.assert_allclose(
        atom_jax.forward(params, np.array([ids]))[0, positions], logits, atol=2e-3
    )
    prompts = [ids[: at + 1] for at in positions[:2]]
    outputs = atom_jax.generate(params, prompts, max_tokens=1, temperature=0)
    atom_jax.release()
    assert tiny.ids(outputs) == logits[:2].argmax(1, keepdims=True).tolist()


def test_megatron_costs_two_all_reduces_a_layer_and_gathers_only_the_logits(awkward, fused):
    hlo = tiny.compiled_step(fused(awkward, **TIGHT, tensor_parallel_size=4))
    kinds = (
        "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    found = re.findall(rf"= (\S+?)(?:{{.*}})? ({kinds})(?:-start)?\(", hlo)
    assert len(found) == len(re.findall(rf" ({kinds})(?:-start)?\(", hlo))
    lookup_and_layers = [("f32[16,48]", "all-reduce")] * (1 + 2 * 3)
    assert sorted(found) == [*lookup_and_layers, ("f32[4,352]", "all-gather")]


def fullest_device(tree):
    held = {}
    for shard in (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values())


@pytest.mark.parametrize(
    "strategy",
    [
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 8},
        {"tensor_parallel_size": 4, "rules": "weight-gathered"},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_bytes_on_a_device_fall_as_one_over_n(folder, strategy):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 128}
    params = tiny.load(folder, load_format="dummy", hf_overrides=sizes)
    held = []
    for options in ({}, strategy):
        llm = tiny.engine(params, **options)
        (runner,) = llm._engine.executor.runners
        pools = [stage.state.kv_cache for stage in runner.stages]
        held.append(np.array([fullest_device(llm.params), fullest_device(pools)]))
    np.testing.assert_allclose(held[0] / held[1], len(llm.params.layout.devices), rtol=0.03)


def test_a_device_reads_only_its_slice_of_the_file(tmp_path):
    save_file({"w": np.ones((8192, 1024), np.float32)}, tmp_path / "model.safetensors")
    view = StoredTensors(ModelFiles(tmp_path), lambda name: name).view("w")
    sharding = NamedSharding(jax.make_mesh((4,), ("tensor",)), PartitionSpec("tensor"))
    wanted = jax.ShapeDtypeStruct(view.shape, "bfloat16", sharding=sharding)
    part = read_shard([view], wanted, np.s_[2048:4096, :])
    assert part.astype(float).sum() == 2048 * 1024
    with open("/proc/self/smaps") as maps:
        touched = re.search(rf"(?s){tmp_path}/model.*?Rss:\s+(\d+)", maps.read())
    assert 0.25 <= int(touched[1]) * 1024 / view.nbytes < 0.4


def test_weights_move_between_layouts_unchanged(awkward):
    plain, loaded = tiny.load(awkward), tiny.load(awkward, tensor_parallel_size=4)
    assert (loaded.config.kv_copies, loaded.config.vocab_padding) == (2, 29)
    moved = atom_jax.shard(plain, tensor_parallel_size=4)
    staged = atom_jax.shard(moved, pipeline_parallel_size=3, data_parallel_size=2)
    back = atom_jax.shard(staged, tensor_parallel_size=1)
    dummy = [tiny.load(awkward, load_format="dummy", tensor_parallel_size=n) for n in (1, 4)]
    dummy[0] = atom_jax.shard(dummy[0], tensor_parallel_size=4)
    for pair in [(moved, loaded), (back, plain), dummy]:
        jax.tree.map(np.testing.assert_array_equal, *pair)
    with pytest.raises(ValueError, match="without stages"):
        atom_jax.forward(staged, np.array([[1]]))

    again = atom_jax.shard(loaded, rules="sequence-parallel")
    update = jax.jit(lambda params: jax.tree.map(lambda x: x * 2, params))
    assert [update(params).layout for params in (loaded, again)] == [loaded.layout, again.layout]
    assert atom_jax.shard(again).layout == again.layout != loaded.layout
    by_hand = jax.device_put(plain, NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec()))
    assert atom_jax.shard(by_hand).layout.replicas == 2
    assert atom_jax.shard(jax.device_put(loaded, jax.devices()[1])).config == plain.config


@pytest.mark.slow
def test_training_with_copied_kv_heads_is_training_the_model(awkward):
    tokens, adam = np.array(PROMPTS[1:2]), optax.adam(1e-2, eps=1e-12)

    def loss(params):
        logits = atom_jax.forward(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def train(params):
        updates, _ = adam.update(jax.grad(loss)(params), adam.init(params))
        return optax.apply_updates(params, updates)

    plain, split = (train(tiny.load(awkward, tensor_parallel_size=n)) for n in (1, 4))
    keys_values = np.asarray(split.weights["layers"][0]["attention"]["qkv"]["kernel"])[:, -2:]
    np.testing.assert_array_equal(keys_values[::2], keys_values[1::2])
    np.testing.assert_allclose(loss(split), loss(plain), rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, r"attention heads \(8\). The sizes that work are 1, 2, 4, 8"),
        ({"pipeline_parallel_size": 4}, "work are 1 to 3"),
        ({"pipeline_parallel_size": 2, "pipeline_layers": [2, 2]}, r"as \[2, 1\] does"),
        ({"pipeline_layers": "12"}, "must be a list of positive integers"),
        ({"data_parallel_size": 9}, "needs 9 devices, but JAX has 8.*JAX_NUM_CPU_DEVICES=9"),
        ({"tensor_parallel_size": 0}, "positive integer"),
        ({"tensor_parallel_size": 2, "mesh": {"tensor": 2}}, "either a mesh or"),
        ({"mesh": [2]}, "dict of positive sizes"),
        ({"mesh": {"model": 2}}, "No rule splits this model over the mesh axis 'model'"),
        ({"rules": "fsdp"}, "choose megatron, sequence-parallel, weight-gathered"),
        ({"rules": {"head": "tensor"}}, "nearest known one is 'heads'"),
        ({"rules": {"mlp": "model"}}, "put 'mlp' on 'model'"),
        ({"mesh": {"x": 2}, "rules": {"layers": "x", "mlp": "x"}}, "no other rule uses"),
        ({"nnodes": 2}, "node_rank"),
        ({"nnodes": 2, "node_rank": 2}, "below nnodes"),
        ({"coordinator_address": "nowhere"}, "HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(awkward, tmp_path, options, message):
    (tmp_path / "config.json").write_text((awkward / "config.json").read_text())
    with pytest.raises((ValueError, TypeError), match=message):
        atom_jax.LLM(tmp_path, **options)


@pytest.mark.slow
def test_a_trace_shows_two_stages_at_work_at_once(folder, fused):
    # A CPU runs a very small program on the calling thread.
    sizes = {"hidden_size": 1536, "intermediate_size": 4096}
    params = tiny.load(folder, load_format="dummy", hf_overrides=sizes, pipeline_parallel_size=2)
    stages = pipeline.trace(fused(params, max_num_batched_tokens=4), sequences=4, steps=8)
    assert pipeline.overlap(stages) > 0
    assert pipeline.overlap([stages[0], stages[1] + stages[0].max()]) == 0
    pipeline.draw(stages).draw_without_rendering()


@pytest.mark.slow
def test_an_interrupt_on_a_mesh_loses_nothing(awkward, alone, fused, monkeypatch):
    llm = fused(awkward, **TIGHT, pipeline_parallel_size=2, pipeline_layers=[1, 2])
    llm.add_request("kept", PROMPTS[1], EACH[1])
    for _ in range(5):
        llm.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("atom_jax.runner.pipeline.Feedback.send_finished", lambda *_, **__: 1 / 0)
        llm.generate(PROMPTS, EACH)
    (*_, last) = (output for _ in range(40) for output in llm.step())
    assert tiny.ids([last]) == tiny.ids(alone.generate(PROMPTS[1], EACH[1]))


@pytest.mark.slow
def test_a_replica_decodes_on_while_another_is_in_a_long_prefill(params, llm, plans, monkeypatch):
    prompts, greedy = tiny.random_prompts(2, 90), SamplingParams(temperature=0, max_tokens=12)
    expected = tiny.ids(llm.generate(prompts, greedy, use_tqdm=False))
    replicated, finished = tiny.engine(params, data_parallel_size=2), {}
    monkeypatch.setattr(Executor, "has_ended", lambda _, step: False)  # a very slow device
    plans.clear()
    for name, prompt in enumerate(prompts):
        replicated.add_request(str(name), prompt, greedy)
    while replicated.has_unfinished_requests():
        finished |= {each.request_id: each for each in replicated.step() if each.finished}
    assert list(finished) == ["0", "1"]
    assert tiny.ids(finished.values()) == expected
    assert [plan.replica for plan in plans[:14]] == [0, 1, *[0] * 11, 1]


def test_routing_weighs_load_and_cached_prefixes():
    empty = scheduler.new_state(scheduler.SchedulerConfig(num_pages=999))

    def route(prompts, states=(empty, empty)):
        router = Router(2)
        found = [router.assign(Request(i, tuple(p), 50), states) for i, p in enumerate(prompts)]
        assert [router.release(i) for i in range(len(found))] == found
        assert router.load == [0, 0]
        assert not any(router._expected)
        return found

    assert route(tiny.random_prompts(900, 100, 100, 100, 800, 10)) == [0, 1, 1, 1, 1, 0]
    a, b = (tiny.random_prompts(*[9] * 200, shared=800, seed=seed) for seed in (1, 2))
    assert route([a[0], b[0], b[1], b[2], a[1]]) == [0, 1, 1, 1, 0]
    assert 90 < sum(route(a)) <= 100  # one prefix does not keep the other replica idle

    state, plan = scheduler.schedule(scheduler.add(empty, Request(0, tuple(a[0]), 1)))
    cached, _ = scheduler.commit(state, plan, [7])
    assert route(a[1:2], (empty, cached)) == [1]
    uncaching = dataclasses.replace(empty.config, enable_prefix_caching=False)
    assert route(a[:2], [scheduler.new_state(uncaching)] * 2) == [0, 1]
