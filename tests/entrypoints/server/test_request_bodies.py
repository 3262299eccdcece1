"""Any body, and any conversation, is either accepted or refused with a message. No model runs."""

import dis
import json

import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from atom_jax.entrypoints.server import chat, completions, protocol
from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.translated import routes
from atom_jax.entrypoints.server.translated.anthropic_request import MessagesRequest
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.entrypoints.server.transport import ApiError
from atom_jax.text.chat import chat_text

WORDS = ["", "go", "f", "auto", "required", "none", "text", "function", "object", "json_object"]
WORDS += ["json_schema", "user", "assistant", "tool", "{}", "{", "[1]", "5", "<think>", "\ud800"]
WORDS += ["<tool_call>", "\0", "²", "é\n", "[" * 2000, "9" * 5000]
KEYS = ["type", "name", "function", "arguments", "parameters", "strict", "role", "content", "text"]
KEYS += ["tool_calls", "json", "regex", "choice", "grammar", "json_schema", "schema", "properties"]
KEYS += ["include_usage", "enable_thinking", "bos_token", "options", "$ref", "5", "²", "\ud800"]
NUMBERS = [-1, 0, 1, 2, 5, 600, 2**31, 2**64, -(2**64), 10**400, 0.5, 1e300, float("nan")]
SCALARS = st.sampled_from([None, True, False, *NUMBERS, *WORDS])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)


def mostly(usual):
    """One fault at a time gets further than many."""
    usual = usual if isinstance(usual, st.SearchStrategy) else st.sampled_from(usual)
    return st.integers(0, 9).flatmap(lambda draw: VALUES if draw == 9 else usual)


def record(**fields):
    return mostly(st.fixed_dictionaries({name: mostly(each) for name, each in fields.items()}))


CALLS = record(type=["function"], function=record(name=["f"], arguments=['{"a": 1}', {}, *WORDS]))
PARTS = st.lists(record(type=["text"], text=WORDS), max_size=2)
MESSAGES = st.lists(
    record(role=["user", "assistant", "tool", "developer"], content=st.sampled_from(WORDS) | PARTS)
    | record(role=["assistant"], content=[None, "go"], tool_calls=st.lists(CALLS, max_size=2)),
    min_size=1,
    max_size=3,
)
TOOLS = record(
    type=["function"],
    function=record(name=["f"], strict=[True, False], parameters=[{}, {"required": ["a"]}]),
)
TEMPLATES = [
    tiny.CHAT_TEMPLATE,
    "{{ messages | tojson }}",
    "{% for m in messages %}{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ c.type + c.function.name + c.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
]


def bodies(kind, **fields):
    others = st.dictionaries(st.sampled_from(list(kind.model_fields)), SCALARS | VALUES, max_size=2)
    both = st.tuples(st.fixed_dictionaries(fields), others)
    return both.map(lambda parts: (kind, parts[0] | parts[1]))


BODIES = st.one_of(
    bodies(protocol.Completion, prompt=mostly(["go", [5, 6], ["go", "é"]]), echo=st.booleans()),
    bodies(protocol.Chat, messages=MESSAGES, continue_final_message=st.booleans()),
    bodies(
        protocol.Chat,
        messages=st.just([{"role": "user", "content": "go"}]),
        tools=st.lists(TOOLS, max_size=1),
        tool_choice=mostly(["auto", "required"]),
    ),
)

ROLES = ["user", "assistant", "system"]
ITEMS = (
    record(role=ROLES, content=PARTS)
    | record(type=["reasoning"], content=PARTS)
    | record(type=["function_call"], call_id=WORDS, name=["f"], arguments=WORDS)
    | record(type=["function_call_output"], output=WORDS)
)
BLOCKS = (
    record(type=["text", "thinking"], text=WORDS, thinking=WORDS)
    | record(type=["tool_use"], id=WORDS, name=["f"], input=[{"a": 1}])
    | record(type=["tool_result"], tool_use_id=WORDS, content=PARTS)
)
TURNS = record(role=ROLES, content=st.lists(BLOCKS, max_size=2))
TRANSLATED_BODIES = bodies(ResponsesRequest, input=st.lists(ITEMS, max_size=3)) | bodies(
    MessagesRequest, messages=st.lists(TURNS, max_size=3)
)


@pytest.fixture(scope="module")
def preparer(params):
    with tiny.engine(params) as llm:
        yield Preparer(llm._inputs(), Settings(served_model_name=["m"], tool_call_parser="hermes"))


def assert_raised_on_purpose(error):
    """An error from Python's own operations, or from inside a library, names no field."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    code = trace.tb_frame.f_code
    assert trace.tb_frame.f_globals["__name__"].startswith("atom_jax."), repr(error)
    assert code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"], repr(error)


def check_body(preparer, kind, body):
    try:
        request = preparer.parse(kind, body)
        {protocol.Chat: chat, protocol.Completion: completions}.get(kind, routes).prepare(
            preparer, request
        )
    except ApiError as refusal:
        assert refusal.response().status_code in (400, 404)
    except (ValueError, TypeError) as refusal:
        assert_raised_on_purpose(refusal)


def check_conversation(tokenizer, messages, template):
    try:
        text = chat_text(tokenizer, messages, "The chat", chat_template=template)
    except (ValueError, TypeError) as refusal:
        assert str(refusal).startswith("The chat")
    else:
        for message in messages:
            for call in message.get("tool_calls") or ():
                name = call.get("function", call)["name"]
                assert name in text or json.dumps(name, ensure_ascii=False) in text


@given(BODIES)
@example((protocol.Completion, {"prompt": []}))
@example((protocol.Completion, {"prompt": "go", "logit_bias": {"9" * 5000: 1}}))
@example((protocol.Completion, {"prompt": "go", "guided_regex": "\ud800"}))
def test_any_body_is_accepted_or_refused_by_name(preparer, case):
    check_body(preparer, *case)


@given(TRANSLATED_BODIES)
def test_so_is_any_body_of_the_other_apis(preparer, case):
    check_body(preparer, *case)


def test_a_body_that_takes_no_place_in_a_queue_is_still_counted(preparer):
    request = preparer.parse(protocol.Completion, {"prompt": ["go", "go"], "n": 5000})
    with pytest.raises(ApiError) as refusal:
        completions.prepare(preparer, request)
    assert "1 to 8192 sequences" in refusal.value.body["error"]["message"]


@given(MESSAGES, st.sampled_from(TEMPLATES))
@example([{"role": "a", "tool_calls": [{"name": "f", "arguments": "[" * 2000}]}], TEMPLATES[0])
def test_any_conversation_shows_its_calls_or_is_refused_by_name(params, messages, template):
    check_conversation(params.tokenizer, messages, template)
