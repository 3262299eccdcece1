"""Adapters in the engine and in `score`, against the merged model that test_peft.py checks."""

import json

import jax
import numpy as np
import openai
import pytest
import serving
import tiny
from test_scoring import assert_close
from tiny import trained

import atom_jax
from atom_jax import LoRARequest, SamplingParams

PROMPT = tiny.random_prompts(40)[0]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def adapters(params):
    """Three adapters and the base model, with the tokens of each."""
    each = trained(params, 1), trained(params, 2, 16, target_modules="v_proj"), trained(params, 3)
    models = [*(atom_jax.merge_lora(params, adapter) for adapter in each), params]
    tokens = [tiny.ids(tiny.engine(model).generate([PROMPT], GREEDY))[0] for model in models]
    assert len(set(map(str, tokens))) == 4
    return [*each, None], tokens


@pytest.fixture(scope="module")
def llm(params):
    return tiny.engine(params, enable_lora=True, max_loras=2)


def test_more_adapters_than_slots_share_a_batch_and_no_pages(llm, adapters):
    each, expected = adapters
    for number, adapter in enumerate(each * 3):
        llm.add_request(str(number), PROMPT, GREEDY, lora_request=adapter)
    finished = {}
    while llm.has_unfinished_requests():
        finished |= {int(out.request_id): out for out in llm.step() if out.finished}
    assert tiny.ids(finished[number] for number in range(12)) == expected * 3
    assert [finished[number].num_cached_tokens for number in range(4)] == [0] * 4
    assert llm.generate([PROMPT], GREEDY, lora_request=each[0])[0].num_cached_tokens == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        {
            "speculative_config": {
                "method": "ngram",
                "num_speculative_tokens": 2,
                "prompt_lookup_max": 1,
            }
        },
        {"max_num_batched_tokens": 7, "num_gpu_blocks_override": 7, "num_scheduler_steps": 2},
    ],
    ids=["mesh", "drafts", "cramped"],
)
def test_with_other_features(params, adapters, options):
    each, expected = adapters
    llm = tiny.engine(params, enable_lora=True, max_loras=3, **options)
    assert tiny.ids(llm.generate([PROMPT] * 4, GREEDY, lora_request=each)) == expected


@pytest.mark.slow
def test_the_last_layer_of_a_large_step_has_its_rows_adapters(params, adapters, fused, monkeypatch):
    monkeypatch.setattr("atom_jax.runner.buckets.EFFICIENT_TOKENS", 64)
    each, expected = adapters
    llm = fused(enable_lora=True, max_loras=4, max_num_batched_tokens=256)
    assert tiny.ids(llm.generate([PROMPT] * 4, GREEDY, lora_request=each)) == expected
    assert any(bucket.row_ends_only for bucket in llm._engine.executor.runners[0].buckets_met)
    assert tiny.ids(atom_jax.generate(params, [PROMPT] * 4, GREEDY, adapter=each)) == expected


@pytest.mark.slow
def test_the_server_picks_an_adapter_by_the_requests_model(params, adapters, tmp_path):
    (adapter, *_), (tuned, *_, plain) = adapters
    atom_jax.save_lora(adapter, tmp_path)
    with serving.on_a_thread(
        params, {"enable_lora": True}, lora_modules=[f"sql={tmp_path}"]
    ) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert {each.id: each.parent for each in client.models.list()} == {"m": None, "sql": "m"}
        fields = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6}
        extra = {"return_token_ids": True, "ignore_eos": True}
        for model, expected in ("sql", tuned), ("m", plain):
            reply = client.completions.create(model=model, **fields, extra_body=extra)
            assert (reply.model, reply.choices[0].token_ids) == (model, expected)
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", **fields)


def test_a_folder_that_is_written_again_is_a_new_adapter(llm, adapters, tmp_path):
    for adapter, expected in list(zip(*adapters, strict=True))[:2]:
        atom_jax.save_lora(adapter, tmp_path)
        outputs = llm.generate([PROMPT], GREEDY, lora_request=LoRARequest("same", 1, str(tmp_path)))
        assert (tiny.ids(outputs), outputs[0].num_cached_tokens) == ([expected], 0)


@pytest.mark.slow
def test_the_gradient_over_quantised_weights_keeps_no_plain_matrix(params):
    packed, adapter = atom_jax.quantize(params, "int8"), trained(params, 1)

    def total(adapter, params):
        return atom_jax.score(params, [PROMPT[:5]], [PROMPT[5:9]], adapter=adapter).logprobs.sum()

    assert_close(*(jax.grad(total)(adapter, p) for p in (packed, atom_jax.dequantize(packed))))
    kept = jax.eval_shape(lambda a: jax.vjp(lambda a: total(a, packed), a)[1], adapter)
    plain = {leaf.shape for leaf in jax.tree.leaves(kept) if leaf.dtype == np.float32}
    assert not plain & {(160, 48), (2, 80, 48), (48, 80)}
    with pytest.raises(ValueError, match=r"quantised.*dequantize"):
        atom_jax.merge_lora(packed, adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"a_later_feature": {"on": 1}}, "a_later_feature"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 8}, "the rank 8, but its lora_A is"),
        ({"alpha_pattern": {"(": 1}}, "wrong lora_alpha or pattern"),
    ],
)
def test_what_the_format_has_and_we_lack_is_refused_by_name(params, tmp_path, change, message):
    atom_jax.save_lora(atom_jax.init_lora(params, 4), tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(atom_jax.CheckpointError, match=message):
        atom_jax.load_lora(params, tmp_path)


def test_a_bad_adapter_is_refused_and_the_engine_goes_on(params, llm, adapters, tmp_path):
    good = adapters[0][0]
    one = good.weights["layers.0.mlp.down_proj"]
    bad = {
        "not finite": jax.tree.map(lambda x: x * np.nan, good),
        "max_lora_rank=17": atom_jax.init_lora(params, 17),
        "cannot adapt": atom_jax.Adapter({"lm_head": one}, (("lm_head", 1.0),), ""),
        "was made for": jax.tree.map(lambda x: x[:, :3], good),
        "no adapter_config.json": LoRARequest("empty", 1, tmp_path),
        "must be a LoRARequest": "a-path",
        "1 prompts but 2": [good, good],
    }
    for message, request in bad.items():
        with pytest.raises((ValueError, TypeError, atom_jax.CheckpointError), match=message):
            llm.generate([PROMPT], GREEDY, lora_request=request)
    with pytest.raises(ValueError, match="enable_lora=True"):
        tiny.engine(params).generate([PROMPT], GREEDY, lora_request=good)
    with pytest.raises(ValueError, match=r"\['query'\], but .* down_proj, gate_proj"):
        atom_jax.init_lora(params, target_modules=["q_proj", "query"])
    assert tiny.ids(llm.generate([PROMPT], GREEDY, lora_request=good)) == adapters[1][:1]
