import json

import jsonschema
import pytest
import tiny
from serving import user

import atom_jax
from atom_jax.research import fitting
from atom_jax.runner import memory

CONFIGS = tiny.ROOT / "benchmarks" / "configs"
SCHEMA = {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2}


@pytest.fixture
def chat(params):
    with atom_jax.OfflineChat(params, tensor_parallel_size="auto", **tiny.SIZES) as client:
        yield client


def test_replies_are_greedy_in_order_and_counted(chat, params):
    conversations = [user("Rivers flow south"), user("go")]
    replies = chat.batch_infer(conversations, max_tokens=5)
    assert replies == [chat.infer(turns, max_completion_tokens=5) for turns in conversations]
    for turns, (text, metadata, nothing) in zip(conversations, replies, strict=True):
        options = {"add_generation_prompt": True, "enable_thinking": False}
        ids = params.tokenizer.apply_chat_template(turns, **options)["input_ids"]
        assert text == tiny.run(chat.llm, ids, max_tokens=5)[0].text
        assert metadata["prompt"].endswith("assistant:<think></think>")
        assert (metadata["prompt_tokens"], metadata["completion_tokens"]) == (len(ids), 5)
        assert nothing is None
    prompts = sum(metadata["prompt_tokens"] for _, metadata, _ in replies)
    assert replies.totals == {"prompt_tokens": prompts, "completion_tokens": 10, "num_requests": 2}
    assert chat.batch_infer([]) == []


def test_a_schema_is_given_or_named(chat):
    atom_jax.register_schema("letters", SCHEMA)
    forms = SCHEMA, json.dumps(SCHEMA), "letters"
    (text,) = {chat.batch_infer([user("go")], json_template=form)[0][0] for form in forms}
    jsonschema.validate(json.loads(text), SCHEMA)
    with pytest.raises(ValueError, match=r"No schema is named 'ner'.*'letters'.*register_schema"):
        chat.batch_infer([user("go")], json_template="ner")


@pytest.mark.parametrize(
    ("model", "gigabytes", "options", "devices"),
    [
        ("llama-3.1-8b", 80, {}, 1),
        ("llama-3.1-8b", 16, {}, 2),  # 16 GB of weights
        ("llama-2-70b", 60, {}, 4),  # 138 GB; 3 would hold it, but does not divide the heads
        ("llama-2-70b", 60, {"quantization": "int4"}, 1),
        ("llama-2-70b", 16, {}, None),
    ],
)
def test_auto_takes_the_fewest_devices(model, gigabytes, options, devices, monkeypatch):
    monkeypatch.setattr(
        memory, "read_device_memory", lambda device: memory.DeviceMemory(*[gigabytes * 10**9] * 3)
    )
    if devices is None:
        with pytest.raises(ValueError, match=r"8 devices of 15 GiB do not hold.*quantization"):
            atom_jax.OfflineChat(CONFIGS / model, tensor_parallel_size="auto")
    else:
        assert fitting.fewest_devices(CONFIGS / model, options) == devices
