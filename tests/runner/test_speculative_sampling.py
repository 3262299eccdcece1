"""Each method of speculation samples the target's distribution, and is greedy as it is."""

import itertools
import json

import jax
import numpy as np
import pytest
import tiny
from scipy import stats

import atom_jax
from atom_jax import SamplingParams

VOCAB, LENGTH, SAMPLES, TEMPERATURE = 4, 4, 2000, 1.5
PROMPT = [0, 1, 3, 2, 3, 0, 0, 1, 2, 2, 1, 3, 1]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With four tokens, any drafter is often right and often wrong."""
    tensors = tiny.tensors_of("llama")
    tensors |= {name: x[:VOCAB] for name, x in tensors.items() if len(x) == tiny.VOCAB}
    path = tmp_path_factory.mktemp("four")
    return tiny.load(tiny.write_checkpoint(path, "llama", tensors, vocab_size=VOCAB))


def drafting(method, target, folder):
    if method == "ngram":
        return {"method": method, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    if method == "draft_model":
        return {"model": jax.tree.map(lambda weight: 0.8 * weight, target)}
    config = tiny.CONFIGS["llama"] | {"vocab_size": VOCAB, "num_hidden_layers": 1}
    config |= {"mask_token_id": 0, "target_layer_ids": [0, 1]}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": atom_jax.load_drafter(folder, target, method=method, load_format="dummy")}


def exact_chances(target):
    """Of every completion, from the pass without a cache."""
    completions = np.array(list(itertools.product(range(VOCAB), repeat=LENGTH)))
    tokens = np.hstack([np.tile(PROMPT, (len(completions), 1)), completions])
    logits = atom_jax.forward(target, tokens)[:, len(PROMPT) - 1 : -1] / TEMPERATURE
    logprobs = np.take_along_axis(np.float64(jax.nn.log_softmax(logits)), completions[..., None], 2)
    return np.exp(logprobs.sum((1, 2)))


def p_value(outputs, chances):
    drawn = np.array(tiny.ids(outputs)) @ VOCAB ** np.arange(LENGTH)[::-1]
    counts, expected = np.bincount(drawn, minlength=len(chances)), chances * len(drawn)
    rare = expected < 5
    observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    return stats.chisquare(observed, expected * observed.sum() / expected.sum()).pvalue


def sample(target, **config):
    config |= {"num_speculative_tokens": 2, "enable_adaptive_verification": False}
    sizes = {"max_num_seqs": 40, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 128}
    options = SamplingParams(max_tokens=LENGTH, temperature=TEMPERATURE, ignore_eos=True)
    with tiny.engine(target, speculative_config=config, **sizes) as llm:
        return llm.generate([PROMPT] * SAMPLES, options, use_tqdm=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "dflash"])
def test_completions_have_the_targets_distribution(target, tmp_path, method):
    outputs = sample(target, **drafting(method, target, tmp_path))
    assert p_value(outputs, exact_chances(target)) > 0.01
    rates = [out.metrics.speculation.acceptance_rate for out in outputs if out.metrics.speculation]
    assert len(rates) > 0.9 * SAMPLES
    assert 0.05 < np.mean(rates) < 0.95


@pytest.mark.slow
def test_forced_acceptance_fails_that_test_and_warns(target, tmp_path, caplog):
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
    outputs = sample(target, **drafting("ngram", target, tmp_path), **forced)
    assert p_value(outputs, exact_chances(target)) < 1e-6
    assert "for timing only" in caplog.text


@pytest.mark.slow
def test_smollm2_135m_drafts_for_360m_and_changes_no_greedy_token():
    cases = tiny.expected("real.json")[tiny.SMOLLM_360M]
    config = {"model": tiny.SMOLLM, "num_speculative_tokens": 3}
    config["enable_adaptive_verification"] = False
    with tiny.engine(
        tiny.SMOLLM_360M, speculative_config=config, max_num_batched_tokens=128
    ) as llm:
        outputs = tiny.run(llm, [case["prompt"] for case in cases], max_tokens=20)
    assert tiny.ids(outputs) == [case["tokens"] for case in cases]  # transformers'
    assert np.mean([output.metrics.speculation.acceptance_length for output in outputs]) > 2


@pytest.mark.slow
def test_ngrams_speed_up_copying_and_change_no_greedy_token():
    (case,) = tiny.expected("real.json")["copying"]
    params = atom_jax.load(tiny.SMOLLM, use_tqdm=False)
    config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2}
    config["prompt_lookup_max"] = 4
    (output,) = atom_jax.generate(
        params, case["prompt"], speculative_config=config, max_tokens=20, temperature=0
    )
    atom_jax.release()
    assert output.outputs[0].token_ids == case["tokens"]  # transformers'
    assert output.metrics.speculation.acceptance_length > 3
