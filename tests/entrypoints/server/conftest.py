import pytest
import serving

REASONING_AND_CALLS = [
    *("<think>", "\nHm", "m.\n", "</think>", "\n\nLet me", " see.\n"),
    *('<tool_call>{"name": "weather", ', '"arguments": {"city"', ': "Oslo"}}</tool_call>'),
    '\n<tool_call>{"name": "time", "arguments": {}}</tool_call>',
]


@pytest.fixture(scope="module")
def agent(params):
    """A server whose model thinks, says "Let me see.", and calls `weather` and `time`."""
    model = serving.saying(params, REASONING_AND_CALLS)
    with serving.on_a_thread(model, tool_call_parser="hermes") as server:
        yield server


@pytest.fixture
def prompts(monkeypatch):
    """The messages and options with which each chat of the test is rendered."""
    from atom_jax.entrypoints.server import preparer

    seen, render = [], preparer.chat_text

    def noting(tokenizer, messages, label, **options):
        seen.append({"messages": messages, **options})
        return render(tokenizer, messages, label, **options)

    monkeypatch.setattr(preparer, "chat_text", noting)
    return seen
