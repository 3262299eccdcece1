"""Expert parallelism by all-to-all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.sharding import AxisType, PartitionSpec

import atom_jax
from atom_jax.models.dispatch import by_all_to_all

DEVICES, TOKENS, EXPERTS, CHOICES = 4, 96, 8, 2
GAINS = np.linspace(1, 2, EXPERTS, dtype=np.float32)  # expert `e` multiplies by `GAINS[e]`


def on_each_device(x, shares, chosen):
    def own_experts(x, shares, chosen):
        assert len(x) < TOKENS  # fewer than an all-gather would bring
        is_ours = chosen // (EXPERTS // DEVICES) == jax.lax.axis_index("tensor")
        return x * jnp.where(is_ours, shares * jnp.asarray(GAINS)[chosen], 0).sum(1, keepdims=True)

    return by_all_to_all(own_experts, x, shares, chosen, EXPERTS // DEVICES, ("tensor",))


def test_no_token_is_dropped_however_unevenly_they_choose():
    mesh, rows = jax.make_mesh((DEVICES,), ("tensor",), (AxisType.Auto,)), PartitionSpec("tensor")
    specs = {"in_specs": rows, "out_specs": rows, "check_vma": False}
    run = jax.jit(jax.shard_map(on_each_device, mesh=mesh, **specs))
    rng = np.random.default_rng(0)
    for skew in (0, 0.2, 1, 100):
        scores = rng.normal(size=(TOKENS, EXPERTS)) + skew * np.arange(EXPERTS)
        chosen = scores.argsort(1)[:, -CHOICES:]
        x, shares = rng.normal(size=(TOKENS, 3)), rng.random((TOKENS, CHOICES))
        x[rng.integers(TOKENS)] = np.nan  # which must stay in its own row
        expected = x * (shares * GAINS[chosen]).sum(1, keepdims=True)
        np.testing.assert_allclose(run(x, shares, chosen), expected, rtol=1e-5)


TWO_AXES = {
    "mesh": {"expert": 2, "tensor": 2},
    "rules": {**atom_jax.RULES["megatron"], "experts": "expert", "dispatch": "expert"}
    | {"tokens": ("expert", "tensor")},
}
NAMED = {"tensor_parallel_size": 4, "rules": "all-to-all"}


@pytest.mark.slow
def test_it_gives_transformers_tokens_with_each_expert_split_as_well(tmp_path):
    name = "gpt-oss"
    params = tiny.load(tiny.write_checkpoint(tmp_path, name), **TWO_AXES)
    llm = tiny.engine(params, max_num_batched_tokens=32, num_gpu_blocks_override=64)
    outputs = tiny.run(llm, [tiny.prompt_of(name)[0][:70]], max_tokens=20)
    assert tiny.ids(outputs) == [tiny.expected()["greedy"][name]]


def test_it_needs_the_tokens_and_the_experts_split(tmp_path):
    rules = {**atom_jax.RULES["megatron"], "experts": "tensor", "dispatch": "tensor"}
    with pytest.raises(ValueError, match="'tokens' must be split"):
        tiny.load(tiny.write_checkpoint(tmp_path, "gpt-oss"), tensor_parallel_size=2, rules=rules)


@pytest.mark.slow
def test_the_planner_finds_its_collectives(tmp_path):
    plan = atom_jax.plan(tiny.write_checkpoint(tmp_path, "gpt-oss"), **NAMED, context=64)
    in_experts = {one.kind for one in plan.stages[0].collectives if one.part == "experts"}
    assert plan.rules == "all-to-all"
    assert in_experts == {"all-to-all", "all-reduce"}  # the second agrees on the rounds
