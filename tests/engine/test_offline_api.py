"""`LLM`, `LLMEngine` and `generate`, called as users' programs call them."""

import copy
import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import tiny

import atom_jax
from atom_jax import SamplingParams
from atom_jax.engine import functional
from atom_jax.kernels.paged_attention import paged_attention

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def test_every_form_of_prompt(llm):
    texts = ["Rivers flow", "go south"]
    ids = [llm.get_tokenizer().encode(text) for text in texts]
    expected = tiny.ids(llm.generate(texts, GREEDY))
    assert expected[0] != expected[1]
    for prompts in (
        tuple(texts),
        iter(texts),
        pd.Series(texts, index=[7, 3]),
        np.array(texts),
        ids,
        np.array(ids),
        jnp.array(ids),
        [[np.int64(token) for token in prompt] for prompt in ids],
        [{"prompt": texts[0]}, {"prompt_token_ids": ids[1]}],
    ):
        assert tiny.ids(llm.generate(prompts, [GREEDY, GREEDY])) == expected
    assert tiny.ids(llm.generate(prompt_token_ids=ids, sampling_params=GREEDY)) == expected
    assert tiny.ids(llm.generate(prompt_token_ids=ids[0], sampling_params=GREEDY)) == expected[:1]
    assert tiny.ids(llm.generate(texts[0], GREEDY)) == expected[:1]
    assert llm.generate([]) == []


def test_results(llm):
    (output,) = llm.generate("Rivers flow", GREEDY)
    assert str(output) == output.text == output["text"] == output.outputs[0].text
    assert (output.prompt, output.finished, output.prompt_logprobs) == ("Rivers flow", True, None)
    assert (output["finish_reason"], output["logprobs"]) == ("length", None)
    metrics = output.metrics
    assert metrics.time_to_first_token + 5 * metrics.time_per_token == pytest.approx(
        metrics.latency
    )
    assert 0 < metrics.time_to_first_token < metrics.latency


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "None"),
        (float("nan"), "nan"),
        ([5, 320], "id 320 at position 1"),
        ([-1], "id -1"),
        ([5, 1.5], "1.5"),
        ([5] * 513, "513 tokens.*512"),
        ("a\ud800", "surrogate"),
        ({"role": "user"}, "chat"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_prompt_is_refused_before_any_work(llm, plans, bad, cause):
    with pytest.raises((ValueError, TypeError), match=f"Prompt 1 .*{cause}"):
        llm.generate(["go", bad], GREEDY)
    assert not plans
    assert [output.prompt for output in llm.generate("ok", GREEDY)] == ["ok"]
    assert sum(len(plan.admitted) for plan in plans) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((pd.DataFrame({"text": ["go"]}),), "one column"),
        (({"go", "ok"},), "got set"),
        ((["go"], [GREEDY] * 2), "1 prompts but 2"),
        (("go", {"temperature": 0}), "SamplingParams"),
        (("go", SamplingParams(logprobs=21)), "max_logprobs"),
        (("go", SamplingParams(logit_bias={300: 1})), "logit_bias has the id 300"),
        (("go", SamplingParams(stop_token_ids=[999])), "stop_token_ids"),
        (("go", SamplingParams(allowed_token_ids=[2], min_tokens=1)), "cannot be met"),
    ],
)
def test_a_bad_call_is_refused(llm, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        llm.generate(*arguments)


def test_the_end_of_the_context(params):
    llm = tiny.engine(params, max_model_len=32)
    short, full = tiny.random_prompts(28, 32)
    for max_tokens in (100, None):
        (output,) = tiny.run(llm, short, max_tokens=max_tokens)
        assert (len(output["token_ids"]), output["finish_reason"]) == (4, "length")
    (scored,) = tiny.run(llm, full, max_tokens=0, prompt_logprobs=0)
    assert (len(scored.prompt_logprobs), scored["token_ids"], scored.finished) == (32, [], True)
    with pytest.raises(ValueError, match="max_tokens=0"):
        tiny.run(llm, full, max_tokens=1)


def test_a_context_larger_than_the_pool(params, caplog):
    with pytest.raises(ValueError, match=r"holds 96 tokens.*200.*num_gpu_blocks_override"):
        tiny.engine(params, num_gpu_blocks_override=6, max_model_len=200)
    llm = tiny.engine(params, num_gpu_blocks_override=6)
    assert "lowered from 512 to 96" in caplog.text
    assert len(tiny.run(llm, [5], max_tokens=None)[0]["token_ids"]) == 95
    with pytest.raises(ValueError, match=r"97 tokens.*96"):
        llm.generate([5] * 97)


def test_n_above_max_num_seqs_and_threads(llm):
    prompts = tiny.random_prompts(5, 40, 17)

    def samples(prompt):
        return tiny.run(llm, prompt, n=9, seed=0, temperature=1)[0].outputs

    expected = [samples(prompt) for prompt in prompts]
    assert [len(outputs) for outputs in expected] == [9, 9, 9]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(samples, prompts * 2)) == expected * 2


def test_sampling_params_are_not_changed_and_are_checked_after_assignment(llm):
    sampling = SamplingParams(max_tokens=None, stop="e", stop_token_ids=[9], logit_bias={9: 99})
    before = copy.deepcopy(sampling)
    llm.generate("go", sampling)
    assert sampling == before
    sampling.temperature = float("nan")
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("go", sampling)


def test_generation_config_applies_only_without_parameters(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 5}))
    llm = tiny.engine(tmp_path)
    assert tiny.ids(llm.generate("go")) == tiny.ids(
        llm.generate("go", SamplingParams(temperature=0))
    )
    assert tiny.ids(llm.generate("go")) != tiny.ids(llm.generate("go", SamplingParams()))


def test_driving_by_hand(llm):
    expected = llm.generate("go", GREEDY)[0].outputs
    for _ in range(2):  # an id is free again once its request has finished
        llm.add_request("a", "go", GREEDY)
        with pytest.raises(ValueError, match="'a' is still running"):
            llm.add_request("a", "ok", GREEDY)
        assert not llm.reset_prefix_cache()
        outputs = []
        while llm.has_unfinished_requests():
            outputs += llm.step()
        assert [len(output["token_ids"]) for output in outputs] == [1, 2, 3, 4, 5, 6]
        assert (outputs[-1].request_id, outputs[-1].outputs) == ("a", expected)
    llm.add_request("b", "go", GREEDY)
    assert len(tiny.run(llm, "ok", max_tokens=20)) == 1
    assert [(output.request_id, output.outputs) for output in llm.step()] == [("b", expected)]
    assert llm.step() == []


def test_aborts_while_waiting_in_prefill_and_in_decode(llm):
    names = ["decode", "kept", "prefill", "waiting"]
    prompts = dict(zip(names, tiny.random_prompts(3, 3, 200, 3), strict=True))
    for name, prompt in prompts.items():
        llm.add_request(name, prompt, GREEDY)
    for _ in range(3):
        llm.step()
    llm.abort_request(["decode", "prefill", "unknown"])
    llm.abort_request("waiting")
    last = {}
    while llm.has_unfinished_requests():
        last |= {output.request_id: output for output in llm.step()}
    assert [last[name]["finish_reason"] for name in names] == ["abort", "length", "abort", "abort"]
    assert [len(last[name]["token_ids"]) for name in names] == [2, 6, 0, 0]
    assert llm._engine.scheduler.replicas[0].state.pool.available == 64
    assert last["kept"].outputs == llm.generate(prompts["kept"], GREEDY)[0].outputs

    llm.add_request("alone", prompts["kept"], GREEDY)
    llm.abort_request("alone")
    assert llm.has_unfinished_requests()
    assert [output["finish_reason"] for output in llm.step()] == ["abort"]
    assert not llm.has_unfinished_requests()


@pytest.mark.parametrize(("ahead", "first_step"), [(True, 0), (False, 1)])
def test_the_host_runs_a_step_ahead_unless_told_not_to(params, ahead, first_step):
    llm = tiny.engine(params, async_scheduling=ahead)
    llm.add_request("a", "go", GREEDY)
    assert len(llm.step()) == first_step


def test_prefix_caching(params, llm):
    long, whole_pages = tiny.random_prompts(100, 32)
    first = tiny.run(llm, [long, whole_pages, long, whole_pages])
    assert [output.num_cached_tokens for output in first] == [0, 0, 96, 16]
    again = tiny.run(llm, [long, whole_pages])
    assert [output.num_cached_tokens for output in again] == [96, 16]
    assert llm.reset_prefix_cache()
    assert tiny.run(llm, long)[0].num_cached_tokens == 0
    plain = tiny.run(tiny.engine(params, enable_prefix_caching=False), [long, whole_pages] * 2)
    assert [output.num_cached_tokens for output in plain] == [0] * 4
    assert tiny.ids(plain) == tiny.ids(first) == tiny.ids(again) * 2


def test_shared_prefixes_in_a_pool_that_preempts(params, llm, plans):
    prompts = tiny.random_prompts(1, 5, 9, 2, 14, 7, shared=33)
    cramped = tiny.run(tiny.engine(params, num_gpu_blocks_override=6), prompts, max_tokens=40)
    assert any(plan.preempted for plan in plans)
    assert tiny.ids(cramped) == tiny.ids(tiny.run(llm, prompts, max_tokens=40))


def test_pages_full_of_nan_have_no_effect(llm):
    prompts = tiny.random_prompts(3, 40, shared=70)
    expected = tiny.ids(tiny.run(llm, prompts))
    llm.reset_prefix_cache()
    layers = llm._engine.executor.runners[0].stages[0].state.kv_cache
    layers[:] = [pages * jnp.nan for pages in layers]
    assert tiny.ids(tiny.run(llm, prompts)) == expected


def test_without_chunked_prefill(params, llm, plans):
    prompts = tiny.random_prompts(20, 21)
    whole = tiny.engine(params, enable_chunked_prefill=False, max_model_len=32)
    outputs = whole.generate(prompts, GREEDY)
    assert [len(chunk.tokens) for plan in plans for chunk in plan.chunks] == [20, 21]
    assert tiny.ids(outputs) == tiny.ids(llm.generate(prompts, GREEDY))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_model_length": 9}, TypeError, "'max_model_len'"),
        ({"enable_expert_parallel": True}, ValueError, "has no experts"),
        ({"quantization": "gguf"}, ValueError, "quantization must be one of fp8"),
        ({"kv_cache_dtype": "fp8_e5m2"}, ValueError, "kv_cache_dtype.*fp8_e4m3"),
        ({"dtype": "int8"}, ValueError, "bfloat16"),
        ({"gpu_memory_utilization": 90}, ValueError, "at most 1"),
        ({"max_num_seqs": 0}, ValueError, "max_num_seqs"),
        ({"max_model_len": 513}, ValueError, "512"),
        ({"block_size": 8, "kv_cache_block_size": 16}, ValueError, "one option"),
        ({"enable_chunked_prefill": False}, ValueError, "max_num_batched_tokens"),
        ({"attention_backend": "mosaic"}, ValueError, "Hopper"),
        ({"kernel_backends": {"draw": "triton"}}, ValueError, "draw backend cannot run.*Ampere"),
        ({"kernel_backends": {"matmul": "xla"}}, ValueError, "'matmul'.*linear"),
        ({"kernel_backends": {"linear": "fast"}}, ValueError, "'fast'.*triton, invariant, xla"),
        ({"kernel_backends": "xla"}, TypeError, "dict"),
        ({"kernel_backends": {"attention": "xla"}, "attention_backend": "xla"}, ValueError, "one"),
        ({"num_scheduler_steps": 0}, ValueError, "num_scheduler_steps"),
        ({"revision": "main"}, ValueError, "loaded already"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_option_works_or_raises(params, options, error, message):
    with pytest.raises(error, match=message):
        tiny.engine(params, **options)


def test_other_engines_spellings(params, caplog):
    moot = {
        "disable_custom_all_reduce": True,
        "compilation_config": {},
        "max_seq_len_to_capture": 8,
    }
    plain = {"tensor_parallel_size": 1, "quantization": None, "kv_cache_dtype": "auto"}
    llm = atom_jax.LLMEngine(params, level=0, kv_cache_block_size=8, dtype="half", **moot, **plain)
    assert (llm.params.dtype, llm._engine.executor.spec.page_size) == (jnp.float16, 8)
    assert caplog.messages == ["No effect here: disable_custom_all_reduce, max_seq_len_to_capture."]
    atom_jax.destroy_model_parallel()
    atom_jax.destroy_distributed_environment()


def test_a_registered_backend_is_the_one_that_runs(params, llm):
    def forgetful(queries, pages, batch, *, scale, window):
        return paged_attention(queries, pages, batch, scale=scale, window=1, backend="xla")

    atom_jax.register_attention_backend("mine", forgetful)
    mine = tiny.engine(params, attention_backend="mine")
    assert (mine.attention_backend, llm.attention_backend) == ("mine", "xla")
    prompts = [[5, 6, 7], [9, 8, 7]]
    assert len({tuple(ids) for ids in tiny.ids(mine.generate(prompts, GREEDY))}) == 1
    assert len({tuple(ids) for ids in tiny.ids(llm.generate(prompts, GREEDY))}) == 2


def test_generate_takes_new_weights_with_no_compilation_and_no_stale_page(params):
    (prompt,) = tiny.random_prompts(30)
    first = atom_jax.generate(params, prompt, GREEDY)
    changed = [jax.tree.map(f, params) for f in (lambda x: -x, lambda x: -np.asarray(x))]
    with tiny.compilations() as compiled:
        outputs = [atom_jax.generate(p, prompt, GREEDY)[0] for p in changed]
    assert compiled == []
    assert [output.num_cached_tokens for output in outputs] == [0, 0]
    expected = tiny.ids(tiny.engine(changed[0]).generate(prompt, GREEDY))
    assert tiny.ids(outputs) == expected * 2 != tiny.ids(first) * 2


def test_generate_has_one_pool_for_jobs_of_any_size_and_keeps_no_weights(params):
    atom_jax.release()
    sizes = []
    for count in (1, 64, 1):
        outputs = atom_jax.generate(
            params, [[5] * 20] * count, max_tokens=100, stop_token_ids=range(320)
        )
        (engine,) = functional._engines.values()
        sizes.append(engine.executor.num_pages)
        assert (len(outputs), engine.executor.weights) == (count, {})
    assert sizes == [2048] * 3  # 64 sequences of the whole context
    pages = engine.executor.runners[0].stages[0].state.kv_cache[0]
    atom_jax.release()
    assert pages.is_deleted()


def test_generate_takes_fields_as_keywords(params):
    a, b = (tiny.ids(atom_jax.generate(params, "go", ignore_eos=True)) for _ in range(2))
    assert a != b
    (output,) = atom_jax.generate(params, "go", GREEDY, max_tokens=2)
    assert output["token_ids"] == atom_jax.generate(params, "go", GREEDY)[0]["token_ids"][:2]
    with pytest.raises(TypeError, match="'max_tokens'"):
        atom_jax.generate(params, "go", max_new_tokens=2)
    with pytest.raises(TypeError, match=r"atom_jax\.load"):
        atom_jax.generate("gpt2", "go")
    with pytest.raises(ValueError, match=r"\['embed'\]\['tokens'\]"):
        atom_jax.generate(dataclasses.replace(params, weights=params.weights | {"embed": {}}), "go")


def test_progress_bars(folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # tqdm may cut a bar to this width
    llm = tiny.engine(folder)
    llm.generate(["go", "ok"], GREEDY)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Loading: 100%", "compiling", "2/2", "xla attention"))
    llm.generate("go", GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
