"""The sampler's options, through the engine."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax import SamplingParams
from atom_jax.requests import Request
from atom_jax.sampling import penalties


def numpy_greedy(params, prompt, options):
    """The documented order, on logits from the cache-free pass."""
    tokens, output = np.zeros((1, 64), int), []
    for position in range(len(prompt), len(prompt) + options.max_tokens):
        tokens[0, :position] = prompt + output
        x = np.array(atom_jax.forward(params, tokens)[0, position - 1], np.float64)
        x[len(tiny.PIECES) :] = -np.inf
        if options.allowed_token_ids:
            x[np.setdiff1d(range(len(x)), options.allowed_token_ids)] = -np.inf
        for token, bias in (options.logit_bias or {}).items():
            x[token] += bias
        for token in set(prompt + output):
            x[token] *= options.repetition_penalty ** -np.sign(x[token])
        for token, count in collections.Counter(output).items():
            x[token] -= count * options.frequency_penalty + options.presence_penalty
        output.append(int(x.argmax()))
    return output


@pytest.mark.parametrize("pages", [64, 6], ids=["roomy", "preempting"])
def test_penalties_and_biases(params, pages):
    few = {"allowed_token_ids": list(range(10, 16))}
    variants = [
        {"repetition_penalty": 3.0, **few},
        {"frequency_penalty": 1.5, **few},
        {"presence_penalty": 2.0, "logit_bias": {11: 2.5, 200: 50}, **few},
        {},
        {"frequency_penalty": -0.5, "presence_penalty": -1, "repetition_penalty": 1.3},
        {"logit_bias": {"7": 9.0}, "frequency_penalty": 2},
    ]
    each = [SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, **v) for v in variants]
    prompts = [[10, 12, *prompt] for prompt in tiny.random_prompts(3, 9, 30, 5, 12, 1)]
    outputs = tiny.engine(params, num_gpu_blocks_override=pages).generate(prompts, each)
    assert tiny.ids(outputs) == [numpy_greedy(params, *r) for r in zip(prompts, each, strict=True)]


def test_n_samples_differ_repeat_and_share_the_prompt(llm, plans):
    (prompt,) = tiny.random_prompts(100)
    (first,), (again,) = (tiny.run(llm, prompt, n=4, seed=1, temperature=1) for _ in range(2))
    assert len({tuple(sample.token_ids) for sample in first.outputs}) == 4
    assert [sample.index for sample in first.outputs] == [0, 1, 2, 3]
    assert again.outputs == first.outputs
    prefilled = sum(len(chunk.tokens) for plan in plans for chunk in plan.chunks)
    assert prefilled == 96 + 8 * 4  # each sample owns its last, partial page


def test_seeds(params, llm):
    low, high, negative = (
        tiny.ids(tiny.run(llm, [[9]], seed=seed, temperature=1)) for seed in (5, 5 + 2**32, -5)
    )
    assert low != high != negative != low
    engines = [tiny.engine(params, seed=seed) for seed in (0, 0, 1)]
    a, b, c = (tiny.ids(tiny.run(engine, [[9], [9]], temperature=1)) for engine in engines)
    assert a[0] != a[1]
    assert a == b != c


def test_batching_preemption_and_running_ahead_do_not_change_a_draw(params, plans):
    prompts = tiny.random_prompts(4, 20, 9, 14, shared=17)
    fields = {"seed": 3, "temperature": 1.2, "top_p": 0.9, "top_k": 30, "max_tokens": 40}
    serial = tiny.engine(params, async_scheduling=False)
    expected = [tiny.ids(tiny.run(serial, prompt, **fields))[0] for prompt in prompts]
    cramped = tiny.engine(params, num_gpu_blocks_override=6)
    assert tiny.ids(tiny.run(cramped, prompts, **fields)) == expected
    assert any(plan.preempted for plan in plans)


def test_logprobs_are_the_models_own(params, llm):
    (prompt,) = tiny.random_prompts(40)
    fields = {"temperature": 3, "top_k": 50, "presence_penalty": 2, "seed": 0}
    (completion,) = tiny.run(llm, prompt, max_tokens=24, logprobs=3, **fields)[0].outputs
    logits = atom_jax.forward(params, np.array([prompt + completion.token_ids]))[0, 39:-1]
    total = 0
    for row, token, entry in zip(
        np.asarray(jax.nn.log_softmax(logits)),
        completion.token_ids,
        completion.logprobs,
        strict=True,
    ):
        order = np.argsort(-row).tolist()
        assert set(entry) == {token, *order[:3]}
        for other, found in entry.items():
            assert found.logprob == pytest.approx(row[other], abs=1e-4)
            assert found.rank == order.index(other) + 1
        total += row[token]
    assert completion.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_prompt_logprobs_when_cached_chunked_or_sliced(params, llm):
    (prompt,) = tiny.random_prompts(300)
    logprobs = np.asarray(jax.nn.log_softmax(atom_jax.forward(params, np.array([prompt]))[0]))
    for engine in (llm, llm, tiny.engine(params, max_num_batched_tokens=512)):
        _, output = tiny.run(engine, [[4], prompt], prompt_logprobs=0, n=2)
        assert output.prompt_logprobs[0] is None
        found = [e[t].logprob for e, t in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
        np.testing.assert_allclose(found, logprobs[range(299), prompt[1:]], atol=1e-4)


@pytest.mark.parametrize("start", [0, 15, 16, 70, 98, 99])
def test_prompt_logprobs_from_a_position_on_use_the_cache_before_it(params, llm, start):
    (prompt,) = tiny.random_prompts(100)
    logprobs = np.asarray(jax.nn.log_softmax(atom_jax.forward(params, np.array([prompt]))[0]))
    for cached in (0, start // 16 * 16):
        (output,) = tiny.run(llm, [prompt], prompt_logprobs=0, prompt_logprob_start=start)
        assert output.num_cached_tokens == cached
        assert output.prompt_logprobs[: start + 1] == [None] * (start + 1)
        scored = prompt[start + 1 :]
        entries = zip(output.prompt_logprobs[start + 1 :], scored, strict=True)
        found = [entry[token].logprob for entry, token in entries]
        np.testing.assert_allclose(found, logprobs[np.arange(start, 99), scored], atol=1e-4)


def test_a_prompt_logprob_start_that_cannot_apply_is_refused(llm):
    with pytest.raises(ValueError, match="needs prompt_logprobs"):
        SamplingParams(prompt_logprob_start=1)
    with pytest.raises(ValueError, match="3 tokens, so prompt_logprob_start=3 lies past its end"):
        tiny.run(llm, [[5, 6, 7]], prompt_logprobs=0, prompt_logprob_start=3)


def test_float16_at_any_temperature(folder):
    llm = tiny.engine(atom_jax.load(folder, dtype="float16"))
    each = [SamplingParams(temperature=t, logprobs=0, ignore_eos=True) for t in (0, 3e-5, 1)]
    greedy, cold, warm = (output.outputs[0] for output in llm.generate([[5, 6, 7]] * 3, each))
    assert greedy.token_ids == cold.token_ids != warm.token_ids
    assert np.isfinite([c.cumulative_logprob for c in (greedy, cold, warm)]).all()


def test_logits_that_are_not_finite_end_that_request_alone(params, llm, caplog):
    weights = jax.tree.map(np.array, params.weights)
    weights["embed"]["tokens"][251] = np.inf
    broken = tiny.engine(dataclasses.replace(params, weights=weights))
    good, bad = tiny.run(broken, [[5, 6, 7], [5, 251, 7]], allowed_token_ids=range(250))
    assert (bad["finish_reason"], bad["token_ids"], bad.text) == ("error", [], "")
    assert "bfloat16" in bad["stop_reason"]
    assert "not finite" in caplog.text
    assert good.outputs == tiny.run(llm, [5, 6, 7], allowed_token_ids=range(250))[0].outputs


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"min_p": 0.9}], ids=str)
def test_ids_that_pad_the_output_layer_are_never_sampled(params, fields):
    llm = tiny.engine(tiny.scripted(params, ["ok", tiny.VOCAB - 1]))
    (output,) = tiny.run(llm, [tiny.ID["ok"]], max_tokens=1, n=8, **{"temperature": 1} | fields)
    assert all(sample.token_ids[0] < len(tiny.PIECES) for sample in output.outputs)
    assert {sample.finish_reason for sample in output.outputs} == {"length"}


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 2},
        {"n": 0},
        {"seed": 0.5},
        {"max_tokens": -1},
        {"min_tokens": 17},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"logprobs": True},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": {-1: 1}},
        {"allowed_token_ids": []},
        {"stop": [""]},
        {"stop": [13]},
        {"stop_token_ids": 13},
        {"ignore_eos": "no"},
        {"detokenize": False, "stop": "x"},
    ],
    ids=str,
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises((ValueError, TypeError), match=next(iter(fields))):
        SamplingParams(**fields)


def test_a_penalty_state_of_many_entries_replaces_only_its_own_slots():
    vocab, long = 20_000, tuple(range(0, 18_000, 2))
    options = SamplingParams(allowed_token_ids=range(9000), logit_bias={8999: 2, 9000: 5})
    request = Request(0, long, 1, frozenset({4}), sampling=options)
    newcomers = [(2, request, (*long, 4, 4, 7)), (0, Request(1, (3,), 1), (3,))]
    tables = penalties.PenaltyState(
        np.full((3, vocab), 9, np.int32), np.ones((3, vocab), np.float32)
    )
    batches = list(penalties.pack_entries(newcomers, 3, vocab))
    for packed in batches:
        tables = penalties.enter(tables, packed)

    marks, bias = np.zeros((3, vocab)), np.zeros((3, vocab))
    marks[0, 3], marks[1], marks[2, long], bias[1] = 2, 9, 2, 1
    marks[2, [4, 7]] += [1 + 2 * 4, 4]
    bias[2, 8999], bias[2, 9000:] = 2, -np.inf
    assert len(batches) == 2
    np.testing.assert_array_equal(tables.marks, marks)
    np.testing.assert_array_equal(tables.bias, bias)
