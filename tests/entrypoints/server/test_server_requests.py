"""What a request may hold, and what it is told when it holds something else."""

import dataclasses
import json
import math
import re
import socket

import pytest
import serving
import tiny
from serving import user

from atom_jax.entrypoints.server import logprobs
from atom_jax.outputs import Logprob

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GO, HI = {"prompt": "go"}, {"messages": user("go"), "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}
LIMITS = {"max_body_bytes": 100_000, "max_n": 8, "max_prompts": 4, "max_queue": 24}
LIMITS |= {"max_schema_bytes": 2000, "max_schema_depth": 10}


@pytest.fixture(scope="module")
def server(params):
    with serving.on_a_thread(params, reasoning_parser="none", **LIMITS) as started:
        yield started


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


REFUSED = [
    (TEXT, b"{", 400, "not JSON"),
    (TEXT, b"\xff\xfe\xfd", 400, "not JSON"),
    (TEXT, b"[" * 50_000, 400, "not JSON"),
    (TEXT, b"[]", 400, "must be a JSON object"),
    (TEXT, b'{"prompt": "go", "temperature": NaN}', 400, "temperature"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, "surrogate"),
    (TEXT, b'{"prompt": "go", "\\ud800": 1}', 400, "nknown"),
    (TEXT, {}, 400, "prompt: Field required"),
    (TEXT, {"prompt": ""}, 400, "Prompt 0 is empty"),
    (TEXT, {"prompt": []}, 400, "1 to 4 prompts"),
    (TEXT, {"prompt": ["go", None]}, 400, "Prompt 1"),
    (TEXT, {"prompt": [5, 999]}, 400, "999"),
    (TEXT, {"prompt": [5, 1.5]}, 400, "Prompt 0"),
    (TEXT, {"prompt": {"prompt": "go"}}, 400, "string or a list"),
    (TEXT, {"prompt": [5] * 500, "max_tokens": 13}, 400, "512 tokens.* 500, and 13 more"),
    (TEXT, {"prompt": [5] * 512}, 400, "at least 1 more"),
    (TEXT, {"prompt": "a" * 50_000}, 400, "50000 characters"),
    (TEXT, {"prompt": "a" * 100_000}, 413, "--max-body-bytes"),
    (TEXT, GO | {"model": "other"}, 404, "Use 'm'"),
    (TEXT, GO | {"temprature": 1}, 400, "temperature"),
    (TEXT, GO | {"best_of": 2}, 400, "best_of is not supported"),
    (TEXT, GO | {"top_p": 2}, 400, "top_p"),
    (TEXT, GO | {"max_tokens": -1}, 400, "max_tokens"),
    (TEXT, GO | {"max_tokens": "many"}, 400, "max_tokens"),
    (TEXT, GO | {"logprobs": 21}, 400, "max_logprobs"),
    (TEXT, GO | {"logit_bias": {"x": 1}}, 400, "logit_bias"),
    (TEXT, GO | {"stop": [1]}, 400, "stop"),
    (TEXT, GO | {"stop": ["x"] * 65}, 400, "at most 64 stops"),
    (TEXT, GO | {"n": 9}, 400, "--max-n"),
    (TEXT, GO | {"n": 0}, 400, "--max-n"),
    (TEXT, {"prompt": ["go"] * 5}, 400, "--max-prompts"),
    (TEXT, {"prompt": ["go"] * 4, "n": 8}, 400, "--max-queue"),
    (TEXT, GO | {"stream_options": {"include_usage": True}}, 400, "needs stream"),
    (TEXT, GO | {"guided_json": {"type": "x"}, "stream": True}, 400, "does not compile"),
    (TEXT, GO | {"guided_json": "{"}, 400, "not JSON"),
    (TEXT, GO | {"guided_json": nested(11)}, 400, "--max-schema-depth"),
    (TEXT, GO | {"structured_outputs": {"json": json.dumps(nested(11))}}, 400, "schema-depth"),
    (TEXT, GO | {"guided_regex": "a" * 2000}, 400, "--max-schema-bytes"),
    (TEXT, GO | {"guided_regex": "a", "guided_choice": ["a"]}, 400, "exactly one"),
    (TEXT, GO | {"structured_outputs": {"regx": "a"}}, 400, "regex"),
    (CHAT, HI | {"response_format": {"type": "json_schema"}}, 400, "needs a `schema`"),
    (CHAT, HI | {"response_format": schema_format(nested(9))}, 400, "--max-schema-depth"),
    (CHAT, {"messages": []}, 400, "at least one message"),
    (CHAT, {"messages": [{"content": "go"}]}, 400, "'role'"),
    (CHAT, {"messages": [{"role": "villain", "content": "go"}]}, 400, "No villains"),
    (CHAT, HI | {"top_logprobs": 2}, 400, "needs logprobs"),
    (CHAT, HI | {"max_completion_tokens": 600}, 400, "600 more"),
    (CHAT, HI | {"chat_template": "{{ 1 }}"}, 400, "cannot bring a template"),
    (CHAT, HI | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "variables"),
    (CHAT, HI | {"chat_template_kwargs": {"tokenize": True}}, 400, "variables"),
    (CHAT, HI | {"tools": [TOOL]}, 400, "--tool-call-parser"),
    (CHAT, HI | {"tools": [TOOL, TOOL], "tool_choice": "required"}, 400, "one name"),
    (CHAT, HI | {"tool_choice": TOOL}, 400, "not in tools"),
    (CHAT, HI | {"tools": [{"type": "custom"}]}, 400, "tools.0: .*'custom'.*'function'"),
    (CHAT, HI | {"tools": [TOOL | {"function": {}}]}, 400, "tools.0.function.name: Field req"),
    (CHAT, HI | {"tools": [TOOL], "functions": [{"name": "f"}]}, 400, "Use tools alone"),
    (CHAT, HI | {"verbosity": "low"}, 400, "in the system prompt"),
    (CHAT, HI | {"reasoning_effort": "some"}, 400, "'minimal'"),
    (CHAT, HI | {"bad_words": ["x"] * 1025}, 400, "at most 1024 bad_words"),
    (CHAT, HI | {"truncate_prompt_tokens": 0}, 400, "at least 1"),
    ("/generate", {"prompt": [1]}, 400, "prompt"),
    ("/detokenize", {"tokens": [-1]}, 400, "-1"),
    ("/completions", GO, 404, "/v1"),
    (TEXT, None, 405, "GET"),
]


@pytest.mark.parametrize(("path", "body", "status", "message"), REFUSED, ids=range(len(REFUSED)))
def test_refusals_have_openais_shape(server, plans, path, body, status, message):
    found, reply = server.call(path, body)
    assert found == status
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert re.search(message, reply["error"]["message"])
    assert not plans


def test_a_body_without_a_length_is_bounded_too(server):
    assert server.call(TEXT, iter([b" " * 60_000] * 2))[0] == 413


def test_long_lists_are_refused_before_they_are_read(params):
    with serving.on_a_thread(params) as server:
        status, reply = server.call(TEXT, GO | {"allowed_token_ids": ["bad"] * 300_000})
    assert (status, "over 262144 items" in reply["error"]["message"]) == (400, True)


def test_a_grammar_that_leaves_no_token_is_the_requests_fault(server):
    status, reply = server.call(TEXT, GO | {"guided_regex": "a", "allowed_token_ids": [9]})
    assert (status, "left no token" in reply["error"]["message"]) == (400, True)


def test_no_url_in_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as watched:
        url = f"http://127.0.0.1:{watched.getsockname()[1]}/x"
        image = [{"type": "image_url", "image_url": {"url": url}}]
        status, reply = server.call(CHAT, {"messages": user(image)})
        assert (status, "Only text" in reply["error"]["message"]) == (400, True)
        assert server.call(CHAT, HI | {"guided_json": {"$ref": url}})[0] == 400
        watched.setblocking(False)
        with pytest.raises(BlockingIOError):
            watched.accept()


def test_what_clients_send_unasked(server):
    extra = {"user": "u", "best_of": 1, "suffix": None, "stop": None, "seed": -1, "logit_bias": {}}
    _, reply = server.call(TEXT, GO | extra | {"ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 16


def test_the_official_clients_moot_fields_change_nothing(server):
    fields = HI | {"model": "m", "temperature": 0}
    moot = {"store": True, "service_tier": "flex", "verbosity": "medium", "metadata": {"a": "b"}}
    moot |= {"prediction": {"type": "content", "content": "x"}, "prompt_cache_retention": "24h"}
    create = server.client.chat.completions.create
    reply = create(**fields, **moot, extra_body={"request_id": "mine"})
    assert (reply.id, reply.choices) == ("chatcmpl-mine", create(**fields).choices)


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, {"prompt": "salt " * 9}), ("/v1/responses", {"input": "salt " * 9})],
)
def test_a_salt_keeps_prompts_apart_in_the_cache(server, path, body):
    def is_cached(salt):
        reply = server.call(
            path, body | {"cache_salt": salt, "stop_token_ids": [9], "allowed_token_ids": [9]}
        )[1]
        return '"cached_tokens": 0' not in json.dumps(reply["usage"])

    assert [is_cached(salt) for salt in "aab"] == [False, True, False]


def test_bad_words_and_tokens_as_ids(server):
    (b,) = tiny.byte_ids("b")
    body = {"allowed_token_ids": [tiny.ID["▁go"], b], "bad_words": ["go"], "max_tokens": 3}
    body |= {"logit_bias": {tiny.ID["▁go"]: 50}, "return_tokens_as_token_ids": True}
    (text,) = server.call(TEXT, GO | body | {"logprobs": 0})[1]["choices"]
    (chat,) = server.call(CHAT, HI | body | {"logprobs": True})[1]["choices"]
    names = [entry["token"] for entry in chat["logprobs"]["content"]]
    assert names == text["logprobs"]["tokens"] == [f"token_id:{b}"] * 3


def test_truncation_is_the_tokenizers(server, params):
    def kept(**fields):
        body = {"prompt": "abcdef", "return_token_ids": True, "max_tokens": 1} | fields
        return server.call(TEXT, body)[1]["choices"][0]["prompt_token_ids"]

    theirs = params.tokenizer("abcdef", truncation=True, max_length=3)["input_ids"]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == theirs
    assert kept(truncate_prompt_tokens=3) == [theirs[0], *tiny.byte_ids("ef")]
    assert len(kept(prompt=[5] * 600, truncate_prompt_tokens=-1, max_tokens=2)) == 510


def test_logprobs_of_the_whole_vocabulary(params):
    with serving.on_a_thread(params, {"max_logprobs": -1}) as server:
        (chat,) = server.call(CHAT, HI | {"logprobs": True, "top_logprobs": -1})[1]["choices"]
    top = chat["logprobs"]["content"][0]["top_logprobs"]
    assert len(top) == tiny.VOCAB
    assert sum(math.exp(each["logprob"]) for each in top) == pytest.approx(1, abs=1e-4)


def test_messages_are_normalised_before_the_template(server, params):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}]
    messages += [{"role": "assistant", "content": None, "tool_calls": []}]
    body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    _, reply = server.call(CHAT, body | {"max_tokens": 1, "return_token_ids": True})
    prompt = params.tokenizer.decode(reply["prompt_token_ids"])
    assert prompt == "<s>system:a\nb;assistant:;assistant:<think></think>"


def test_a_chat_without_a_cap_takes_the_rest_of_the_context(server):
    _, reply = server.call(CHAT, {"messages": user("a" * 470), "ignore_eos": True})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": "[ab]{3}"}, "[ab]{3}"),
        ({"guided_grammar": 'root ::= "x" "y"'}, "xy"),
        ({"guided_json": '{"const": 5}'}, "5"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"response_format": schema_format({"type": "null"})}, "null"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"128": 99}}, r"\{\}"),
    ],
)
def test_every_spelling_of_a_form(server, fields, pattern):
    (text,) = server.call(TEXT, GO | fields)[1]["choices"]
    (chat,) = server.call(CHAT, {"messages": user("go")} | fields)[1]["choices"]
    assert re.fullmatch(pattern, text["text"])
    assert re.fullmatch(pattern, chat["message"]["content"])


def test_echo_of_a_text_with_an_added_bos_and_split_characters(server):
    body = {"prompt": "Rivers é!", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = server.call(TEXT, body)[1]["choices"]
    assert choice["text"] == "Rivers é!"
    names = ["<s>", " Rivers", " ", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice["logprobs"]["tokens"] == names
    assert choice["logprobs"]["text_offset"] == [0, 0, 6, 7, 7, 8]


def test_vllms_extra_fields(server):
    body = {"prompt": [5, 6, 7, 8], "truncate_prompt_tokens": 2, "prompt_logprobs": 0}
    body |= {"return_token_ids": True, "allowed_token_ids": [9], "max_tokens": 2}
    (choice,) = server.call(TEXT, body)[1]["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([7, 8], [9, 9])
    assert [entry and list(entry) for entry in choice["prompt_logprobs"]] == [None, ["8"]]
    body = {"prompt": [5, 6, 7, 8], "echo": True, "logprobs": 0, "max_tokens": 0}
    whole, tail = (
        server.call(TEXT, body | start)[1]["choices"][0]["logprobs"]["token_logprobs"]
        for start in ({}, {"prompt_logprob_start": 1})
    )
    assert tail == [None, None, *map(pytest.approx, whole[2:])]


def test_minus_infinity_is_strict_json():
    entry = {4: Logprob(float("-inf"), 1, "a")}
    assert logprobs.for_completions([4], [entry], [0], None)["token_logprobs"] == [-9999]


def test_generate(server, llm):
    body = GO | {"n": 2, "temperature": 0, "max_tokens": 9, "ignore_eos": True}
    expected = {"text": ["go" + tiny.run(llm, "go", max_tokens=9)[0].text] * 2}
    assert server.call("/generate", body) == (200, expected)
    lines = server.call("/generate", body | {"stream": True})[1].splitlines()
    assert [json.loads(line) for line in lines][-1] == expected


@pytest.mark.parametrize(("config", "varies"), [("auto", False), ("vllm", True)])
def test_the_checkpoints_defaults_apply_field_by_field(params, config, varies):
    generation = dataclasses.replace(params.generation, sampling=(("top_k", 1),))
    with serving.on_a_thread(
        dataclasses.replace(params, generation=generation), {"generation_config": config}
    ) as server:

        def differ(**fields):
            _, reply = server.call(TEXT, GO | {"n": 4, "temperature": 2} | fields)
            return len({choice["text"] for choice in reply["choices"]}) > 1

        assert (differ(), differ(top_k=0)) == (varies, True)
