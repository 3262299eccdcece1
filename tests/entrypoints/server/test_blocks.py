"""However a reply's tokens are grouped into results, its blocks are the same. No model runs."""

import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from atom_jax.entrypoints.server.preparer import Preparer
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.translated import routes
from atom_jax.entrypoints.server.translated.responses_request import ResponsesRequest
from atom_jax.runner import RowLogprobs
from atom_jax.text.cursor import Kind

CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
PARTS = ["<think>", "</think>", CALL, CALL[:35], "<tool", "go", "é€", " ", "\n"]
BODY = {"input": "go", "tools": [{"type": "function", "name": "f"}], "top_logprobs": 1}


@pytest.fixture(scope="module")
def preparer(params):
    with tiny.engine(params) as llm:
        yield Preparer(llm._inputs(), Settings(served_model_name=["m"], tool_call_parser="hermes"))


def written(preparer, text, tokens_a_result):
    writer = routes.prepare(preparer, ResponsesRequest.parse(BODY))
    state, row = writer.chat.state, RowLogprobs(-1.0, 1, [5], [-1.0])
    for count, token in enumerate(tiny.byte_ids(text), 1):
        state.sequences[0].advance(token, row, None)
        if count % tokens_a_result == 0:
            writer.events(state.output())
    state.sequences[0].advance(tiny.ID["</s>"], row, "stop")
    writer.events(state.output())
    blocks = [(b.kind, b.name, b.text, b.logprobs, b.is_cut) for b in writer.blocks]
    return blocks, writer.num_reasoning_tokens


@given(st.lists(st.sampled_from(PARTS), max_size=7).map("".join), st.integers(1, 5))
@example(f"go {CALL}go", 1)
def test_streamed_blocks_are_the_whole_replys(preparer, text, tokens_a_result):
    blocks, reasoning_tokens = written(preparer, text, 10_000)
    assert written(preparer, text, tokens_a_result) == (blocks, reasoning_tokens)
    reasoning = "".join(text for kind, _, text, *_ in blocks if kind is Kind.REASONING)
    assert reasoning_tokens == len(reasoning.encode())  # a token for each byte
    for kind, _, said, logprobs, _ in blocks:
        if kind is Kind.CONTENT:
            assert bytes(entry["bytes"][0] for entry in logprobs).strip() == said.encode().strip()


def test_text_after_a_call_keeps_its_place(preparer):
    blocks, _ = written(preparer, f"a{CALL}b", 10_000)
    assert [text for _, _, text, *_ in blocks] == ["a", '{"a": 1}', "b"]
