"""`bad_words` and `thinking_token_budget`, alone and with grammars, drafts and several steps."""

import random

import numpy as np
import pytest
import tiny

from atom_jax import SamplingParams, StructuredOutputsParams
from atom_jax.text.chat_sampling import ChatSamplingParams
from atom_jax.text.markup import GEMMA_REASONING, HARMONY_REASONING, Markup, Phase
from atom_jax.text.token_rules import BadWords, ThinkingBudget, TokenRules, thinking_budget

TAGS = {"reasoning_start_str": "ok", "reasoning_end_str": "D.!"}
OPEN, CLOSE = tiny.ID["ok"], [tiny.ID["D."], tiny.ID["!"]]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
CYCLE = ["▁Rivers", "▁flow", "▁south", "▁go", "▁Rivers"]


def allowed(rules, output, size=320):
    mask = np.full(size // 32, -1, np.int32)
    rules.restrict(mask, rules.after(rules.start, output))
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


@pytest.mark.torch
def test_bad_words_are_those_of_transformers(folder, llm):
    import torch
    import transformers

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        llm.get_tokenizer(),
    )
    letters = [*tiny.byte_ids("abc"), tiny.ID["▁"], tiny.ID["▁go"], tiny.ID["▁flow"]]
    others = [token for token in range(model.config.vocab_size) if token not in letters]
    words, prompts = ["go", "flow flow", "a", "b", "cc", "flow c"], tiny.random_prompts(5, 9, 12)
    prompts = [[*prompt, 3] for prompt in prompts]  # transformers would read a word's start here
    banned = [tokenizer.encode(s + w, add_special_tokens=False) for w in words for s in ("", " ")]
    fields = {"max_tokens": 24, "allowed_token_ids": letters}
    found = tiny.ids(tiny.run(llm, prompts, bad_words=words, **fields))
    for prompt, ours in zip(prompts, found, strict=True):
        theirs = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=24,
            bad_words_ids=banned,
            suppress_tokens=others,
        )
        assert ours == theirs[0, len(prompt) :].tolist()
    assert found != tiny.ids(tiny.run(llm, prompts, bad_words=["go"], **fields))


def test_only_a_words_last_token_is_banned_and_only_in_the_output(params):
    rng, words = random.Random(0), ["go", "flow south", "flow flow Rivers"]
    go, flow, south, rivers = (tiny.ID["▁" + w] for w in ("go", "flow", "south", "Rivers"))
    rules = TokenRules(BadWords(words, params.tokenizer, 320), None, (flow, flow), ())
    for length in [0, 1, 2, 5] * 20:
        output = rng.choices([flow, south, 7], k=length)
        spelled = [go], [flow, south], [flow, flow, rivers]
        banned = {ids[-1] for ids in spelled if [*output, ids[-1]][-len(ids) :] == ids}
        assert set(range(320)) - allowed(rules, output) == banned


@pytest.mark.parametrize(
    ("prompt", "output", "forced"),
    [
        ((9,), [1, 9, 9], None),
        ((9,), [1, 9, 9, 9], 5),
        ((9,), [1, 9, 9, 9, 5], 5),
        ((9,), [1, 9, 9, 9, 5, 5], 2),
        ((9,), [1, 9, 9, 9, 5, 5, 2, 9, 9, 9], None),
        ((9,), [1, 9, 2, 9, 9, 9], None),  # the model closed it
        ((9,), [1, 9, 1, 9], 5),  # opening it again buys nothing
        ((9,), [9, 9, 9, 9], None),
        ((1, 9, 9), [9], 5),
        ((1, 9, 9, 9, 9, 9), [], 5),
        ((1, 9, 2, 9, 9, 9), [], None),
        ((1, 9, 9, 0, 9, 9), [], None),  # an earlier turn spoke of the tag
    ],
)
def test_when_reasoning_is_closed(prompt, output, forced):
    budget = ThinkingBudget(3, opener=(1,), closer=(2,), forced=(5, 5, 2))
    found = allowed(TokenRules(None, budget, prompt, ends_of_turns=[0]), output)
    assert found == (set(range(320)) if forced is None else {forced})


def test_reasoning_begins_after_its_whole_heading(params):
    for form, heading in [
        (HARMONY_REASONING, "<|channel|>analysis<|message|>"),
        (GEMMA_REASONING, "<|channel>thought"),
    ]:
        chat = ChatSamplingParams(
            thinking_token_budget=0, markup=Markup(Phase.START, reasoning_format=form)
        )
        budget = thinking_budget(chat, params.tokenizer, 320, {})
        assert list(budget.opener) == tiny.byte_ids(heading)


def test_a_budget_ends_the_reasoning_and_changes_nothing_before(params, llm):
    prompt = [*tiny.random_prompts(6)[0], OPEN]
    (free,) = tiny.ids(tiny.run(llm, [prompt], max_tokens=12))
    thinker = tiny.engine(params, reasoning_config=TAGS)
    for budget in (0, 5):
        (ids,) = tiny.ids(tiny.run(thinker, [prompt], max_tokens=12, thinking_token_budget=budget))
        reasoning = [*free[:budget], *CLOSE]
        (rest,) = tiny.ids(tiny.run(llm, [prompt + reasoning], max_tokens=10 - budget))
        assert ids == reasoning + rest


def test_with_a_grammar(params):
    thinker = tiny.engine(params, reasoning_config=TAGS)

    def texts(regex, **fields):
        form = StructuredOutputsParams(regex=regex)
        options = SamplingParams(n=4, seed=0, max_tokens=40, structured_outputs=form, **fields)
        (out,) = thinker.generate([[1, OPEN]], options, use_tqdm=False)
        return {(each.text, each.finish_reason) for each in out.outputs}

    assert texts("x{5,30}D\\.!y", thinking_token_budget=2) == {("xxxxxD.!y", "stop")}
    whole_words = [2, *tiny.byte_ids("x"), tiny.ID["▁go"], tiny.ID["▁flow"]]
    assert len(texts("x( go| flow){3}", allowed_token_ids=whole_words)) > 1
    found = texts("x( go| flow){3}", allowed_token_ids=whole_words, bad_words=["go"])
    assert found == {("x flow flow flow", "stop")}


def test_the_tags_come_from_the_chat_template(params, llm, monkeypatch):
    (out,) = tiny.run(llm, ["go<think>"], thinking_token_budget=0, max_tokens=8)
    assert out.text == "</think>"
    monkeypatch.setattr(params.tokenizer, "chat_template", "{{ messages }}")
    with pytest.raises(ValueError, match="reasoning_config"):
        tiny.run(llm, ["go<think>"], thinking_token_budget=0)


@pytest.mark.parametrize("options", [{"num_scheduler_steps": 4}, {"speculative_config": NGRAM}])
def test_drafts_and_several_steps_give_the_same_tokens(params, options, plans):
    model = tiny.scripted(params, CYCLE)
    prompt = [OPEN, *(tiny.ID[word] for word in CYCLE * 2)]
    rules = [
        {},
        {"bad_words": ["south go Rivers flow south"]},
        {"thinking_token_budget": 16},
        {"bad_words": ["go Rivers"], "structured_outputs": StructuredOutputsParams(regex=".*")},
    ]
    each = [SamplingParams(seed=0, max_tokens=14, ignore_eos=True, **fields) for fields in rules]
    plain, other = (
        tiny.engine(model, reasoning_config=TAGS, **given).generate([prompt] * 4, each, False)
        for given in ({}, options)
    )
    assert tiny.ids(other) == tiny.ids(plain)
    free, banned, budgeted, constrained = tiny.ids(plain)
    assert (budgeted[:8], banned[:5], constrained[:3]) == (free[:6] + CLOSE, free[:5], free[:3])
    assert banned[5] != free[5] and constrained[3] != free[3]
    if "speculative_config" in options:
        assert all(output.metrics.speculation.num_accepted_tokens for output in other)


@pytest.mark.parametrize(
    "fields",
    [{"bad_words": "go"}, {"bad_words": [""]}, {"bad_words": [5]}, {"thinking_token_budget": -2}],
)
def test_bad_values(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        SamplingParams(**fields)
