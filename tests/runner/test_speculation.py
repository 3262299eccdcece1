"""Speculative decoding changes no token, whatever the drafts are and whatever is asked for."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import tiny
from oracle import ALWAYS, oracle

import atom_jax
from atom_jax import SamplingParams
from atom_jax.runner import inputs
from atom_jax.runner.speculation import step
from atom_jax.runner.speculation.history import NGram
from atom_jax.sampling.metadata import blank_metadata

PROMPTS = tiny.random_prompts(5, 40, 9, 3, 14, shared=18)


@pytest.fixture(scope="module")
def near(params):
    """A draft model that often agrees with `params`, and often does not."""
    rng = np.random.RandomState(0)
    return jax.tree.map(lambda w: w * (1 + 0.05 * rng.randn(*w.shape).astype("f4")), params)


def generate(llm, each, prompts=PROMPTS):
    return llm.generate(prompts, each, use_tqdm=False)


def assert_same(outputs, expected):
    for output, reference in zip(outputs, expected, strict=True):
        for ours, theirs in zip(output.outputs, reference.outputs, strict=True):
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            assert (ours.finish_reason, ours.stop_reason) == (
                theirs.finish_reason,
                theirs.stop_reason,
            )
            for mine, other in zip(ours.logprobs or [], theirs.logprobs or [], strict=True):
                values = {token: entry.logprob for token, entry in other.items()}
                assert {t: e.logprob for t, e in mine.items()} == pytest.approx(values, abs=1e-4)


def rates(outputs):
    return [output.metrics.speculation.acceptance_rate for output in outputs]


def sampled(**fields):
    return SamplingParams(**{"max_tokens": 24, "ignore_eos": True, "seed": 1} | fields)


VARIED = [
    sampled(temperature=0, logprobs=2),
    sampled(temperature=0.9, top_p=0.9, n=2),
    sampled(temperature=0, frequency_penalty=1.5, repetition_penalty=1.3, logprobs=0),
    sampled(temperature=0.7, presence_penalty=2, allowed_token_ids=list(range(60, 72))),
    sampled(allowed_token_ids=[2, 70, 71], ignore_eos=False, min_tokens=9),
]


def test_any_options_give_the_same_output_with_drafts(params, llm):
    expected = generate(llm, VARIED)
    with tiny.engine(params, speculative_config=oracle(expected)) as speculating:
        outputs = generate(speculating, VARIED)
        assert tiny.is_idle(speculating._engine)
    assert_same(outputs, expected)
    assert all(0.2 < rate < 1 for rate in rates(outputs))


def test_a_stop_among_the_drafts_ends_the_output_there(params, llm):
    (whole,) = generate(llm, sampled(allowed_token_ids=tiny.byte_ids("abcdefgh")), PROMPTS[:1])
    sample, options = whole.outputs[0], sampled(allowed_token_ids=tiny.byte_ids("abcdefgh"))
    each = [dataclasses.replace(options, stop=[sample.text[at : at + 3]]) for at in range(3, 8)]
    each += [
        dataclasses.replace(options, stop_token_ids=[token]) for token in sample.token_ids[2:6]
    ]
    each += [dataclasses.replace(options, max_tokens=count) for count in range(1, 8)]
    prompts = PROMPTS[:1] * len(each)
    with tiny.engine(params, speculative_config=oracle([whole], wrong=0)) as speculating:
        assert_same(generate(speculating, each, prompts), generate(llm, each, prompts))


def test_a_grammar_holds_for_every_draft(params, llm):
    pattern = "([a-d]{3}[0-4]!){4}"
    grammar = atom_jax.StructuredOutputsParams(regex=pattern)
    each = [sampled(structured_outputs=grammar, ignore_eos=False, seed=seed) for seed in range(4)]
    expected = generate(llm, [*each, sampled()])
    with tiny.engine(params, speculative_config=oracle(expected)) as speculating:
        outputs = generate(speculating, [*each, sampled()])
    assert_same(outputs, expected)
    assert all(re.fullmatch(pattern, output.text) for output in outputs[:4])
    assert min(rates(outputs)) > 0.2


@pytest.mark.slow
def test_a_draft_model_through_preemption_and_a_shared_prefix(params, near, llm, plans):
    each = sampled(max_tokens=40, temperature=0.8)
    config = {"model": near, **ALWAYS}
    with tiny.engine(params, speculative_config=config, num_gpu_blocks_override=10) as speculating:
        outputs = generate(speculating, each)
    assert any(plan.preempted for plan in plans)
    assert_same(outputs, generate(llm, each))
    assert all(0.1 < rate < 1 for rate in rates(outputs))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_accepts_all_of_its_own_drafts(params, temperature):
    """Only if its keys are right after prefix hits, steps without drafts and reused pages."""
    config = {"model": params, **ALWAYS}
    with tiny.engine(params, speculative_config=config, num_gpu_blocks_override=10) as speculating:
        for prompts in (PROMPTS, tiny.random_prompts(20, 7, 33, seed=1), PROMPTS):
            each = [sampled(temperature=temperature, max_tokens=9 + 6 * i) for i in range(5)]
            assert set(rates(generate(speculating, each[: len(prompts)], prompts))) == {1}


@pytest.mark.slow
def test_a_gpus_step_is_one_launch(params, near, llm, fused):
    speculating = fused(speculative_config={"model": near, **ALWAYS})
    assert_same(generate(speculating, VARIED), generate(llm, VARIED))


@pytest.mark.slow
def test_tensor_and_data_parallel(params, near, llm):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    with tiny.engine(params, speculative_config={"model": near, **ALWAYS}, **sizes) as speculating:
        outputs = generate(speculating, VARIED)
    assert_same(outputs, generate(llm, VARIED))
    assert np.mean(rates(outputs)) > 0.1


def plain_lookup(tokens, shortest, longest, count):
    """What follows the latest earlier place of the longest suffix that has one."""
    for size in range(longest, shortest - 1, -1):
        for start in range(len(tokens) - size - 1, -1, -1):
            if tokens[start : start + size] == tokens[-size:]:
                return (tokens[start + size :] * count)[:count]
    return [-1] * count


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 5)])
def test_ngram_lookup_is_what_a_plain_search_finds(shortest, longest):
    rng = np.random.default_rng(0)
    texts, lengths = rng.integers(3, size=(300, 24)), rng.integers(1, 25, 300)
    texts[np.arange(24) >= lengths[:, None]] = -1
    guess = jax.vmap(NGram(shortest, longest, 4).guess, (None, 0, 0))
    for text, length, drafts in zip(texts, lengths, guess(None, texts, lengths), strict=True):
        assert drafts.tolist() == plain_lookup(text[:length].tolist(), shortest, longest, 4)


def test_steps_with_hooks_get_no_drafts_and_others_go_on_after_them(params, llm, plans):
    each = [sampled(max_tokens=6, capture={"residual": 0}), sampled()]
    expected = generate(llm, each, PROMPTS[:2])
    with tiny.engine(params, speculative_config=oracle(expected, wrong=0)) as speculating:
        outputs = generate(speculating, each, PROMPTS[:2])
    assert_same(outputs, expected)
    assert outputs[0].metrics.speculation is None
    assert outputs[1].metrics.speculation.acceptance_rate == 1


@pytest.mark.slow
def test_windows_an_fp8_cache_and_several_steps_a_launch(tmp_path, plans):
    model = tiny.load(tiny.write_checkpoint(tmp_path, "gemma2"))
    prompts, each = [[5, 9, 3] * 9, [7, 4]], sampled(max_tokens=60, temperature=0.3)
    options = {"kv_cache_dtype": "fp8", "block_size": 4, "num_scheduler_steps": 3}
    expected = generate(tiny.engine(model, kv_cache_dtype="fp8", block_size=4), each, prompts)
    config = oracle(expected, wrong=0.9) | {"enable_adaptive_verification": True}
    plans.clear()
    outputs = generate(tiny.engine(model, speculative_config=config, **options), each, prompts)
    assert_same(outputs, expected)
    assert (
        {plan.steps > 1 for plan in plans} == {plan.drafts > 0 for plan in plans} == {True, False}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": "ngram"}, "must be a dict"),
        ({"speculative_config": {"method": "ngram"}}, "needs num_speculative_tokens"),
        ({"speculative_config": {"methd": "ngram"}}, "method"),
        ({"method": "medusa", "num_speculative_tokens": 2}, "ngram, draft_model"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 99}, "at most 31"),
        ({"method": "ngram", "speculative_config": {}}, "either speculative_config or"),
        ({"speculative_config": {"proposer": lambda tokens, _: tokens, **ALWAYS}}, "3 token ids"),
        ({"speculative_config": {"model": "ngram", "revision": "a", **ALWAYS}}, "does not apply"),
        (
            {"speculative_config": {"model": "ngram", "synthetic_acceptance_length": 2, **ALWAYS}},
            "go together",
        ),
        (
            {"method": "ngram", "num_speculative_tokens": 2, "pipeline_parallel_size": 2},
            "pipeline cannot speculate",
        ),
    ],
)
def test_a_wrong_config_is_refused_with_its_remedy(params, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.engine(params, **options)


def test_each_device_ends_with_all_the_drafts_though_their_rows_were_split(params):
    """A drafter's layers split them on such a mesh, and the host reads one device's for masks."""
    config = {"method": "ngram", **ALWAYS}
    llm = tiny.engine(params, context_parallel_size=2, speculative_config=config)
    (runner,) = llm._engine.executor.runners
    (stage,), bucket = runner.stages, runner.spec.buckets.with_drafts[-1]
    packed = inputs.with_metadata(inputs.blank_step(bucket, 1), blank_metadata(bucket.rows, 4))
    by_row = jax.NamedSharding(stage.whole.mesh, jax.P("context"))
    drafts = jax.device_put(np.zeros((bucket.rows, bucket.drafts), np.int32), by_row)
    logits = np.zeros((bucket.tokens, tiny.VOCAB), np.float32)
    arrays = stage.state.hidden, logits, stage.state.lengths, stage.last_tokens, drafts, packed
    *_, verified = step._verify(llm.params.weights, *arrays, model=stage.model, bucket=bucket)
    assert verified.drafts.is_fully_replicated
