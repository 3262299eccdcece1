"""Tool calls and reasoning over HTTP, as the official client puts their pieces together."""

import dataclasses
import json

import jsonschema
import openai
import pytest
import serving
import tiny
from serving import user

import atom_jax
from atom_jax.entrypoints.server import chat, protocol
from atom_jax.text.markup import GEMMA, HARMONY_TAGS

CITY = {"properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
CITY |= {"type": "object", "additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TIME = {"type": "function", "function": {"name": "time"}}
OSLO = [("weather", {"city": "Oslo"})]


def ask(server, **fields):
    """The reply, once it is known to be the same streamed and whole."""
    fields = {"model": "m", "messages": user("go"), "seed": 0, "max_tokens": 400} | fields
    (whole,) = server.client.chat.completions.create(**fields).choices
    with server.client.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices

    def essence(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        assert len({call.id for call in message.tool_calls or ()}) == len(calls)
        reasoning = getattr(message, "reasoning_content", "")
        return reasoning, message.content or "", calls, choice.finish_reason

    assert essence(streamed) == essence(whole)
    return essence(whole)


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("parser", "pieces", "special", "content"),
    [
        (
            "hermes",
            ["Let me see.\n<tool", '_call>\n{"name": "wea', 'ther", "arguments": {"city',
             '": "Oslo"}}\n</tool_call>'],
            [],
            "Let me see.",
        ),
        (
            "llama3_json",
            ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"city": "Oslo"}}'],
            ["<|python_tag|>"],
            "",
        ),
        (
            "mistral",
            ["[TOOL_CALLS]", '[{"name": "weather", ', '"arguments": {"city": "Oslo"}}]'],
            ["[TOOL_CALLS]"],
            "",
        ),
        (
            "gemma4",
            ["<|tool_call>", "call:weather{city:", '<|"|>Oslo<|"|>}', "<tool_call|>"],
            ["<|tool_call>", "<tool_call|>"],
            "",
        ),
    ],
)  # fmt: skip
def test_a_model_that_chooses_to_call(params, parser, pieces, special, content):
    model = serving.saying(params, pieces, special)
    with serving.on_a_thread(model, tool_call_parser=parser) as server:
        _, said, calls, reason = ask(server, tools=[WEATHER, TIME])
        assert (said, parsed(calls), reason) == (content, OSLO, "tool_calls")
        assert ask(server, tools=[WEATHER], max_tokens=len(pieces) - 1)[3] == "length"
        plain = "".join(piece for piece in pieces if piece not in special)
        assert ask(server, tools=[WEATHER], stop=["s", '"', "}"][bool(content) :])[2:] == (
            calls,
            reason,
        )
        assert ask(server, tools=[WEATHER], tool_choice="none") == ("", plain, [], "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parser", "tags"),
    [
        ("hermes", []),
        ("hermes", ["<tool_call>", "</tool_call>"]),
        ("llama3_json", []),
        ("mistral", ["[TOOL_CALLS]"]),
        ("mistral", ["[TOOL_CALLS]", "[ARGS]"]),
        ("qwen3_xml", ["<tool_call>", "</tool_call>"]),
        tiny.slow("glm47", ["<tool_call>", "</tool_call>"]),
        tiny.slow("gemma4", [*GEMMA.delimiters, *GEMMA.inner_tags]),
    ],
)
def test_required_and_named_calls_are_enforced(params, parser, tags):
    unwilling = serving.saying(params, ["No."], tags)
    with serving.on_a_thread(unwilling, tool_call_parser=parser, reasoning_parser="none") as server:
        seen = set()
        for seed in range(6):
            fields = {"tools": [WEATHER, TIME], "seed": seed, "logit_bias": {"2": 1}}
            _, said, calls, reason = ask(server, tool_choice="required", **fields)
            assert (said, reason) == ("", "tool_calls")
            for name, arguments in parsed(calls):
                jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})
                seen.add(name)
        assert seen == {"weather", "time"}
        _, _, calls, _ = ask(server, tools=[WEATHER, TIME], tool_choice=TIME)
        assert parsed(calls) == [("time", {})]
        fields = {"tools": [TIME], "tool_choice": "required", "logit_bias": {"2": -50}}
        assert len(ask(server, **fields, parallel_tool_calls=False)[2]) == 1
        assert ask(server, tools=[WEATHER], tool_choice="required", max_tokens=9)[3] == "length"


@pytest.mark.parametrize("tags", [[], ["<tool_call>", "</tool_call>"]])
def test_a_strict_tool_is_enforced_once_the_model_opens_a_call(params, tags):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    model = serving.saying(params, ["Well.", "<tool_call>", "nonsense"], tags)
    with serving.on_a_thread(model, tool_call_parser="hermes") as server:
        _, said, calls, _ = ask(server, tools=[strict], parallel_tool_calls=False)
        assert said == "Well."
        jsonschema.validate(parsed(calls)[0][1], CITY)
        assert ask(server, tools=[WEATHER])[2:] == ([], "stop")


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_reasoning_is_split_from_the_content(params, special):
    model = serving.saying(params, ["<think>", "\nHmm.\n", "</think>", "\n\nYes."], special)
    with serving.on_a_thread(model) as server:  # the template names the tags
        assert ask(server) == ("Hmm.", "Yes.", [], "stop")
        assert ask(server, stop=["Hmm", "\n", "think", "s."]) == ("Hmm.", "Ye", [], "stop")
        assert ask(server, stop="</think>") == ("Hmm.\n", "", [], "stop")
        assert ask(server, max_tokens=2)[1:] == ("", [], "length")
        form = {"guided_choice": ["Maybe"]}
        assert ask(server, extra_body=form) == ("Hmm.", "Maybe", [], "stop")
        form = {"guided_regex": "a[.]b[.]{9}|a[.]b"}
        assert ask(server, extra_body=form, stop=".") == ("Hmm.", "a.b", [], "stop")
        reasoning, _, calls, _ = ask(server, tools=[TIME], tool_choice=TIME)
        assert (reasoning, parsed(calls)) == ("Hmm.", [("time", {})])
    with serving.on_a_thread(model, reasoning_parser="none") as server:
        assert "Hmm." in ask(server)[1]


@pytest.mark.parametrize(
    ("parsers", "pieces", "special"),
    [
        (
            ("gemma4", "gemma4"),
            ["<|channel>", "thought", "\nHmm.\n", "<channel|>", "Yes."],
            ["<|channel>", "<channel|>", *GEMMA.delimiters],
        ),
        (
            ("openai", "auto"),
            ["<|channel|>", "analysis", "<|message|>", "Hmm.", "<|end|>", "<|start|>", "Yes."],
            HARMONY_TAGS,
        ),
    ],
)
def test_a_grammar_follows_reasoning_in_another_format(params, parsers, pieces, special):
    model, names = serving.saying(params, pieces, special), ("tool_call_parser", "reasoning_parser")
    with serving.on_a_thread(model, **dict(zip(names, parsers, strict=True))) as server:
        form = {"guided_choice": ["Maybe"]}
        assert ask(server, extra_body=form, stop="Hmm") == ("Hmm.", "Maybe", [], "stop")
        reasoning, said, calls, reason = ask(server, tools=[WEATHER, TIME], tool_choice=WEATHER)
        assert (reasoning, said, reason) == ("Hmm.", "", "tool_calls")
        jsonschema.validate(parsed(calls)[0][1], CITY)


def test_the_older_spelling_of_calls(agent, prompts):
    fields = {"model": "m", "temperature": 0, "functions": [WEATHER["function"], TIME["function"]]}
    completions = agent.client.chat.completions
    (choice,) = completions.create(**fields, messages=user("go")).choices
    call = choice.message.function_call
    assert (parsed([(call.name, call.arguments)]), choice.finish_reason) == (OSLO, "function_call")
    result = {"role": "function", "name": "weather", "content": "Rain"}
    fields |= {"messages": [*user("go"), choice.message, result], "function_call": {"name": "time"}}
    with completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.function_call.name == "time"
    _, answer, result = prompts[-1]["messages"]
    assert (answer["tool_calls"][0]["function"]["name"], result["role"]) == ("weather", "tool")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_keep_the_model_from_the_others(params, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [TIME]}}
    model = serving.saying(params, ["<tool_call>", '{"name": "weather"}'], ["<tool_call>"])
    with serving.on_a_thread(model, tool_call_parser="hermes", reasoning_parser="none") as server:
        calls = ask(server, tools=[WEATHER, TIME], tool_choice=choice, parallel_tool_calls=False)[2]
    assert parsed(calls) == [("time", {})]


@pytest.mark.parametrize(
    ("schema", "takes_others"),
    [
        (None, False),
        ({"properties": {"a": {}}, "title": "A"}, False),
        ({"type": "object"}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, True),
        ({"properties": {}, "allOf": [{"required": ["b"]}]}, True),
    ],
)
def test_an_enforced_call_invents_no_parameters(schema, takes_others):
    enforced = chat._arguments_schema(protocol.Function(name="f", parameters=schema))
    assert jsonschema.Draft202012Validator(enforced).is_valid({"b": 1}) == takes_others


@pytest.mark.slow
def test_reasoning_is_hidden_capped_or_switched_off(params, prompts):
    model = serving.saying(params, ["<think>", "Hm", "m.", "</think>", "Yes."])
    no_switch = tiny.CHAT_TEMPLATE.replace("enable_thinking", "other")
    settings = {"chat_template": no_switch, "default_chat_template_kwargs": {"enable_thinking": 0}}
    with serving.on_a_thread(model, **settings) as server:
        assert ask(server, extra_body={"include_reasoning": False})[:2] == ("", "Yes.")
        assert ask(server, extra_body={"thinking_token_budget": 1})[:2] == ("Hm", "Yes.")
        assert prompts[-1]["enable_thinking"] == 0
        assert ask(server, reasoning_effort="none")[:2] == ("", "Yes.")
        assert ask(server, reasoning_effort="high")[:2] == ("Hmm.", "Yes.")
        assert (prompts[-1]["reasoning_effort"], prompts[-1]["enable_thinking"]) == ("high", True)


def test_harmony_gets_an_effort_that_it_knows(params, prompts):
    with serving.on_a_thread(params, tool_call_parser="openai") as server:
        for effort in ("none", "medium", "max"):
            server.call("/tokenize", {"messages": user("go"), "reasoning_effort": effort})
    assert [prompt["reasoning_effort"] for prompt in prompts] == ["low", "medium", "high"]


def test_reasoning_that_the_template_opens(params):
    template = tiny.CHAT_TEMPLATE + "{% if false %}</think>{% endif %}<think>"
    chain = [*tiny.byte_ids(">H"), "▁go", "</s>"]
    with serving.on_a_thread(tiny.scripted(params, chain), chat_template=template) as server:
        assert ask(server) == ("H go", "", [], "stop")


def test_a_call_and_its_result_go_back_into_the_template(params):
    template = "{% for m in messages %}{{ (m.tool_calls or [m]) | tojson }}{% endfor %}"
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": "2"}]
    with serving.on_a_thread(params, chat_template=template) as server:
        text = params.tokenizer.decode(
            server.call("/tokenize", {"messages": messages})[1]["tokens"]
        )
    assert '"arguments": {"x": 1}' in text
    assert '"tool_call_id": "a"' in text


def test_a_stop_ends_the_answer_at_once_and_spares_the_reasoning(params):
    pieces = [
        "<think>",
        "The Question: is easy",
        "</think>",
        "It is 4.",
        " Quest",
        "ion: 2",
        "More",
    ]
    with serving.on_a_thread(serving.saying(params, pieces)) as server:
        assert ask(server, stop=["Question:"]) == ("The Question: is easy", "It is 4. ", [], "stop")
        kept = {"include_stop_str_in_output": True}
        assert ask(server, stop="Question:", extra_body=kept)[1] == "It is 4. Question:"
        assert ask(server, stop="Question:", extra_body={"min_tokens": 6})[1].endswith("2More")
        reply = server.client.chat.completions.create(
            model="m", messages=user("go"), stop="Question:", logprobs=True
        )
        (choice,) = reply.choices
        assert [entry.token for entry in choice.logprobs.content] == pieces[:6]
        assert (choice.stop_reason, reply.usage.completion_tokens) == ("Question:", 6)
        (plain,) = server.call("/v1/completions", {"prompt": ":", "stop": "Question:"})[1][
            "choices"
        ]
        assert plain["text"] == "<think>The "


def test_a_reply_that_ends_inside_a_call_does_not_claim_to_have_called(params):
    pieces = ["<think>So", '<tool_call>{"name": "weather", "arguments": {"city', '": "Oslo"', "}}"]
    model = serving.saying(params, pieces)
    with serving.on_a_thread(model, tool_call_parser="hermes") as server:
        reasoning, _, calls, reason = ask(server, tools=[WEATHER])
        assert (reasoning, parsed(calls), reason) == ("So", OSLO, "tool_calls")
        early = {"stop_token_ids": model.tokenizer.convert_tokens_to_ids(pieces[2:3])}
        assert ask(server, tools=[WEATHER], extra_body=early)[3] == "stop"


def test_only_special_tokens_that_are_tags_reach_the_parser(params):
    pieces = ["<think>", "Hm", "<|pad|>", "</think>", "Yes"]
    model = serving.saying(params, pieces, special=["<think>", "<|pad|>", "</think>"])
    with serving.on_a_thread(model) as server:
        assert ask(server)[:2] == ("Hm", "Yes")
        assert ask(server, extra_body={"skip_special_tokens": False})[:2] == ("Hm<|pad|>", "Yes")


def test_continuing_reasoning_or_a_call(params):
    pieces = [" add", "</think>", "Four"]
    with serving.on_a_thread(serving.saying(params, pieces), tool_call_parser="hermes") as server:

        def continued(prefill, extra=None, **fields):
            messages = [*user("go"), {"role": "assistant", "content": prefill}]
            extra = {"continue_final_message": True} | (extra or {})
            return ask(server, messages=messages, extra_body=extra, **fields)

        assert continued("<think>\nI will:", stop="add")[:2] == (" add", "Four")
        assert continued("<think>\nI will:", {"guided_choice": ["4"]})[:2] == (" add", "4")
        assert continued("I will:")[:2] == ("", " add</think>Four")
        call = '<tool_call>{"name": "weather", "arguments": {"city":'
        assert continued(call, tools=[WEATHER], max_tokens=1)[2] == [("weather", '{"city": add')]
        with pytest.raises(openai.BadRequestError, match="ends inside a tool call"):
            continued(call, tools=[WEATHER], tool_choice="required")


def test_the_checkpoints_cap_is_the_default_on_both_routes(params):
    generation = dataclasses.replace(params.generation, sampling=(("max_tokens", 3),))
    with serving.on_a_thread(dataclasses.replace(params, generation=generation)) as server:
        for path, body in [
            ("/v1/completions", {"prompt": "go", "ignore_eos": True}),
            ("/v1/chat/completions", {"messages": user("go"), "ignore_eos": True}),
        ]:
            usages = [server.call(path, body | cap)[1]["usage"] for cap in ({}, {"max_tokens": 5})]
            assert [usage["completion_tokens"] for usage in usages] == [3, 5]


def test_a_chats_prompt_is_described_beside_the_choices(params):
    ids = params.tokenizer.apply_chat_template(user("go"), add_generation_prompt=True)["input_ids"]
    fields = {"model": "m", "messages": user("go"), "max_tokens": 2, "n": 2}
    fields["extra_body"] = {"return_token_ids": True, "prompt_logprobs": 0}
    with serving.on_a_thread(params) as server:
        whole = server.client.chat.completions.create(**fields)
        first, *later = server.client.chat.completions.create(**fields, stream=True)
    for reply in (whole, first):
        assert (reply.prompt_token_ids, len(reply.prompt_logprobs)) == (ids, len(ids))
        assert reply.choices[0].model_extra.keys() - {"stop_reason"} == {"token_ids"}
    assert [chunk.model_extra for chunk in later] == [{}] * len(later)


def test_a_batch_file_is_split_stopped_and_capped_alike(params, tmp_path):
    model = serving.saying(params, ["<think>Hm.</think>", "Yes. ", "No. ", "Maybe."])
    generation = dataclasses.replace(params.generation, sampling=(("max_tokens", 3),))
    line = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [
        line | {"custom_id": name, "body": {"messages": user("go"), **fields}}
        for name, fields in [("stopped", {"stop": "."}), ("capped", {})]
    ]
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_text("\n".join(map(json.dumps, lines)))
    model = dataclasses.replace(model, generation=generation)
    atom_jax.run_batch(requests, model, output=results, **tiny.SIZES)
    bodies = [json.loads(line)["response"]["body"] for line in results.read_text().splitlines()]
    messages = [body["choices"][0]["message"] for body in bodies]
    found = [(message["reasoning"], message["content"]) for message in messages]
    assert found == [("Hm.", "Yes"), ("Hm.", "Yes. No. ")]
