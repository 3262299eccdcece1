"""The replies of Qwen3.5, GLM, Gemma 4, DeepSeek and gpt-oss, however their text is cut."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_reply_parser import CUTS, pieces_of, spans_of

from atom_jax.text import markup as tags
from atom_jax.text.deltas import MessageBuilder
from atom_jax.text.markup import Markup, Phase, phase_after, reasoning_format_of, tool_format_of
from atom_jax.text.reply_grammar import enforce

STRING = {"type": "string"}
PROPERTIES = {"city": STRING, "zip": {"$ref": "#/$defs/Zip"}, "days": {"type": "integer"}}
PROPERTIES |= {"note": {"anyOf": [STRING, {"type": "null"}]}, "loop": {"$ref": "#/properties/loop"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Zip": STRING}}
QUOTE = tags.GEMMA_QUOTE


def plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def qwen(calls):
    def one(arguments):
        values = "".join(
            f"<parameter={k}>\n{plain(v)}\n</parameter>\n" for k, v in arguments.items()
        )
        return f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>"

    return "<think>\nHm.\n</think>\n\nSo.\n\n" + "\n".join(map(one, calls))


def glm(calls):
    def one(arguments):
        values = (
            f"<arg_key>{k}</arg_key><arg_value>{plain(v)}</arg_value>" for k, v in arguments.items()
        )
        return f"<tool_call>f{''.join(values)}</tool_call>"

    return "<think>Hm.</think>So." + "".join(map(one, calls))


def gemma(calls):
    written = (f"<|tool_call>call:f{in_gemma(each)}<tool_call|>" for each in calls)
    return "<|channel>thought\nHm.\n<channel|>So." + "".join(written)


def deepseek(one):
    def write(calls):
        each = (f"{tags.CALL_BEGIN}{one(json.dumps(call))}{tags.CALL_END}" for call in calls)
        return f"<think>Hm.</think>So.{tags.CALLS_BEGIN}{''.join(each)}{tags.CALLS_END}"

    return write


def harmony(calls):
    header = "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    said = "<|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
    written = (f"{header}{json.dumps(each)}<|call|>" for each in calls)
    return f"<|channel|>analysis<|message|>Hm.<|end|>{said}{''.join(written)}"


# By the name of the tool parser: the format of reasoning, and a writer of whole replies.
FORMATS = {
    "qwen3_xml": (tags.THINK, qwen),
    "glm47": (tags.THINK, glm),
    "gemma4": (tags.GEMMA_REASONING, gemma),
    "deepseek_v3": (
        tags.THINK,
        deepseek(lambda a: f"function{tags.SEPARATOR}f\n```json\n{a}\n```"),
    ),
    "deepseek_v31": (tags.THINK, deepseek(lambda a: f"f{tags.SEPARATOR}{a}")),
    "openai": (tags.HARMONY_REASONING, harmony),
}


def markup_of(name, phase=Phase.START):
    return Markup(phase, tags.TOOL_FORMATS[name], {"f": SCHEMA}, reasoning_format=FORMATS[name][0])


def read(markup, text, cuts=(), cut_short=False):
    builder, calls = MessageBuilder(markup), {}
    *pieces, last = pieces_of(text, cuts)
    deltas = [*map(builder.feed, pieces), builder.finish(last, cut_short=cut_short)]
    for piece in (piece for delta in deltas for piece in delta.calls):
        calls[piece.index] = calls.get(piece.index, "") + piece.arguments
    reasoning, content = (
        "".join(getattr(d, part) for d in deltas) for part in ("reasoning", "content")
    )
    return reasoning, content, list(calls.values()), builder.made_calls


TEXT = st.text('0{}[]:,"\\ é<>\n', max_size=8)
NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
OPTIONAL = {"city": TEXT, "zip": TEXT, "days": st.integers(), "note": st.none() | st.just("007")}
ARGUMENTS = st.fixed_dictionaries({}, optional=OPTIONAL | {"loop": st.lists(NESTED, max_size=2)})


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2), CUTS | st.just(range(900)))
def test_any_arguments_come_back_as_json(name, calls, cuts):
    reasoning, content, found, made = read(markup_of(name), FORMATS[name][1](calls), cuts)
    assert (reasoning, content, made) == ("Hm.", "So.", True)
    assert list(map(json.loads, found)) == calls


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_is_cut_short_gives_no_call_that_lacks_arguments(name):
    arguments = {"city": "Oslo", "days": 12}
    text = FORMATS[name][1]([arguments])
    for end in range(len(text)):
        _, _, found, made = read(markup_of(name), text[:end], cut_short=True)
        assert not made or list(map(json.loads, found)) == [arguments]


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_string_streams_before_its_call_ends(name):
    text = FORMATS[name][1]([{"city": "Oslo and Bergen"}])
    delta = MessageBuilder(markup_of(name)).feed(text[: text.index("and")])
    assert delta.calls[0].arguments == '{"city": "Oslo'


@pytest.mark.parametrize(("name", "model_type"), [("qwen3_xml", "qwen3_5"), ("gemma4", "gemma4")])
def test_transformers_reads_the_same(name, model_type):
    from types import SimpleNamespace

    from transformers.cli.serving.utils import get_response_template
    from transformers.utils.chat_parsing import parse_response

    text = FORMATS[name][1]([{"city": 'O "slo"', "days": 3}, {"city": "3"}])
    template = get_response_template(SimpleNamespace(), SimpleNamespace(model_type=model_type))
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    theirs = parse_response(text, template, prefix="", tools=tools)
    reasoning, content, calls, _ = read(markup_of(name), text)
    assert (reasoning, content) == (theirs["reasoning_content"], theirs["content"])
    assert list(map(json.loads, calls)) == [
        call["function"]["arguments"] for call in theirs["tool_calls"]
    ]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen3_xml", "Use <tool_call> <function tags.", "Use <tool_call> <function tags.", []),
        (
            "qwen3_xml",
            "<tool_call><function=f><parameter=a>\nTrue\n<parameter=days>\nsoon\n</function></tool_call>",
            "",
            ['{"a": true, "days": "soon"}'],
        ),
        ("qwen3_xml", '<tool_call>{"name": "f", "arguments": {}}</tool_call>', "", ["{}"]),
        ("glm47", "A <tool_call> opens it.", "A <tool_call> opens it.", []),
        (
            "glm47",
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>NaN</arg_value>\n</tool_call>",
            "",
            ['{"a": "NaN"}'],
        ),
        (
            "gemma4",
            '<|tool_call>call:f{a:None, "b": "}", c:word}<tool_call|>',
            "",
            ['{"a": null, "b": "}", "c": "word"}'],
        ),
        ("openai", " to=functions.f<|channel|>commentary json<|message|>{}", "", ["{}"]),
        ("openai", "<|channel|>final<|message|>Send it to=me<|return|>", "Send it to=me", []),
        ("openai", "No header.", "No header.", []),
    ],
)
def test_what_models_write_besides(name, text, content, calls):
    for cuts in ((), range(len(text))):
        assert read(markup_of(name), text, cuts) == ("", content, calls, bool(calls))


SCRAPS = [
    "f",
    "call:",
    "<function=f>",
    "</function>",
    "<parameter=city>",
    "<parameter=a>",
    "</parameter>",
]
SCRAPS += ["thought", "analysis", "to=f", "```json", "<think>", "</think>", *'{}[]:," \n<1']


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.data(), CUTS | st.just(range(300)), st.sampled_from(Phase))
def test_any_text_reads_the_same_in_pieces_and_is_all_accounted_for(name, data, cuts, phase):
    markup, whole = markup_of(name, phase), FORMATS[name][1]([{"city": "x", "days": 1}])
    parts = st.builds(
        lambda a, b: whole[a : a + b], st.integers(0, len(whole)), st.integers(0, 200)
    )
    text = "".join(data.draw(st.lists(st.sampled_from(markup.tags + SCRAPS) | parts, max_size=12)))
    assert read(markup, text, cuts) == read(markup, text)
    assert "".join(text[span.start : span.end] for span in spans_of(markup, text, cuts)) == text


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_that_writes_such_replies_shows_their_formats(name):
    reasoning_format, write = FORMATS[name]
    template = write([{"city": "x"}])
    assert (tool_format_of(template), reasoning_format_of(template)) == (
        tags.TOOL_FORMATS[name],
        reasoning_format,
    )


def test_where_gemmas_prompt_leaves_off():
    endings = "", "<|channel>thought\n", "<|channel>thought\n<channel|>"
    phases = [phase_after(f"<|turn>model\n{end}", tags=tags.GEMMA_REASONING) for end in endings]
    assert phases == [Phase.START, Phase.REASONING_OPENED, Phase.ANSWER]


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31", "openai"])
def test_a_required_call_is_enforced_as_the_model_would_write_it(name):
    """On bytes alone: the tiny tokenizer takes the bars in DeepSeek's tags for spaces."""
    from llguidance import LLMatcher, LLTokenizer

    markup = dataclasses.replace(markup_of(name), tools={"f": {"const": {"a": 1}}}, must_call=True)
    grammar, tokenizer = enforce(markup, None, False, {}).grammar, LLTokenizer("byte")

    def is_accepted(arguments):
        text = FORMATS[name][1]([arguments]).removesuffix(tags.END_CALL)
        text = text.replace("<|start|>assistant<|channel|>commentary<|message|>So.<|end|>", "")
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return (
            matcher.consume_tokens(list(text.replace("So.", "").encode()))
            and matcher.is_accepting()
        )

    assert is_accepted({"a": 1})
    assert not is_accepted({"a": 2})
