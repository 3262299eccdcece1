"""The grouped matmul against NumPy, and models with experts on meshes against transformers."""

import functools

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from tiny import slow

import atom_jax
from atom_jax.kernels.experts import experts
from atom_jax.kernels.experts.tiling import tile_pairs


@settings(max_examples=200)
@given(st.lists(st.integers(-2, 6), min_size=24, max_size=24), st.sampled_from([1, 4, 16]))
def test_every_pair_gets_one_row_of_its_experts_tiles(flat, rows):
    flat = np.array(flat)
    owners, pairs = map(np.asarray, jax.jit(tile_pairs, static_argnums=(1, 2))(flat[None], 5, rows))
    real = pairs < len(flat)
    assert sorted(pairs[real]) == np.flatnonzero((flat >= 0) & (flat < 5)).tolist()
    np.testing.assert_array_equal(flat[pairs[real]], owners[np.nonzero(real)[0]])
    assert (owners < 5).sum() == sum(-(-(flat == expert).sum() // rows) for expert in range(5))


@pytest.mark.parametrize("routing", ["even", "all to one"])
def test_only_chosen_experts_matter_and_no_token_is_dropped(routing):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(37, 1, 24)), rng.normal(size=(6, 2, 10, 24))
    chosen = rng.choice([-1, 0, 2, 5, 6], (37, 3)) if routing == "even" else np.full((37, 3), 2)
    kernel[[1, 3, 4]] = x[7] = np.nan
    gate, up = np.einsum("ti,tchoi->htco", x[:, 0], kernel[chosen % 6])
    expected = np.where(np.isin(chosen, [-1, 6])[..., None], 0, np.maximum(gate, 0) * up)
    run = jax.jit(functools.partial(experts, activation="relu", gated=True))
    np.testing.assert_allclose(run(x, kernel, chosen), expected, atol=1e-4)


TENSOR, EXPERT = {"tensor_parallel_size": 2}, {"enable_expert_parallel": True}
OWN_AXIS = {**atom_jax.RULES["sequence-parallel"], "experts": "expert"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("mixtral", TENSOR),
        slow("qwen3-moe-some-dense", TENSOR | EXPERT | {"pipeline_parallel_size": 2}),
        slow("mixtral", TENSOR | EXPERT | {"rules": "weight-gathered"}),
        slow("qwen3-moe", {"mesh": {"expert": 3, "tensor": 2}, "rules": OWN_AXIS}),
        slow("falcon-one-kv-head", TENSOR | {"rules": "sequence-parallel"}),
        slow("falcon-alibi", TENSOR),
        slow("opt-post-norm-narrow", TENSOR | {"rules": "weight-gathered"}),
        slow("stablelm-parallel-head-norms", {"tensor_parallel_size": 4}),
    ],
    ids=str,
)
def test_a_family_on_a_mesh_matches_transformers(name, strategy, tmp_path, fused):
    params = tiny.load(tiny.write_checkpoint(tmp_path, name), **strategy)
    jax.tree.map(
        np.testing.assert_array_equal, params, atom_jax.shard(tiny.load(tmp_path), **strategy)
    )
    (ids, positions), llm = tiny.prompt_of(name), fused(params, max_num_batched_tokens=16)
    (scored,) = tiny.run(llm, [ids], max_tokens=0, prompt_logprobs=0)
    exact = log_softmax(tiny.expected_logits(name), axis=-1)[range(12), np.take(ids, positions + 1)]
    np.testing.assert_allclose(np.take(tiny.scores(scored), positions), exact, atol=1e-3)
    assert tiny.ids(tiny.run(llm, [ids[:70]], max_tokens=20)) == [tiny.expected()["greedy"][name]]


def test_expert_parallel_gives_each_device_whole_experts(tmp_path, folder):
    def shard_shape(params):
        kernel = params.weights["layers"][0]["experts"]["down"]["kernel"]
        return kernel.addressable_shards[0].data.shape

    split = tiny.load(tiny.write_checkpoint(tmp_path, "mixtral"), **TENSOR)
    whole = atom_jax.shard(split, **EXPERT)
    assert [shard_shape(split), shard_shape(whole)] == [(4, 48, 40), (2, 48, 80)]
    assert atom_jax.shard(whole).layout == whole.layout
    assert atom_jax.shard(whole, enable_expert_parallel=False).layout == split.layout

    with pytest.raises(ValueError, match="has no experts"):
        tiny.load(folder, **TENSOR, **EXPERT)
    with pytest.raises(ValueError, match="Set tensor_parallel_size"):
        tiny.load(tmp_path, data_parallel_size=2, **EXPERT)
    with pytest.raises(ValueError, match=r"experts \(3\)"):
        tiny.load(tmp_path, hf_overrides={"num_local_experts": 3}, **TENSOR, **EXPERT)


@pytest.mark.slow
def test_gradients_reach_the_router_and_only_the_chosen_experts(tmp_path):
    params = tiny.load(tiny.write_checkpoint(tmp_path, "qwen3-moe"))
    gradient = jax.grad(lambda params: atom_jax.forward(params, np.array([[5]])).sum())(params)
    layer = gradient.weights["layers"][0]["experts"]
    assert np.any(layer["router"]["kernel"])
    assert np.any(layer["up"]["kernel"], axis=(1, 2, 3)).sum() == 3


@pytest.mark.slow
def test_the_planner_counts_each_kind_of_layer(tmp_path):
    tiny.write_checkpoint(tmp_path, "qwen3-moe-some-dense")
    found = atom_jax.plan(tmp_path, **TENSOR, **EXPERT, batch=16)
    (stage,) = found.stages
    sums = {c.part: c.times for c in stage.collectives if c.kind == "all-reduce"}
    assert sums == {"embed": 1, "attention": 4, "mlp": 3, "experts": 1}
    assert found.rules == "megatron + experts"
