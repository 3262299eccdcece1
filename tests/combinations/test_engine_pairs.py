"""Each pair of a model, an engine's features and a request's gives the reference's results.

Every engine has adapters and a tight pool, and is updated and put to sleep as it works.
"""

import dataclasses
import itertools

import expectations
import pairs
import pytest
import subjects
import tiny
from subjects import Ask, Subject

from atom_jax import BeamSearchParams, PoolingParams

ENGINE = [*pairs.MODELS, *pairs.PROPOSERS, *pairs.AXES]
ENGINE += ["steps", "fused", "quantised", "fp8", "processed"]
ALWAYS = {"enable_lora": True, "block_size": 4, "max_model_len": subjects.LONGEST}
ALWAYS["reasoning_config"] = {"reasoning_start_str": "ok", "reasoning_end_str": "!"}

HOOKS = ["capture", "steering", "processor", "embeds"]
MASKS = ["grammar", "bad_words", "budget"]
SAMPLER = ["frequency", "repetition", "logprobs", "prompt_logprobs"]
PLAIN = ["adapter", "n", "salt"]
# A step with hooks has no drafts, and one with masks is launched singly. Each batch drops a kind.
BATCHES = [
    [*pairs.cover(features), *((each,) for each in alone), ()]
    for features, alone in [
        (HOOKS + MASKS + SAMPLER + PLAIN, ["steering", "embeds"]),
        (MASKS + SAMPLER + PLAIN, MASKS),
        (SAMPLER + PLAIN, []),
        (PLAIN, ["adapter"]),
    ]
]
OTHER_CALLS = [(), ("adapter", "salt"), ("embeds", "adapter", "salt"), ("embeds",)]


def exercised(case):
    """Drafts take the place of several steps a launch, so those then meet only the proposer."""
    proposer = set(pairs.PROPOSERS).intersection(case)
    return {p for p in pairs.pairs_in(case) if not proposer or "steps" not in p or p & proposer}


def asks_of(subject, batch):
    """The requests, less what the model refuses. Their prompts share pages and open reasoning."""
    lengths = itertools.islice(itertools.cycle([3, 22, 9, 14]), len(batch))
    prompts = tiny.random_prompts(*lengths, shared=17)
    kept = [tuple(f for f in each if pairs.is_possible([f, *subject.case])) for each in batch]
    return [Ask(each, [*prompt, subjects.OPEN]) for each, prompt in zip(kept, prompts, strict=True)]


def arguments(subject, asks):
    """The `prompts` and the `lora_request` of a call."""
    prompts = [{"prompt_token_ids": ask.tokens} for ask in asks]
    for index, ask in enumerate(asks):
        if "embeds" in ask.features:
            _, activations = expectations.read(subject, (), ask.tokens)
            prompts[index] = {"prompt_embeds": activations["embed", 0]}
        if "salt" in ask.features:
            prompts[index]["cache_salt"] = str(ask)
    adapters = [subject.adapter if "adapter" in ask.features else None for ask in asks]
    return {"prompts": prompts, "lora_request": adapters, "use_tqdm": False}


def start(subject, make):
    """An engine whose pool holds one and a half of the longest requests, and stale pages."""
    options, weights = ALWAYS | subject.engine_options(), subject.params.weights
    with make(subject.params, num_gpu_blocks_override=4096, **options) as roomy:
        spec = roomy._engine.executor.spec
    # Each sequence of a hybrid needs a whole state, however short it is.
    pages = (3 * spec.num_pages_for(subjects.LONGEST) + spec.cache.state_pages) // 2
    embed = weights["embed"] | {"tokens": -weights["embed"]["tokens"]}
    stale = dataclasses.replace(subject.params, weights=weights | {"embed": embed})
    llm = make(stale, num_gpu_blocks_override=pages, **options)
    tiny.run(llm, [ask.tokens for ask in asks_of(subject, [(), ()])], max_tokens=1)
    llm.update_params(subject.params)
    return llm


def interrupt(llm, subject, monkeypatch):
    """Every so many steps, give the engine its weights again, or put it to sleep."""
    step, count = llm._step, itertools.count(1)

    def interrupted():
        if (number := next(count) % 62) == 31:
            llm.update_params(subject.params)
        elif number == 0:
            llm.sleep()
        return step()

    monkeypatch.setattr(llm, "_step", interrupted)


def check_a_cache_hit(llm, subject):
    """Both run before the reference does, whose own engine would free this one's idle pool."""
    (ask,) = asks_of(subject, [()])
    first, again = (tiny.run(llm, [ask.tokens], max_tokens=subjects.GENERATED)[0] for _ in range(2))
    assert not first.num_cached_tokens and again.num_cached_tokens
    for output in (first, again):
        expectations.check_completion(subject, ask, output, output.outputs[0])


def check_batch(llm, subject, batch):
    asks = asks_of(subject, batch)
    each = [ask.sampling(subject) for ask in asks]
    outputs = llm.generate(sampling_params=each, **arguments(subject, asks))
    for ask, options, output in zip(asks, each, outputs, strict=True):
        assert len(output.outputs) == options.n
        assert "salt" not in ask.features or not output.num_cached_tokens
        for completion in output.outputs:
            expectations.check_completion(subject, ask, output, completion)
    return outputs


def check_other_calls(llm, subject):
    asks = asks_of(subject, OTHER_CALLS)
    given = arguments(subject, asks)
    beams = llm.beam_search(params=BeamSearchParams(2, 2, ignore_eos=True), **given)
    embeddings = llm.embed(pooling_params=PoolingParams(normalize=False), **given)
    for ask, beam, embedding in zip(asks, beams, embeddings, strict=True):
        expectations.check_beams(subject, ask, beam)
        expectations.check_embedding(subject, ask, embedding)


CASES = pairs.cover(ENGINE, exercised)


@pytest.mark.parametrize("case", pairs.as_parameters(CASES, in_ci=[("dense", "ngram")]))
def test_an_engine(case, folder_of, fused, plans, monkeypatch):
    subject = Subject(case, folder_of)
    with start(subject, fused if "fused" in case else tiny.engine) as llm:
        check_a_cache_hit(llm, subject)
        interrupt(llm, subject, monkeypatch)
        outputs = [out for batch in BATCHES for out in check_batch(llm, subject, batch)]
        check_other_calls(llm, subject)
        assert tiny.is_idle(llm._engine)

    # Each feature has had something to do.
    assert any(plan.preempted for plan in plans)
    drafts = [output.metrics.speculation for output in outputs if output.metrics.speculation]
    assert bool(drafts) == any(proposer in case for proposer in pairs.PROPOSERS)
    assert "ngram" not in case or any(each.num_accepted_tokens for each in drafts)
    assert "steps" not in case or drafts or any(plan.steps > 1 for plan in plans)
