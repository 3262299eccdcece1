"""The Responses API, as OpenAI's SDK reads it and as its types define it."""

import itertools
import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import serving
import tiny
from openai.types.responses import Response, ResponseStreamEvent
from serving import user

import atom_jax

PATH = "/v1/responses"
GO = {"model": "m", "input": "go", "temperature": 0}
TIME = {"type": "function", "name": "time", "parameters": None, "strict": None}
WEATHER = TIME | {"name": "weather", "parameters": {"properties": {"city": {"const": "Oslo"}}}}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Köln"]


def without_ids(value):
    return re.sub(
        r'"(id|call_id|created_at|completed_at|cached_tokens)": "?\w+', "", json.dumps(value)
    )


def ask(server, **fields):
    """The response and its events, once both fit the SDK's types and agree."""
    status, whole = server.call(PATH, GO | fields)
    assert status == 200, whole
    events = server.events(PATH, GO | fields)
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    streamed = events[-1]["response"]
    assert without_ids(streamed) == without_ids(whole)
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == streamed["output"]
    for item in streamed["output"]:
        deltas = [e["delta"] for e in events if e.get("item_id") == item["id"] and "delta" in e]
        parts = item.get("summary") or item.get("content")
        assert "".join(deltas) == (parts[0]["text"] if parts else item["arguments"])
    return Response.model_validate(whole), events


def test_the_events_of_reasoning_a_text_and_calls_come_in_order(agent):
    response, events = ask(agent, tools=[WEATHER, TIME], metadata={"run": "1"})
    reasoning, text, *calls = response.output
    assert (reasoning.content[0].text, text.content[0].text) == ("Hmm.", "Let me see.")
    found = [(call.name, call.arguments) for call in calls]
    assert found == [("weather", '{"city": "Oslo"}'), ("time", "{}")]
    assert (response.status, response.store, response.metadata) == (
        "completed",
        False,
        {"run": "1"},
    )
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (11, 2)

    def item(name, has_part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name, _ in itertools.groupby(names)] == [
        *("created", "in_progress"),
        *item("reasoning_text"),
        *item("output_text"),
        *item("function_call_arguments", has_part=False) * 2,
        "completed",
    ]


def test_a_client_that_asks_for_a_summary_gets_the_reasoning_there(agent, prompts):
    response, events = ask(agent, reasoning={"summary": "auto"})
    reasoning = response.output[0]
    assert (reasoning.summary[0].text, reasoning.content) == ("Hmm.", None)
    assert events[3]["type"] == "response.reasoning_summary_part.added"
    agent.client.responses.input_tokens.count(input=[*user("go"), *response.output])
    assert prompts[-1]["messages"][1]["reasoning"] == "Hmm."


def test_the_sdk_parses_a_structured_reply_and_a_strict_call(agent):
    responses = agent.client.responses
    assert responses.parse(**GO, text_format=Place).output_parsed == Place(city="Köln")
    with responses.stream(**GO, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Köln")
    fields = GO | {"tools": [openai.pydantic_function_tool(Place)]}
    fields["tool_choice"] = {"type": "function", "name": "Place"}
    with responses.stream(**fields) as stream:
        for response in (stream.get_final_response(), responses.parse(**fields)):
            assert response.output[-1].parsed_arguments == Place(city="Köln")


def test_output_goes_back_as_input(agent, prompts):
    first = agent.client.responses.parse(**GO, tools=[WEATHER, TIME])
    ids = [item.call_id for item in first.output[2:]]
    outputs = ["Rain", [{"type": "input_text", "text": "Noon"}]]
    results = [
        {"type": "function_call_output", "call_id": call_id, "output": output}
        for call_id, output in zip(ids, outputs, strict=True)
    ]
    items = [{"role": "developer", "content": "Be kind."}, *user("go"), *first.output, *results]
    fields = {"model": "m", "input": items, "instructions": "Be brief.", "tools": [WEATHER]}
    second = agent.client.responses.create(**fields, reasoning={"effort": "low", "summary": "auto"})
    system, question, answer, *tools = prompts[1]["messages"]
    assert [system, question] == [{"role": "system", "content": "Be brief.\nBe kind."}, *user("go")]
    assert (answer["reasoning"], answer["content"]) == ("Hmm.", "Let me see.")
    assert [call["id"] for call in answer["tool_calls"]] == ids
    found = [(each["tool_call_id"], each["content"]) for each in tools]
    assert found == [(ids[0], "Rain"), (ids[1], "Noon")]
    assert prompts[1]["reasoning_effort"] == "low"
    count = agent.client.responses.input_tokens.count(**fields)
    assert count.input_tokens == second.usage.input_tokens


@pytest.mark.parametrize(("cap", "kind"), [(2, "reasoning"), (5, "message"), (8, "function_call")])
def test_a_reply_that_reaches_its_cap_is_incomplete(agent, cap, kind):
    response, events = ask(agent, tools=[WEATHER], max_output_tokens=cap)
    assert events[-1]["type"] == "response.incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    *done, last = response.output
    assert (last.type, last.status) == (kind, "incomplete")
    assert [item.status for item in done] == ["completed"] * len(done)


def test_logprobs_are_chats_for_the_tokens_of_the_text(agent):
    response, events = ask(agent, tools=[WEATHER], **LOGPROBS)
    body = {"messages": user("go"), "temperature": 0, "logprobs": True, "top_logprobs": 2}
    expected = agent.call("/v1/chat/completions", body)[1]["choices"][0]["logprobs"]["content"][4:6]
    assert [entry.token for entry in response.output[1].content[0].logprobs] == [
        "\n\nLet me",
        " see.\n",
    ]
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == expected


def test_every_byte_of_a_character_has_its_logprob(agent):
    form = {"structured_outputs": {"choice": ["é€"]}, "include_reasoning": False}
    (message,) = ask(agent, **form, **LOGPROBS)[0].output
    (part,) = message.content
    assert (
        bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == "é€"
    )


def test_the_template_sees_the_tools_that_are_not_allowed(agent, prompts):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [TIME]}
    response, _ = ask(agent, tools=[WEATHER, TIME], tool_choice=choice)
    assert {item.name for item in response.output[1:]} == {"time"}
    assert len(prompts[0]["tools"]) == 2


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "whole conversation"),
        ({"background": True}, "background", "stream it"),
        ({"truncation": "auto"}, "truncation", "Drop the oldest"),
        ({"max_tokens": 1}, "max_tokens", "Use max_output_tokens"),
        ({"input": [{"id": "msg_1"}]}, "input.0", "whole conversation"),
        ({"input": user([{"type": "input_image"}])}, "input.0.content.0", "'input_text'"),
        ({"input": [{"type": "function_call"}]}, "input.0.call_id", "required"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "'web_search' is not .* 'function'"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "'allowed_tools'"),
        ({"tools": [TIME | {"parameters": {"maximum": float("inf")}}]}, None, "not JSON"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "system prompt"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "needs"),
        ({"text": {"format": {"schema": nested(64)}}}, "text", "--max-schema-depth"),
        ({"metadata": {"a": "b" * 513}}, "metadata.a", "512"),
        ({"max_output_tokens": 600}, None, "600 more"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy(agent, plans, fields, param, message):
    status, reply = agent.call(PATH, GO | fields | {"stream": True})
    assert (status, reply["error"]["param"]) == (400, param)
    assert re.search(message, reply["error"]["message"])
    assert not plans


def test_nothing_is_stored(agent):
    moot = {"store": True, "background": False, "include": ["reasoning.encrypted_content"]}
    response = agent.client.responses.create(**GO, **moot, truncation="disabled")
    assert response.store is False
    responses = agent.client.responses
    for call in (
        responses.retrieve,
        responses.delete,
        responses.cancel,
        responses.input_items.list,
    ):
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            call(response.id)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        agent.client.conversations.create()


def test_a_stream_that_fails_says_so(agent):
    impossible = {"structured_outputs": {"regex": "a"}, "allowed_token_ids": [9]}
    events = [EVENT.validate_python(event) for event in agent.events(PATH, GO | impossible)]
    names = ["response.created", "response.in_progress", "error", "response.failed"]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(names))
    with pytest.raises(openai.APIError, match="left no token"):
        list(agent.client.responses.create(**GO, stream=True, extra_body=impossible))


def test_a_batch_file_may_ask_for_responses(params, tmp_path):
    bodies = [{"input": "go"}, {"input": "go", "max_output_tokens": 1}]
    lines = [{"custom_id": str(i), "url": PATH, "body": body} for i, body in enumerate(bodies)]
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_text("\n".join(json.dumps(line | {"method": "POST"}) for line in lines))
    model = serving.saying(params, ["Yes. ", "No. ", "Maybe."])
    atom_jax.run_batch(requests, model, output=results, max_tokens=2, **tiny.SIZES)
    replies = [json.loads(line)["response"]["body"] for line in results.read_text().splitlines()]
    assert [Response.model_validate(r).output_text for r in replies] == ["Yes. No. ", "Yes. "]
