"""Anthropic's Messages API, as its SDK reads it and as its types define it."""

import json
import re
from typing import Literal

import anthropic
import pydantic
import pytest
import serving
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from serving import user

PATH = "/v1/messages"
GO = {"model": "m", "messages": user("go"), "max_tokens": 32_000}
GREEDY = {"temperature": 0}
TIME = {"name": "time", "input_schema": {"type": "object", "additionalProperties": False}}
WEATHER = {"name": "weather", "input_schema": {"type": "object"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Köln"]


def essence(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    usage = message.usage
    counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
    return blocks, message.stop_reason, message.stop_sequence, counts


def ask(server, **fields):
    """The message, once it is known to fit the SDK's types and to be the same streamed."""
    fields = GO | GREEDY | fields
    status, whole = server.call(PATH, fields)
    assert status == 200, whole
    with server.anthropic.messages.stream(**GO, extra_body=fields) as stream:
        streamed = stream.get_final_message()
    message = Message.model_validate(whole)
    assert essence(streamed) == essence(message)
    return message


def test_reasoning_a_text_and_calls(agent):
    blocks, reason, _, (_, made) = essence(ask(agent, tools=[WEATHER, TIME]))
    assert blocks == [
        {"type": "thinking", "thinking": "Hmm.", "signature": "unsigned"},
        {"type": "text", "text": "Let me see."},
        {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "name": "time", "input": {}},
    ]
    assert (reason, made) == ("tool_use", 11)
    eager = WEATHER | {"eager_input_streaming": True}
    events = [
        EVENT.validate_python(e) for e in agent.events(PATH, GO | GREEDY | {"tools": [eager]})
    ]
    names = " ".join(event.type.removeprefix("content_block_") for event in events)
    assert re.fullmatch("message_start (start (delta )+stop ){4}message_delta message_stop", names)
    pieces = [
        e.delta.partial_json for e in events if getattr(e, "index", 0) == 2 and hasattr(e, "delta")
    ]
    assert json.loads("".join(pieces)) == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "tool", "name": "time"}, ["time"]),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice(agent, choice, names):
    message = ask(agent, tools=[WEATHER, TIME], tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_a_reply_and_its_results_go_back_into_the_template(agent, prompts):
    first = ask(agent, tools=[WEATHER, TIME])
    ids = [block.id for block in first.content[2:]]
    results = [
        {"type": "text", "text": "Here.", "cache_control": {"type": "ephemeral"}},
        {
            "type": "tool_result",
            "tool_use_id": ids[0],
            "content": [{"type": "text", "text": "Rain"}],
        },
        {"type": "tool_result", "tool_use_id": ids[1], "content": "No clock", "is_error": True},
    ]
    messages = [*user("go"), {"role": "assistant", "content": first.content}, *user(results)]
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")
    ]
    fields = {"model": "m", "messages": messages, "system": system, "tools": [TIME]}
    count = agent.anthropic.messages.count_tokens(**fields).input_tokens
    system, _, answer, *rest = prompts[-1]["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert (answer["reasoning"], answer["content"]) == ("Hmm.", "Let me see.")
    assert answer["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}
    found = [(each.get("tool_call_id"), each["content"]) for each in rest]
    assert found == [(ids[0], "Rain"), (ids[1], "Error:\nNo clock"), (None, "Here.")]
    for _ in range(2):
        usage = agent.anthropic.messages.create(**fields, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == count


def test_the_sdk_parses_a_structured_reply(agent):
    fields = GO | {"max_tokens": 200, "output_format": Place, "extra_body": GREEDY}
    assert agent.anthropic.messages.parse(**fields).parsed_output == Place(city="Köln")
    with agent.anthropic.messages.stream(**fields) as stream:
        assert stream.get_final_message().parsed_output == Place(city="Köln")


def test_why_a_reply_stops(agent):
    stopped = ask(agent, stop_sequences=["Hm", " see"])
    assert (stopped.content[1].text, *essence(stopped)[1:3]) == ("Let me", "stop_sequence", " see")
    assert ask(agent).stop_reason == "end_turn"
    assert essence(ask(agent, max_tokens=0))[:2] == ([], "max_tokens")
    assert ask(agent, messages=user("a" * 490)).stop_reason == "model_context_window_exceeded"
    cut = ask(agent, tools=[WEATHER], max_tokens=8)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {"INVALID_JSON": '{"city"'})


def test_a_final_message_of_the_assistant_is_continued(agent, prompts):
    message = ask(agent, messages=[*user("go"), {"role": "assistant", "content": "I say:"}])
    assert prompts[0]["continue_final_message"]
    assert [block.type for block in message.content] == ["text"]  # it began inside the answer


def test_thinking_reaches_the_template(agent, prompts):
    ask(agent, thinking={"type": "disabled"}, max_tokens=1)
    assert prompts[-1]["enable_thinking"] is False
    assert ask(agent, thinking={"type": "enabled", "budget_tokens": 1}).content[0].thinking == "Hm"
    hidden = {"type": "adaptive", "display": "omitted"}
    message = ask(agent, thinking=hidden, output_config={"effort": "high"})
    assert (prompts[-1]["enable_thinking"], prompts[-1]["reasoning_effort"]) == (True, "high")
    assert [block.type for block in message.content] == ["text"]


CALL = {"type": "tool_use", "id": "a", "name": "time", "input": {}}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (PATH, b"{", 400, "not JSON"),
        (PATH, GO | {"model": "claude"}, 404, "Use 'm'"),
        (PATH, GO | {"messages": user([{"type": "image"}])}, 400, "messages.0.content.0: .*'text'"),
        (PATH, GO | {"messages": [{"role": "assistant", "content": [CALL]}]}, 400, "tool_result"),
        (PATH, GO | {"messages": user("a" * 600)}, 400, "maximum context length"),
        (PATH, GO | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "no built-in"),
        (PATH, GO | {"tool_choice": {"type": "tool"}}, 400, "needs a name"),
        (PATH, GO | {"tool_choice": {"type": "any"}}, 400, "no tool is offered"),
        (PATH, GO | {"stop_sequences": ["x"] * 65}, 400, "at most 64"),
        (PATH, GO | {"output_config": {"format": "a" * (1 << 20)}}, 400, "--max-schema-bytes"),
        (PATH, GO | {"container": "c"}, 400, "runs no code"),
        (f"{PATH}/batches", GO, 404, "Not Found"),
    ],
)
def test_refusals_have_anthropics_shape(agent, plans, path, body, status, message):
    found, reply = agent.call(path, body)
    error = ErrorResponse.model_validate(reply).error
    assert (found, error.type) == (
        status,
        "not_found_error" if status == 404 else "invalid_request_error",
    )
    assert re.search(message, error.message)
    assert not plans


def test_a_stream_that_fails_says_so(agent):
    impossible = {"structured_outputs": {"regex": "a"}, "allowed_token_ids": [9]}
    with pytest.raises(anthropic.APIStatusError, match="left no token"):
        list(agent.anthropic.messages.create(**GO, stream=True, extra_body=impossible))


def test_the_key_comes_in_anthropics_header(params):
    with serving.on_a_thread(params, api_key=["key"]) as server:
        fields = {"model": "m", "messages": user("go")}
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            server.anthropic.messages.count_tokens(**fields)
        assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
        assert (
            server.anthropic.with_options(api_key="key")
            .messages.count_tokens(**fields)
            .input_tokens
        )
