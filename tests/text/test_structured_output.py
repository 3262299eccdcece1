"""Grammars, offline. The tiny model's weights are random, so only the mask can make text valid."""

import concurrent.futures
import copy
import json
import re
import time

import jsonschema
import llguidance.hf
import pydantic
import pytest
import tiny

import atom_jax
from atom_jax import GuidedDecodingParams, GuidedDecodingRequest, SamplingParams
from atom_jax import StructuredOutputsParams as Form
from atom_jax.text.grammar import compile_grammar


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=100)
    tame: bool


PET = Pet.model_json_schema()
CLOSING = {token: 6 for token in tiny.byte_ids('"}]')}


def completions(llm, form, prompts="go", **fields):
    fields = {"n": 4, "seed": 0, "max_tokens": 200, "structured_outputs": form} | fields
    outputs = llm.generate(prompts, SamplingParams(**fields), use_tqdm=False)
    return [completion for output in outputs for completion in output.outputs]


def texts(llm, form, **fields):
    found = completions(llm, form, **fields)
    assert {completion.finish_reason for completion in found} == {"stop"}
    return [completion.text for completion in found]


@pytest.mark.parametrize("schema", [PET, Pet], ids=["dict", "pydantic"])
def test_a_json_schema(llm, schema):
    found = texts(llm, Form(json=schema))
    assert len(set(found)) == 4
    for text in found:
        jsonschema.validate(json.loads(text), PET)


def test_any_json_object(llm):
    for text in texts(llm, Form(json_object=True), logit_bias=CLOSING):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (Form(regex=r"\d{3}/[é😀]{2}"), "[0-9]{3}/[é😀]{2}"),
        (Form(choice=['say "a|b"', "né\n", "\\", "😀"]), 'say "a\\|b"|né\n|\\\\|😀'),
        (Form(choice=["", *(f"item {n}" for n in range(5000))]), "(item [0-9]+)?"),
        (Form(grammar='start: "(" start? ")"'), r"\(+\)+"),
        (Form(grammar='root ::= "x" digit digit\ndigit ::= [0-9]'), "x[0-9]{2}"),
        (Form(json={"const": {"a": [1]}}, disable_any_whitespace=True), r'\{"a":\[1\]\}'),
    ],
    ids=["regex", "choice", "many choices", "lark", "gbnf", "compact"],
)
def test_the_other_forms(llm, form, pattern):
    for text in texts(llm, form, n=8, logit_bias={tiny.byte_ids(")")[0]: 5}):
        assert re.fullmatch(pattern, text)


def test_the_older_spellings(llm):
    legs = PET["properties"]["legs"]
    expected = texts(llm, Form(json=legs))
    assert texts(llm, None, guided_decoding=GuidedDecodingParams(json=legs)) == expected
    plain = SamplingParams(n=4, seed=0, max_tokens=200)
    for request in (GuidedDecodingRequest(guided_json=legs), {"guided_json": legs}):
        (output,) = llm.generate("go", plain, use_tqdm=False, guided_options_request=request)
        assert [completion.text for completion in output.outputs] == expected
    assert plain.structured_outputs is None


def test_the_functional_call(params):
    form = Form(choice=["yes", "no"])
    outputs = atom_jax.generate(params, ["go", "ok"], structured_outputs=form, use_tqdm=False)
    assert {output.text for output in outputs} <= {"yes", "no"}


def test_a_model_that_favours_whitespace_still_completes(llm):
    blanks = {token: 50 for token in [*tiny.byte_ids(" \n\t\r"), tiny.ID["▁"]]}
    for text in texts(llm, Form(json=PET), logit_bias=blanks, max_tokens=490):
        jsonschema.validate(json.loads(text), PET)


def test_stop_implies_valid_text(llm):
    form = Form(regex="a,b,c,(d,)?")
    assert {s.finish_reason for s in completions(llm, form, max_tokens=3)} == {"length"}
    comma, end = tiny.byte_ids(",")[0], tiny.ID["</s>"]
    early = [{"stop": ","}, {"stop": "d"}, {"stop_token_ids": tiny.byte_ids("z")}]
    for fields in [*early, {"logit_bias": {end: 99}}]:
        assert set(texts(llm, form, **fields)) <= {"a,b,c,", "a,b,c,d,"}
    (completion,) = completions(llm, Form(regex="a,b"), n=1, stop_token_ids=[comma])
    assert completion.finish_reason == "error"
    assert "The grammar left no token" in completion.stop_reason


def test_min_tokens_and_ignore_eos_hold_until_the_grammar_ends(llm):
    eager = {"logit_bias": {tiny.ID["</s>"]: 99}}
    assert set(texts(llm, Form(regex="x{1,9}"), **eager)) == {"x"}
    assert set(texts(llm, Form(regex="x{1,9}"), min_tokens=4, **eager)) == {"xxxx"}
    assert set(texts(llm, Form(regex="x{1,9}"), min_tokens=40, **eager)) == {"x" * 9}
    assert set(texts(llm, Form(regex="x{1,9}"), ignore_eos=True, **eager)) == {"x" * 9}


def test_ids_beyond_the_tokenizer_are_never_sampled(params):
    with tiny.engine(tiny.scripted(params, ["▁go", tiny.VOCAB - 1])) as llm:
        found = completions(llm, Form(regex="(?s:.*)"), max_tokens=2)
    assert max(token for completion in found for token in completion.token_ids) < len(tiny.PIECES)


@pytest.mark.parametrize(
    "options",
    [{"async_scheduling": False}, {"num_gpu_blocks_override": 9, "max_model_len": 140}],
    ids=["in step", "preempted"],
)
def test_the_result_does_not_depend_on_the_schedule(params, llm, plans, options):
    prompts = tiny.random_prompts(50, 3, 35, 20, 9)
    forms = [Form(json=PET), None, Form(regex="[a-f]{40}"), Form(json=PET), Form(choice=["ok"])]
    each = [SamplingParams(seed=1, max_tokens=60, structured_outputs=form) for form in forms]
    alone = [
        tiny.ids(llm.generate(*one, use_tqdm=False))[0] for one in zip(prompts, each, strict=True)
    ]
    with tiny.engine(params, **options) as other:
        assert tiny.ids(other.generate(prompts, each, use_tqdm=False)) == alone
    assert any(plan.preempted for plan in plans) == ("max_model_len" in options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json": {"type": "nonsense"}}, "Prompt 1: .*does not compile.*nonsense"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "does not compile"),
        ({"json": {"$ref": "http://127.0.0.1:1/schema"}}, "does not compile"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{"}, "not JSON"),
        ({"json": [1]}, "must be an object"),
        ({"regex": "(a"}, "does not compile"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choice": []}, "at least one"),
        ({"choice": "ab"}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": "a", "disable_any_whitespace": True}, "JSON only"),
    ],
)
def test_a_bad_form_is_refused_before_any_work(llm, plans, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.generate(
            ["go", "go"], [SamplingParams(), SamplingParams(structured_outputs=Form(**fields))]
        )
    assert not plans


def test_a_grammar_is_compiled_once(llm):
    def grammar(schema):
        sampling = SamplingParams(structured_outputs=Form(json=schema))
        return llm._inputs().process_batch("go", sampling)[0].grammar

    assert grammar(PET) is grammar(json.dumps(PET))
    assert grammar(PET) is not grammar({"type": "null"})


def test_a_burst_of_requests_indexes_the_vocabulary_once(params, monkeypatch):
    tokenizer, calls, index = copy.copy(params.tokenizer), [], llguidance.hf.from_tokenizer
    monkeypatch.setattr(
        llguidance.hf, "from_tokenizer", lambda *a: (calls.append(time.sleep(0.1)), index(*a))[1]
    )
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda r: compile_grammar(Form(regex=r), tokenizer, 320, (2,)), "abcdefg"))
    assert len(calls) == 1
