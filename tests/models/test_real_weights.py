"""Small models from the Hub give transformers' greedy tokens, however they are scheduled."""

import numpy as np
import pytest
import tiny

import atom_jax


@pytest.fixture(scope="module", params=[tiny.SMOLLM, tiny.GPT2, tiny.PYTHIA])
def model(request):
    yield atom_jax.load(request.param, use_tqdm=False), tiny.expected("real.json")[request.param]
    atom_jax.release()


def test_generate(model):
    params, cases = model
    # Pythia's logits pass 1,000, and transformers' own float32 is up to 7e-3 from its float64.
    tolerance = 1e-2 if params.config.model_type == "gpt_neox" else 1e-3
    prompts = [case["prompt"] for case in cases]
    outputs = atom_jax.generate(
        params, prompts, max_tokens=20, temperature=0, ignore_eos=True, logprobs=0
    )
    for output, case in zip(outputs, cases, strict=True):
        (completion,) = output.outputs
        assert output.prompt_token_ids == case["prompt_ids"]
        assert completion.token_ids == case["tokens"]
        assert str(output) == case["text"]
        logprobs = [
            entry[t].logprob for entry, t in zip(completion.logprobs, case["tokens"], strict=True)
        ]
        np.testing.assert_allclose(logprobs, case["logprobs"], atol=tolerance)


@pytest.mark.slow
def test_tiny_chunks_preemption_and_a_warm_cache(model, plans):
    params, cases = model
    llm = tiny.engine(params, max_num_batched_tokens=7, block_size=4, num_gpu_blocks_override=22)
    outputs = tiny.run(llm, [case["prompt"] for case in cases], max_tokens=20)
    assert tiny.ids(outputs) == [case["tokens"] for case in cases]
    assert any(plan.preempted for plan in plans)
    for _ in range(2):
        (output,) = tiny.run(llm, cases[1]["prompt"], max_tokens=20)
        assert output["token_ids"] == cases[1]["tokens"]
    assert output.num_cached_tokens == (len(cases[1]["prompt_ids"]) - 1) // 4 * 4
