"""The calls, prompts and options that vLLM's programs use beside `generate`."""

import asyncio
import json

import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax import (
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)

ENDLESS = {"temperature": 0, "ignore_eos": True}


def test_only_equal_salts_share_pages(llm):
    (prompt,) = tiny.random_prompts(40)

    def cached(*salts):
        prompts = [TokensPrompt(prompt_token_ids=prompt, cache_salt=salt) for salt in salts]
        return [output.num_cached_tokens for output in tiny.run(llm, prompts, max_tokens=1)]

    assert cached("a", "b", None) == [0, 0, 0]
    assert cached("a", "b", None, "c") == [32, 32, 32, 0]
    with pytest.raises(ValueError, match="Prompt 0: cache_salt"):
        cached("")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_tokenizers(folder, llm, side):
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(folder, truncation_side=side), "Rivers flow ok!"
    for keep in (2, 4, 99):
        call = llm.generate if side == "left" else llm.embed
        (out,) = call(TextPrompt(prompt=text), tokenization_kwargs={"truncate_prompt_tokens": keep})
        assert out.prompt_token_ids == tokenizer.encode(text, truncation=True, max_length=keep)


def test_truncating_to_the_context(params):
    llm = tiny.engine(params, max_model_len=24)
    text, ids = tiny.run(llm, ["go " * 10**6 + "ok", list(range(99))], truncate_prompt_tokens=-1)
    assert (len(text.prompt_token_ids), text.prompt_token_ids[-1]) == (23, tiny.ID["ok"])
    assert ids.prompt_token_ids == list(range(76, 99))


def test_every_logprob(params, llm):
    with pytest.raises(ValueError, match="max_logprobs"):
        tiny.run(llm, [[5, 6]], logprobs=-1)
    wide = tiny.engine(params, max_logprobs=-1)
    (out,) = tiny.run(wide, [[5, 6]], max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    for entry in (out.prompt_logprobs[1], out.outputs[0].logprobs[0]):
        assert sorted(entry) == list(range(params.config.vocab_size))
        assert np.exp([each.logprob for each in entry.values()]).sum() == pytest.approx(1)


def test_generation_config(folder, params, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 3, "temperature": 0.2}))
    overrides = {"max_new_tokens": 2, "top_k": 7}
    llm = tiny.engine(params, generation_config=tmp_path, override_generation_config=overrides)
    assert llm.get_default_sampling_params() == SamplingParams(
        temperature=0.2, top_k=7, max_tokens=2
    )
    assert len(llm.generate("go", use_tqdm=False)[0]["token_ids"]) == 2
    neutral = tiny.engine(llm.params, generation_config="vllm")
    assert neutral.get_default_sampling_params() == SamplingParams()
    assert neutral.params.generation.eos_token_ids == params.generation.eos_token_ids != ()
    with pytest.raises(ValueError, match="a folder with a generation_config"):
        tiny.engine(params, generation_config="vlm")
    with pytest.raises(ValueError, match="top_p"):
        tiny.engine(params, override_generation_config={"top_p": 2})


def test_the_pool_in_bytes(params):
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 300_000}
    (runner,) = tiny.engine(params, **sizes)._engine.executor.runners
    pool = runner.stages[0].state.kv_cache
    page = sum(array.nbytes // len(array) for array in pool)
    assert len(pool[0]) == 300_000 // page
    with pytest.raises(ValueError, match="Raise kv_cache_memory_bytes"):
        tiny.engine(params, **sizes | {"kv_cache_memory_bytes": page}, max_model_len=64)


def test_a_function_edits_the_config(folder, capsys):
    def shorten(config):
        config.num_hidden_layers, config.rope_parameters["rope_theta"] = 1, 77.0
        return config

    llm = tiny.engine(folder, hf_overrides=shorten, use_tqdm_on_load=False)
    assert capsys.readouterr().err == ""
    overrides = {"num_hidden_layers": 1, "rope_theta": 77.0}
    assert llm.params.config == tiny.load(folder, hf_overrides=overrides).config


def test_metrics(params):
    args = EngineArgs(model=params, served_model_name="mine", **tiny.SIZES)
    llm = atom_jax.LLMEngine.from_engine_args(args)
    outputs = tiny.run(llm, tiny.random_prompts(5, 5, 5, 5, 30), max_tokens=3)
    llm.add_request("left", [5, 6], SamplingParams(n=2))
    llm.abort_request("left")
    found = {(m.name, m.labels.get("finished_reason")): m for m in llm.get_metrics()}
    assert {metric.labels["model_name"] for metric in found.values()} == {"mine"}
    assert found["vllm:generation_tokens", None].value == 15
    assert [found["vllm:request_success", why].value for why in ("length", "abort")] == [5, 2]
    lengths = found["vllm:request_prompt_tokens", None]
    assert (lengths.count, lengths.sum, lengths.buckets["5.0"]) == (6, 52, 5)
    times = [output.metrics for output in outputs]
    queued = found["vllm:request_queue_time_seconds", None]
    assert queued.sum == pytest.approx(sum(each.queued_time for each in times))
    for each in times:
        parts = each.queued_time, each.prefill_time, each.decode_time
        assert min(parts) > 0 and sum(parts) == pytest.approx(each.latency)
    assert times[4].scheduled_ts > times[0].first_token_ts  # four sequences run at a time
    with pytest.raises(RuntimeError, match="disable_log_stats"):
        tiny.engine(params, disable_log_stats=True).get_metrics()


def test_metrics_of_drafts(params):
    words = [tiny.ID[word] for word in ("▁go", "▁flow", "▁south", "▁go")]
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = tiny.engine(tiny.scripted(params, words), speculative_config=drafts)
    (out,) = tiny.run(llm, [words], max_tokens=9)
    found = {metric.name.removeprefix("vllm:spec_decode_"): metric for metric in llm.get_metrics()}
    accepted = out.metrics.speculation.num_accepted_tokens
    assert found["num_accepted_tokens"].value == accepted > 0
    assert sum(found["num_accepted_tokens_per_pos"].values) == accepted


def test_vllms_pooler_config(folder):
    llm = tiny.engine(folder, pooler_config=atom_jax.config.PoolerConfig(seq_pooling_type="MEAN"))
    (whole,) = llm.embed([5, 6, 7], atom_jax.PoolingParams(use_activation=False))
    (rows,) = llm.encode(
        [5, 6, 7], atom_jax.PoolingParams(normalize=False), pooling_task="token_embed"
    )
    np.testing.assert_allclose(whole.outputs.data, rows.outputs.data.mean(0), atol=1e-5)


def test_a_profile_is_written(params, llm, tmp_path):
    with pytest.raises(ValueError, match="profiler_config"):
        llm.start_profile()
    llm = tiny.engine(params, profiler_config={"profiler": "torch", "torch_profiler_dir": tmp_path})
    tiny.run(llm, [[5]], max_tokens=2)
    llm.start_profile("mine")
    tiny.run(llm, [[5]], max_tokens=2)
    llm.stop_profile()
    (trace,) = tmp_path.glob("mine/**/*.xplane.pb")
    assert b"wait and commit" in trace.read_bytes()


def test_output_kinds_in_steps(llm):
    fields = {"n": 2, "seed": 1, "max_tokens": 9, "logprobs": 0, "prompt_logprobs": 0, "stop": "zz"}
    results = {kind: [] for kind in RequestOutputKind}
    for kind in results:
        llm.add_request(kind.name, "Rivers flow", SamplingParams(output_kind=kind, **fields))
    while llm.get_num_unfinished_requests():
        for output in llm.step():
            results[RequestOutputKind[output.request_id]].append(output)
    cumulative, deltas, (final,) = results.values()
    assert len(cumulative) > 1 and tiny.ids(cumulative[-1:]) == tiny.ids([final])
    assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1
    for whole in final.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert sum(len(part.logprobs) for part in parts) == len(whole.token_ids)
        assert [part.finish_reason for part in parts if part.finished()] == [whole.finish_reason]


def test_running_requests_survive_a_reset(llm):
    (prompt,) = tiny.random_prompts(20)
    llm.add_request("a", prompt, SamplingParams(**ENDLESS))
    outputs = [*llm.step(), *llm.step(), *llm.step()]
    assert not llm.reset_prefix_cache() and llm.reset_prefix_cache(reset_running_requests=True)
    while llm.has_unfinished_requests():
        outputs += llm.step()
    assert tiny.ids(outputs[-1:]) == tiny.ids(tiny.run(llm, [prompt]))


@pytest.mark.parametrize(
    ("mode", "reason"), [("keep", "length"), ("wait", "length"), ("abort",) * 2]
)
def test_pausing_a_stream_of_deltas(params, llm, mode, reason):
    engine = AsyncLLM(params, **tiny.SIZES)
    options = SamplingParams(output_kind=RequestOutputKind.DELTA, max_tokens=200, **ENDLESS)

    async def main():
        stream = engine.generate([5, 6, 7], options)
        parts = [await anext(stream)]
        await engine.pause_generation(mode=mode)
        totals = engine._thread.engine.outputs.totals
        before = totals["generated"]
        await asyncio.sleep(0.05)
        assert await engine.is_paused() and totals["generated"] == before
        assert (before == 200) == (mode == "wait")
        await engine.resume_generation()
        return [part.outputs[0] for part in parts + [part async for part in stream]]

    parts = asyncio.run(main())
    engine.shutdown()
    tokens = [token for part in parts for token in part.token_ids]
    count = len(tokens) if mode == "abort" else 200
    assert [tokens] == tiny.ids(tiny.run(llm, [[5, 6, 7]], max_tokens=count))
    assert parts[-1].finish_reason == reason


def test_scores_are_cosines(llm):
    texts = ["Rivers flow", "ok!", "Rivers flow"]
    a, b, _ = (np.array(out.outputs.embedding) for out in llm.encode(texts, use_tqdm=False))
    scores = [out.outputs.score for out in llm.score(texts[0], texts[1:], use_tqdm=False)]
    assert scores == pytest.approx([a @ b / np.linalg.norm(a) / np.linalg.norm(b), 1], abs=1e-5)


@pytest.mark.torch
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0])
def test_beams_are_those_of_transformers(folder, tmp_path, length_penalty):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ends = list(range(2, 270, 12))  # so many that some beams end early
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    llm, prompts = tiny.engine(folder, generation_config=tmp_path), tiny.random_prompts(4, 18, 7, 9)
    unused = list(range(len(tiny.PIECES), model.config.vocab_size))
    found = llm.beam_search(prompts, BeamSearchParams(3, 10, length_penalty=length_penalty))
    for prompt, output in zip(prompts, found, strict=True):
        theirs = model.generate(
            torch.tensor([prompt]),
            **{"num_beams": 3, "num_return_sequences": 3, "early_stopping": "never"},
            **{"max_new_tokens": 10, "length_penalty": length_penalty, "do_sample": False},
            **{"eos_token_id": ends, "pad_token_id": 0, "suppress_tokens": unused},
            **{"return_dict_in_generate": True, "output_scores": True},
        )
        for beam, row, score in zip(output.sequences, *theirs[:2], strict=True):
            assert beam.tokens == row[: len(beam.tokens)].tolist()
            ours = beam.cum_logprob / len(beam.logprobs) ** length_penalty
            assert ours == pytest.approx(score.item(), rel=1e-3)
    assert "stop" in {beam.finish_reason for output in found for beam in output.sequences}


def test_a_beam_search_beats_greedy_and_keeps_to_its_limits(params):
    llm, prompt = tiny.engine(params, max_model_len=12), [5, 6, 7, 8]
    (greedy,) = tiny.run(llm, [prompt], max_tokens=8, logprobs=0)
    (one,), (four,) = (llm.beam_search([prompt], BeamSearchParams(n, 99, True)) for n in (1, 4))
    assert one.sequences[0].tokens == prompt + greedy["token_ids"]
    totals = [beam.cum_logprob for beam in four.sequences]
    assert len(totals) == 4 and sorted(totals, reverse=True) == totals
    assert totals[0] > greedy["cumulative_logprob"]
    with pytest.raises(ValueError, match="max_logprobs=22"):
        llm.beam_search([prompt], BeamSearchParams(11, 2))
