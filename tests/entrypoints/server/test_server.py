"""A real server process with SmolLM2, through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest
import serving
import tiny
from serving import user

from atom_jax import SamplingParams
from atom_jax.entrypoints.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

# One bucket of each kind, to compile little.
SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
TEXTS = ["The capital of France is", "Café 😀 means"]


@pytest.fixture(scope="module")
def server():
    flags = [f"--{name}={value}" for name, value in SIZES.items()]
    flags += ["--model", tiny.SMOLLM, "--enforce-eager", "--served-model-name", "m", "alias"]
    with serving.process("atom_jax.entrypoints.openai_server", *flags) as started:
        yield started


@pytest.fixture(scope="module")
def offline():
    with tiny.engine(tiny.SMOLLM, **SIZES) as llm:
        yield llm


def test_completions_streamed_whole_and_offline(server, offline):
    fields = {"n": 2, "seed": 7, "max_tokens": 12, "stop": [" the ", "\n"], "logprobs": 2}
    fields |= {"temperature": 0.9, "frequency_penalty": 0.5, "logit_bias": {"30": -5}}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 2}
    outputs = offline.generate(TEXTS, SamplingParams(**fields, **extra), use_tqdm=False)
    expected = [completion for output in outputs for completion in output.outputs]
    assert len({completion.text for completion in expected}) == 4

    create = server.client.completions.create
    for prompt in (TEXTS, [output.prompt_token_ids for output in outputs]):
        whole = create(model="m", prompt=prompt, **fields, extra_body=extra)
        assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
            (index, completion.text, completion.finish_reason)
            for index, completion in enumerate(expected)
        ]
    assert whole.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in expected)

    chunks = list(create(model="alias", prompt=TEXTS, stream=True, **fields, extra_body=extra))
    assert {(chunk.id, chunk.model, chunk.usage) for chunk in chunks} == {(chunks[0].id, "m", None)}
    for choice, completion in zip(whole.choices, expected, strict=True):
        *pieces, last = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert not any(piece.finish_reason for piece in pieces)
        assert last.finish_reason == choice.finish_reason
        assert "".join(piece.text for piece in [*pieces, last]) == choice.text
        for name in ("tokens", "text_offset"):
            joined = [x for piece in [*pieces, last] for x in getattr(piece.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)
        total = sum(choice.logprobs.token_logprobs)
        assert total == pytest.approx(completion.cumulative_logprob, abs=1e-3)


def test_chat_streamed_whole_and_offline(server, offline):
    messages = user("Name a river.")
    sampling = SamplingParams(seed=1, max_tokens=10, logprobs=0)
    (expected,) = offline.chat(messages, sampling, use_tqdm=False)
    fields = {"model": "m", "messages": messages, "seed": 1, "max_completion_tokens": 10}
    whole = server.client.chat.completions.create(**fields, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).startswith(expected.text.encode())
    assert {len(entry.top_logprobs) for entry in entries} == {3}
    total = expected.outputs[0].cumulative_logprob
    assert sum(entry.logprob for entry in entries) == pytest.approx(total, abs=1e-3)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(**fields, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    cached = last.usage.prompt_tokens_details.cached_tokens
    assert cached == (len(expected.prompt_token_ids) - 1) // 16 * 16 > 0


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_as_an_evaluation_harness_does(server, offline, max_tokens):
    tokenizer, text = offline.get_tokenizer(), "Rivers flow south, and so do the geese in autumn."
    ids = tokenizer.encode(text * 2)
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    (choice,) = server.client.completions.create(model="m", prompt=[ids], **fields).choices
    found = choice.logprobs
    assert choice.text == "".join(found.tokens)
    assert choice.text.startswith(text * 2)
    assert len(found.tokens) == len(ids) + max_tokens
    assert found.text_offset == [len("".join(found.tokens[:i])) for i in range(len(found.tokens))]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    (scored,) = tiny.run(offline, ids, max_tokens=0, prompt_logprobs=0)
    expected = [e[t].logprob for e, t in zip(scored.prompt_logprobs[1:], ids[1:], strict=True)]
    assert found.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=1e-3)


def test_parsing_into_a_pydantic_model(server):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    fields = {"model": "m", "messages": user("Describe Paris in JSON."), "temperature": 0}
    reply = server.client.chat.completions.parse(**fields, response_format=City, max_tokens=50)
    assert reply.choices[0].message.parsed.name == "Paris"
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**fields, response_format=City, max_tokens=4)


def test_a_required_call_by_a_model_that_knows_no_format(server):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    fields = {"model": "m", "messages": user("Weather in Paris?"), "temperature": 0, "tools": tools}
    fields |= {"tool_choice": "required", "max_tokens": 40}
    (whole,) = server.client.chat.completions.create(**fields).choices
    with server.client.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_models_and_tokens(server, offline):
    assert [model.id for model in server.client.models.list()] == ["m", "alias"]
    assert server.client.models.retrieve("alias").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="not served here"):
        server.client.completions.create(model="other", prompt="go")
    tokenizer = offline.get_tokenizer()
    ids = tokenizer.encode(TEXTS[1])
    _, reply = server.call("/tokenize", {"prompt": TEXTS[1]})
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 1024)
    assert server.call("/detokenize", {"tokens": ids}) == (200, {"prompt": TEXTS[1]})
    chat = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    assert server.call("/tokenize", {"messages": user("Hi")})[1]["tokens"] == chat


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_the_load_generator(server, capsys, endpoint):
    flags = ["--base-url", server.url, "--endpoint", endpoint, "--num-prompts", "3", "--ignore-eos"]
    flags += ["--input-len", "5", "--request-rate", "50", "--max-concurrency", "2"]
    before = server.metrics()
    assert main(["bench", "serve", *flags, "--output-len", "4"]) == 0
    report, after = json.loads(capsys.readouterr().out), server.metrics()
    assert (report["completed"], report["failed"], report["output_tokens"]) == (3, 0, 12)
    assert report["prompt_tokens"] == after["prompt_tokens_total"] - before["prompt_tokens_total"]
    assert 0 < report["time_to_first_token_ms"]["p50"] < report["latency_ms"]["p99"]

    assert main(["bench", "serve", *flags, "--output-len", "4000"]) == 1
    assert "3 requests failed. The first: ValueError: HTTP 400" in capsys.readouterr().err
