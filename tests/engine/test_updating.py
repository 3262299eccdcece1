"""`update_params`, against an engine that was started with the new weights."""

import asyncio
import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax import SamplingParams, WeightsDonatedError

PROMPTS = tiny.random_prompts(3, 30, 11, shared=20)
GREEDY = SamplingParams(temperature=0, ignore_eos=True, max_tokens=24)


def changed(params):
    return jax.tree.map(lambda weight: jnp.asarray(np.roll(weight, 1, -1)), params)


def fresh(params, prompts=PROMPTS, **fields):
    with tiny.engine(params) as llm:
        return tiny.ids(tiny.run(llm, prompts, **fields))


def addresses(tree):
    return [
        s.data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) for s in x.addressable_shards
    ]


def donate(params):
    return jax.jit(lambda p: jax.tree.map(jnp.copy, p), donate_argnums=0)(params)


def test_new_weights_need_no_compilation_nor_pool_and_find_no_old_prefix(params, fused):
    llm, new = fused(enforce_eager=False), changed(params)
    before, runners = tiny.ids(tiny.run(llm, PROMPTS)), list(llm._engine.executor.runners)
    with tiny.compilations() as compiled:
        llm.update_params(new)
        after = tiny.run(llm, PROMPTS)
    assert not compiled
    assert llm._engine.executor.runners == runners
    assert after[0].num_cached_tokens == 0 < after[1].num_cached_tokens
    assert before != tiny.ids(after) == fresh(new)
    assert addresses(llm.params) == addresses(new)


@pytest.mark.parametrize(
    ("trainer", "engine"),
    [
        ({}, {"tensor_parallel_size": 4}),
        ({"tensor_parallel_size": 4}, {}),
        tiny.slow(
            {"tensor_parallel_size": 4}, {"pipeline_parallel_size": 2, "data_parallel_size": 2}
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_weights_are_resharded(awkward, trainer, engine):
    new = changed(atom_jax.load(awkward, use_tqdm=False))
    llm, sharded = tiny.engine(awkward, **engine), atom_jax.shard(new, **trainer)
    held = jax.tree.map(lambda x: (x.shape, x.sharding), llm.params.weights)
    llm.update_params(sharded, copy=True)
    assert not {*addresses(sharded)} & {*addresses(llm.params)}
    assert jax.tree.map(lambda x: (x.shape, x.sharding), llm.params.weights) == held
    assert tiny.ids(tiny.run(llm, PROMPTS[0])) == fresh(new, PROMPTS[0])


def test_float32_weights_are_cast_for_a_bfloat16_engine(params):
    llm, new = tiny.engine(params, dtype="bfloat16"), changed(params)
    llm.update_params(new)
    for ours, given in zip(*map(jax.tree.leaves, (llm.params, new)), strict=True):
        assert ours.dtype == jnp.bfloat16
        np.testing.assert_array_equal(ours, given.astype(jnp.bfloat16))


@pytest.mark.parametrize(("keywords", "recompute"), [({}, True), ({"recompute": False}, False)])
def test_running_requests_go_on_with_the_new_weights(params, llm, keywords, recompute):
    new, (prompt,) = changed(params), tiny.random_prompts(20)
    llm.add_request("a", prompt, GREEDY)
    for _ in range(6):
        llm.step()
    llm.update_params(new, **keywords)
    (early,) = tiny.ids([llm._added.by_id["a"].output()])
    while llm.has_unfinished_requests():
        last = llm.step()
    (tokens,) = tiny.ids(last)
    (again,) = tiny.run(llm, [prompt + tokens])  # before another engine takes this one's pool
    assert early == fresh(params, [prompt], max_tokens=len(early))[0]
    assert tokens != fresh(params, [prompt], max_tokens=24)[0]
    (restarted,) = fresh(new, [prompt + early], max_tokens=24 - len(early))
    assert (tokens == early + restarted) == recompute

    # Its pages may be shared only if the new weights wrote all of them.
    assert again.num_cached_tokens == (32 if recompute else 0)
    assert tiny.ids([again]) == fresh(new, [prompt + tokens])
    assert tiny.is_idle(llm._engine)


def test_a_wrong_tree_is_refused_with_its_path(params, llm, tmp_path):
    def edited(edit):
        weights = jax.tree.map(lambda x: x, params.weights)
        edit(weights["layers"][1]["mlp"])
        return dataclasses.replace(params, weights=weights)

    cases = {
        r"\['layers'\]\[1\]\['mlp'\]\['down'\]": edited(lambda mlp: mlp.pop("down")),
        r"\[1\]\['mlp'\]\['up'\]\['kernel'\].*\(3, 3\)": edited(
            lambda mlp: mlp["up"].update(kernel=jnp.ones((3, 3)))
        ),
        r"\['kernel'\] is int8.*engine's is plain": atom_jax.quantize(params, "int8"),
        r"\['embed'\]\['tokens'\].*\(48, 48\)": tiny.load(tiny.write_checkpoint(tmp_path, "qwen3")),
        "config.rope": tiny.load(tiny.write_checkpoint(tmp_path / "b", "llama", rope_theta=5.0)),
        "Expected the Params": params.weights,
    }
    for message, wrong in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            llm.update_params(wrong)
    assert tiny.ids(tiny.run(llm, PROMPTS)) == fresh(params)


@pytest.mark.parametrize("eager", [True, False])
def test_donated_weights_are_reported_and_the_engine_recovers(params, fused, eager):
    llm, new = fused(enforce_eager=eager), changed(params)
    llm.update_params(new)
    trained = donate(new)
    with pytest.raises(WeightsDonatedError, match=r"donated.*copy=True"):
        tiny.run(llm, PROMPTS)
    with pytest.raises(ValueError, match="donated"):
        llm.update_params(new)
    llm.update_params(trained, copy=True)
    expected = fresh(donate(trained))
    assert tiny.ids(tiny.run(llm, PROMPTS)) == expected


def test_the_async_engine_updates_under_a_stream_and_survives_donation(params):
    engine, new = atom_jax.AsyncLLMEngine(params, **tiny.SIZES), changed(params)
    expected = fresh(new, PROMPTS[:1], max_tokens=24)

    async def tokens():
        return tiny.ids([output async for output in engine.generate(PROMPTS[0], GREEDY)][-1:])

    async def main():
        stream = engine.generate(PROMPTS[0], SamplingParams(max_tokens=400, ignore_eos=True))
        await anext(stream)
        await engine.update_params(new)
        assert await tokens() == expected
        assert len([output async for output in stream][-1]["token_ids"]) == 400
        assert inspect.signature(engine.update_params).parameters["recompute"].default is True
        trained = donate(new)
        with pytest.raises(WeightsDonatedError, match="donated"):
            await tokens()
        await engine.update_params(trained)
        assert await tokens() == expected

    asyncio.run(main())
    engine.shutdown()
