"""What a training loop needs of the engine: processed logprobs, rollouts as arrays, and sleep."""

import asyncio

import numpy as np
import pytest
import tiny
from scipy.special import log_softmax

import atom_jax
from atom_jax import SamplingParams

PROMPTS = tiny.random_prompts(20, 3)


def test_rollouts_are_scored_as_they_were_drawn(params):
    llm = tiny.engine(params, logprobs_mode="processed_logprobs")
    each = [
        SamplingParams(n=n, max_tokens=4 * n, temperature=0.6, logprobs=0, seed=1) for n in (3, 1)
    ]
    outputs = llm.generate(PROMPTS, each)
    packed, logprobs, groups = atom_jax.pack_rollouts(params, outputs)
    assert groups.tolist() == [0, 0, 0, 1]
    scores = atom_jax.score_packed(params, packed, temperature=0.6)
    np.testing.assert_allclose(scores.logprobs, logprobs, atol=1e-4)
    assert logprobs[scores.mask].all()
    assert atom_jax.pack_rollouts(params, llm.generate(PROMPTS)).logprobs is None

    # The reference logits, through a bias, the temperature and top-k.
    (ids, positions), logits = tiny.prompt_of("llama"), tiny.expected_logits("llama")[1].copy()
    logits[7] += 50
    options = SamplingParams(max_tokens=1, temperature=30, top_k=3, logit_bias={7: 50}, logprobs=4)
    ((entry,),) = (out["logprobs"] for out in llm.generate([ids[: positions[1] + 1]], options))
    best = np.argsort(-logits)[:3]
    np.testing.assert_allclose(
        [entry[t].logprob for t in best], log_softmax(logits[best] / 30), atol=1e-4
    )
    assert [each.logprob for token, each in entry.items() if token not in best] == [-np.inf]


def test_sleep_frees_the_pool_and_loses_no_request(params):
    llm, greedy = tiny.engine(params), SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    expected = tiny.ids(llm.generate(PROMPTS[:1], greedy))
    llm.add_request("a", PROMPTS[0], greedy)
    for _ in range(4):
        llm.step()
    pages = llm._engine.executor.runners[0].stages[0].state.kv_cache
    llm.sleep()
    assert all(each.is_deleted() for each in pages)
    llm.update_params(params)
    llm.wake_up(tags=["weights"])
    assert llm.is_sleeping()
    with tiny.compilations() as compiled:
        llm.wake_up()
    assert not compiled
    assert not llm.is_sleeping()
    while not (outputs := llm.step()) or not outputs[0].finished:
        pass
    assert tiny.ids(outputs) == expected
    with pytest.raises(ValueError, match="level=1"):
        llm.sleep(level=2)


def test_the_async_engine_sleeps_and_takes_an_adapter(params):
    async def main(engine):
        await engine.sleep()
        assert await engine.is_sleeping()
        await engine.wake_up()
        assert not await engine.is_sleeping()
        with pytest.raises(ValueError, match="enable_lora"):
            await anext(engine.generate(PROMPTS[0], lora_request=atom_jax.init_lora(params)))
        await engine.sleep()
        return [out async for out in engine.generate(PROMPTS[0], SamplingParams(temperature=0))][-1]

    engine = atom_jax.AsyncLLMEngine(params, **tiny.SIZES | {"enforce_eager": True})
    try:
        output = asyncio.run(main(engine))
    finally:
        engine.shutdown()
    assert tiny.ids([output]) == tiny.ids(
        tiny.engine(params).generate(PROMPTS[:1], SamplingParams(temperature=0))
    )
