"""Reasoning, content and calls come out the same however the text is cut."""

import itertools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from atom_jax.text.cursor import Kind
from atom_jax.text.deltas import MessageBuilder
from atom_jax.text.markup import (
    HERMES,
    LLAMA,
    MISTRAL,
    QWEN_XML,
    Markup,
    Phase,
    phase_after,
    tool_format_of,
)
from atom_jax.text.reply import ReplyParser, open_call_in
from atom_jax.text.stops import AnswerStopFinder, StopFinder

TOOLS = {"f": {}, "g": {}}
F, G = '{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}', '{"name": "g", "arguments": {}}'
CALL_F, CALL_G = ["f", '{"a": "}\\"</tool_call>"}'], ["g", "{}"]
TAGGED_G = f"<tool_call>\n{G}\n</tool_call>"
OPEN_F = '<tool_call>\n{"name": "f", "arguments": '


def pieces_of(text, cuts):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]


def parse(form, text, cuts=(), cut_short=False, phase=Phase.START, **fields):
    builder = MessageBuilder(Markup(phase, form, TOOLS, **fields))
    *pieces, last = pieces_of(text, cuts)
    reasoning, content, calls = "", "", []
    for delta in [*map(builder.feed, pieces), builder.finish(last, cut_short=cut_short)]:
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for piece in delta.calls:
            if piece.name is not None:
                calls.append([piece.name, ""])
            assert piece.index == len(calls) - 1
            calls[-1][1] += piece.arguments
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (None, " a <think> b ", ("", " a <think> b ", [])),
        (None, "<think>\na < b\n</think>\n\nc ", ("a < b", "c ", [])),
        (None, "<thin", ("", "<thin", [])),
        (HERMES, "1 <tool 2", ("", "1 <tool 2", [])),
        (HERMES, f"<think><tool_call>{G}</think>ok", (f"<tool_call>{G}", "ok", [])),
        (
            HERMES,
            f"Hm.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
            ("", "Hm.", [CALL_F, CALL_G]),
        ),
        (HERMES, '<tool_call>{"arguments": {}, "name": "g"}</tool_call>', ("", "", [CALL_G])),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', ("", "", [CALL_G])),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', ("", "", [CALL_G])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [["f", '{"a']])),
        (HERMES, f"{OPEN_F}{{}}\n</tool_call>\nDone.", ("", "Done.", [["f", "{}"]])),
        (HERMES, f'{OPEN_F}{{"a": [1\n</tool_call> So.', ("", "So.", [["f", '{"a": [1']])),
        (HERMES, f'{OPEN_F}{{"a": 1\n{TAGGED_G}', ("", "", [["f", '{"a": 1'], CALL_G])),
        (
            HERMES,
            f'{OPEN_F}{{"a": "b}}}}\n</tool_call>\n{TAGGED_G}',
            ("", "", [["f", '{"a": "b}}'], CALL_G]),
        ),
        (HERMES, f"<tool_call>{G}}}\n</tool_call>", ("", "", [CALL_G])),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', ("", "", [CALL_G])),
        (HERMES, f"One{TAGGED_G} two {TAGGED_G}three\n", ("", "One two three\n", [CALL_G] * 2)),
        (HERMES, f"<think>Use <tool_call>.\n{TAGGED_G}", ("Use <tool_call>.", "", [CALL_G])),
        (HERMES, f"<think>So{TAGGED_G}{TAGGED_G}Done.", ("So", "Done.", [CALL_G, CALL_G])),
        (LLAMA, f"<think>So<|python_tag|>{G}", ("So", "", [CALL_G])),
        (
            MISTRAL,
            '[TOOL_CALLS]f[ARGS]{"a": [[TOOL_CALLS]g{}',
            ("", "", [["f", '{"a": ['], CALL_G]),
        ),
        (LLAMA, '{"name": "g", "parameters": {}}', ("", "", [CALL_G])),
        (LLAMA, f"<|python_tag|>{F}; {G}", ("", "", [CALL_F, CALL_G])),
        (LLAMA, '{"name": "Ada", "age": 3}', ("", '{"name": "Ada", "age": 3}', [])),
        (LLAMA, '{"name": "f"} is JSON', ("", '{"name": "f"} is JSON', [])),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", ("", "", [CALL_F, CALL_G])),
        (MISTRAL, "So[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g{}", ("", "So", [CALL_G, CALL_G])),
        (MISTRAL, "[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}", ("", "", [CALL_G])),
    ],
)
def test_cut_at_every_position(form, text, expected):
    for cuts in [(), range(len(text)), *([at] for at in range(len(text) + 1))]:
        assert parse(form, text, cuts) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "Wrap each call in <tool_call> and </tool_call> tags."),
        (HERMES, "<tool_call>oops</tool_call>\n"),
        (HERMES, ' <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        (HERMES, '<tool_call>[]</tool_call> <tool_call>{"na'),
        (LLAMA, "<|python_tag|>print({1: 2})"),
        (LLAMA, '[{"name": "f"}, 2]'),
        (MISTRAL, "The [TOOL_CALLS] tag comes before {a call} and [ARGS]."),
    ],
)
def test_text_that_is_no_call_stays_whole(form, text):
    for cuts in [(), range(len(text))]:
        assert parse(form, text, cuts) == ("", text, [])


@pytest.mark.parametrize("one_call", [False, True])
def test_a_call_that_is_cut_off_counts_unless_it_is_left_out(one_call):
    builder = MessageBuilder(Markup(tool_format=HERMES, one_call=one_call))
    delta = builder.finish(TAGGED_G + OPEN_F + "{", cut_short=False)
    assert (len(delta.calls), builder.made_calls) == ((1, True) if one_call else (2, False))


def test_a_call_in_reasoning_that_is_cut_short_is_only_a_draft():
    reasoning = f"Maybe {TAGGED_G} but"
    assert parse(HERMES, f"<think>{reasoning}", cut_short=True) == (reasoning, "", [])


@pytest.mark.parametrize(
    ("header", "prefill", "reply", "expected"),
    [
        ("bot:", "", "\n<think>a</think> b", ("a", "b")),
        ("bot:<think>\n", "", "\na</think> b", ("a", "b")),
        ("bot:<think>\n\n</think>\n\n", "", "<think>a", ("", "<think>a")),
        ("bot:", "<think>\nI will", " add</think> b", (" add", "b")),
        ("bot:<think>\n\n</think>\n\n", "<think>\nI will ", "add</think> b", ("add", "b")),
        ("bot:<think>\n", "I will", " add</think> b", (" add", "b")),
        ("bot:", "<think>a</think>", "\n\nb", ("", "b")),
        ("bot:", "<think>a</think>It is", " b", ("", " b")),
        ("bot:", "It opens with", " <think> b", ("", " <think> b")),
        ("bot:", "It opens with <think>", " b", ("", " b")),
        ("user:<think>a;bot:", "", "b", ("", "b")),
    ],
)
def test_a_reply_begins_where_the_prompt_left_off(header, prefill, reply, expected):
    assert parse(None, reply, phase=phase_after(header + prefill, prefill))[:2] == expected


def test_a_call_that_the_prompt_began_comes_whole():
    text = f'Hm. {OPEN_F}{{"a": 1}}}}\n</tool_call> Done.'
    markup = Markup(tool_format=HERMES, tools=TOOLS)
    for at in range(len("Hm. <tool_call>"), text.index("</tool_call>") + 1):
        fields = {"phase": Phase.ANSWER, "open_call": open_call_in(text[:at], markup)}
        assert parse(HERMES, text[at:], **fields) == ("", "Done.", [["f", '{"a": 1}']])
    assert open_call_in(text, markup) == open_call_in("Use <tool_call> tags", markup) == ""
    assert parse(HERMES, " tags", phase=Phase.ANSWER, open_call="<tool_call>")[1] == " tags"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('{}[]",\\ é<>'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a}"'), inner, max_size=3),
    max_leaves=6,
)
CUTS = st.lists(st.integers(0, 150), max_size=12)


@given(st.lists(st.dictionaries(st.text("ab"), VALUES, max_size=3), min_size=1, max_size=3), CUTS)
def test_any_arguments_come_back(arguments, cuts):
    calls = [json.dumps({"name": "f", "arguments": each}) for each in arguments]
    for form, text in [
        (HERMES, "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)),
        (LLAMA, "; ".join(calls)),
        (MISTRAL, f"[TOOL_CALLS][{', '.join(calls)}]"),
    ]:
        _, content, found = parse(form, text, cuts)
        assert (content, [json.loads(text) for _, text in found]) == ("", arguments)


SCRAPS = [*HERMES.delimiters, LLAMA.opener, MISTRAL.opener, "[ARGS]", "<think>", "</think>", F, G]
SCRAPS += [OPEN_F, '{"name": "f", "arguments": {', '"name"', '"arguments"', '"f"', "f", "word"]
SCRAPS += '{}[]:,;" \n\\<'
REPLIES = st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join)
MARKUPS = st.builds(
    Markup, st.sampled_from(Phase), st.sampled_from([HERMES, LLAMA, MISTRAL, None]), st.just(TOOLS)
)
STOPS = st.lists(st.sampled_from([*'"{}<f \n', "word", "rd<", "} ", "ff", "name"]), max_size=3)


def spans_of(markup, text, cuts=(), cut_short=False):
    parser = ReplyParser(markup)
    spans = [span for piece in pieces_of(text, cuts) for span in parser.feed(piece)]
    return spans + parser.finish(cut_short=cut_short)


def kinds_of(spans):
    """Each character's."""
    return [span.kind for span in spans for _ in range(span.start, span.end)]


def check_every_character_is_accounted_for(markup, text, cuts, cut_short):
    spans = spans_of(markup, text, cuts, cut_short)
    assert kinds_of(spans) == kinds_of(spans_of(markup, text, (), cut_short))
    assert "".join(text[span.start : span.end] for span in spans) == text

    def written(kind):
        return "".join(text[span.start : span.end] for span in spans if span.kind is kind)

    whole = parse(markup.tool_format, text, (), cut_short, markup.phase)
    assert parse(markup.tool_format, text, cuts, cut_short, markup.phase) == whole
    reasoning, content, calls = whole
    assert reasoning.strip() == written(Kind.REASONING).strip()
    assert "".join(content.split()) == "".join(written(Kind.CONTENT).split())
    assert len(calls) == [span.kind for span in spans].count(Kind.CALL)
    assert not written(Kind.GAP).strip()
    if not calls:  # then only the reasoning's tags are markup
        assert "".join(written(Kind.MARKUP).split()) in (
            "",
            "<think>",
            "</think>",
            "<think></think>",
        )
    if not calls and not written(Kind.MARKUP) and markup.phase in (Phase.START, Phase.ANSWER):
        assert content == text


@settings(max_examples=400)
@given(MARKUPS, REPLIES, CUTS | st.just(range(300)), st.booleans())
def test_any_reply_cut_anywhere_is_accounted_for(markup, text, cuts, cut_short):
    check_every_character_is_accounted_for(markup, text, cuts, cut_short)


def check_stops_are_found_in_content_only(markup, text, cuts, stops):
    finder, found, settled = AnswerStopFinder(stops, markup), [], 0
    for piece in pieces_of(text, cuts):
        new = finder.feed(piece)
        assert all(match.start >= settled for match in new)
        found, settled = found + new, finder.settled
    found += finder.finish(cut_short=False)
    kinds = kinds_of(spans_of(markup, text))
    assert set(found) == {
        (start + len(stop), start, stop)
        for stop in stops
        for start in range(len(text))
        if text.startswith(stop, start) and set(kinds[start : start + len(stop)]) == {Kind.CONTENT}
    }
    # The server parses the text that the engine has cut, and must agree with it. It cannot if the
    # cut falls in the very tag that ended broken arguments.
    if found and (Kind.ARGUMENTS, Kind.CONTENT) not in itertools.pairwise(kinds):
        for end in (min(found).start, min(found).end):
            assert kinds_of(spans_of(markup, text[:end])) == kinds[:end]


@settings(max_examples=300)
@given(MARKUPS, REPLIES, CUTS, STOPS)
@example(Markup(tool_format=HERMES), f'{OPEN_F}"f"<tool_call>', [], ["<"])
def test_stops_are_found_in_content_only(markup, text, cuts, stops):
    check_stops_are_found_in_content_only(markup, text, cuts, stops)


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=4), st.lists(st.text("abc")))
def test_only_what_may_begin_a_stop_is_held_back(stops, pieces):
    finder, text = StopFinder(stops), ""
    for piece in pieces:
        finder.feed(piece)
        text += piece
        begins = [at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops)]
        assert finder.settled == min(begins, default=len(text))


def test_a_template_shows_its_format():
    templates = ["<tool_call>", "Environment: ipython", "[TOOL_CALLS]", "<tool_call><function=", ""]
    assert list(map(tool_format_of, templates)) == [HERMES, LLAMA, MISTRAL, QWEN_XML, None]
