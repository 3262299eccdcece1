"""`embed`, `classify` and `reward`, beside transformers and sentence-transformers."""

import copy
import json

import numpy as np
import openai
import pytest
import serving
import tiny

import atom_jax
from atom_jax import PoolingParams

PROMPTS = [[*range(3, 45), *range(9, 40)], [5], [7, 8, 9, 2, 2]]  # 2 is the classifiers' padding


def vectors(outputs):
    return np.stack([output.outputs.data for output in outputs])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def saved_model(auto_class, name, folder, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    fields = copy.deepcopy(tiny.CONFIGS[name]) | {"initializer_range": 0.2} | changes
    model = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(**fields)
    )
    model.eval().requires_grad_(False).save_pretrained(folder)
    return lambda prompt: model(torch.tensor([prompt]), use_cache=False)


@pytest.mark.torch
@pytest.mark.parametrize(("name", "labels"), [("qwen3", 3), ("gpt2", 1)])
def test_a_classifier_gives_transformers_logits_and_is_exported_whole(name, labels, tmp_path):
    changes = {"num_labels": labels, "pad_token_id": 2}
    model = saved_model("AutoModelForSequenceClassification", name, tmp_path / "theirs", **changes)
    logits = [model(prompt).logits[0] for prompt in PROMPTS]
    params = tiny.load(tmp_path / "theirs")
    llm = tiny.engine(params, runner="pooling")
    close(vectors(llm.reward(PROMPTS)), logits)
    probabilities = [x.softmax(0) if labels > 1 else x.sigmoid() for x in logits]
    close([output.outputs.probs for output in llm.classify(PROMPTS)], probabilities)
    close(vectors(llm.classify(PROMPTS, PoolingParams(use_activation=False))), logits)
    raw, prompt = PoolingParams(use_activation=False), PROMPTS[0][:5]
    (by_token,) = vectors(llm.encode([prompt], raw, pooling_task="token_classify"))
    close(by_token, [model(prompt[:end]).logits[0] for end in range(1, 6)])
    with pytest.raises(ValueError, match="no language model's head"):
        llm.generate([5])

    import transformers

    atom_jax.save(params, tmp_path / "ours", format="hf")
    again = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    close(again.score.weight.detach(), params.weights["head"]["score"]["kernel"])


@pytest.mark.torch
@pytest.mark.parametrize("mode", ["lasttoken", "mean", "weightedmean"])
def test_an_embedder_gives_sentence_transformers_vectors(mode, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules as parts

    saved_model("AutoModel", "qwen3", tmp_path / "bare", vocab_size=320)
    tiny.write_tokenizer(tmp_path / "bare")
    if mode == "mean":  # with a template, the library takes a text for a user's message
        settings = tmp_path / "bare" / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": None}))
    first = parts.Transformer(str(tmp_path / "bare"))
    first.tokenizer.pad_token = first.tokenizer.eos_token
    modules = [first, parts.Pooling(48, mode), parts.Normalize()]
    model = library.SentenceTransformer(modules=modules[: 3 if mode == "lasttoken" else 2])
    if mode == "mean":
        model.prompts, model.default_prompt_name = {"query": "Find: "}, "query"
    model.save(str(tmp_path / "theirs"))
    texts = ["Rivers flow to the sea, and never uphill. " * 2, "a"]
    atom_jax.save(atom_jax.load(tmp_path / "theirs"), tmp_path / "saved")  # which keeps the pooling
    close(vectors(tiny.engine(tmp_path / "saved").embed(texts)), model.encode(texts))


@pytest.mark.torch
def test_a_bare_model_is_pooled_as_older_files_say(tmp_path):
    model = saved_model("AutoModel", "llama", tmp_path)

    def write_modules(*kinds):
        modules = [{"type": f"sentence_transformers.models.{n}", "path": n} for n in kinds]
        (tmp_path / "modules.json").write_text(json.dumps(modules))

    (tmp_path / "Pooling").mkdir()
    modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (tmp_path / "Pooling" / "config.json").write_text(json.dumps(modes))
    write_modules("Transformer", "Pooling")
    means = [model(prompt).last_hidden_state[0].mean(0) for prompt in PROMPTS]
    close(vectors(tiny.engine(tiny.load(tmp_path)).embed(PROMPTS)), means)
    write_modules("Transformer", "Pooling", "Dense")
    with pytest.raises(ValueError, match="pools by 'MEAN and Dense'"):
        tiny.engine(tiny.load(tmp_path)).embed(PROMPTS)


def test_a_language_models_embedding_is_the_state_behind_its_logits(params, llm):
    states = vectors(llm.embed(PROMPTS, PoolingParams(normalize=False)))
    logits = atom_jax.forward(params, np.array(PROMPTS[:1]))[0, -1]
    close(params.weights["head"]["kernel"] @ states[0], logits)
    short = states[:, :5] / np.linalg.norm(states[:, :5], axis=1, keepdims=True)
    close(vectors(llm.embed(PROMPTS, PoolingParams(dimensions=5))), short)
    with pytest.raises(ValueError, match="ForSequenceClassification"):
        llm.classify(PROMPTS)

    with serving.on_a_thread(params) as server:
        name = server.client.models.list().data[0].id
        for form in ({}, {"encoding_format": "float"}):  # the client's own choice is base64
            reply = server.client.embeddings.create(model=name, input=PROMPTS, dimensions=5, **form)
            close([item.embedding for item in reply.data], short)
        assert reply.usage.prompt_tokens == sum(map(len, PROMPTS))
        for wrong in ({"input": []}, {"input": ""}, {"dimensions": 49}, {"input": [5] * 9999}):
            with pytest.raises(openai.BadRequestError):
                server.client.embeddings.create(model=name, **{"input": "a"} | wrong)
        assert server.is_idle()
