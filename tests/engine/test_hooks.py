"""Captures, interventions and logits processors, against transformers and edited weights."""

import asyncio
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax import Intervention, LogitsProcessor, SamplingParams
from atom_jax.runner.hooks import HookStore

# Prompts take several steps, and the pool is too small for a full batch.
TIGHT = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 20}
PROMPTS = tiny.random_prompts(3, 30, 11, 9, 14, 2, shared=13)
VECTORS = 3 * np.random.default_rng(0).standard_normal((2, 48), np.float32)
MATRICES = np.random.default_rng(1).standard_normal((3, 48, 48), np.float32) / 7
ALL = {"attention": "all", "mlp": "all", "residual": "all"}


def add(x, token, vector):
    return x + vector


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": 20} | fields)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-4)


def with_bias(params, layer, vector):
    """Adding to the MLP's last bias is adding to its output."""
    weights = jax.tree.map(lambda x: x, params.weights)
    weights["layers"][layer]["mlp"]["down"]["bias"] += vector
    return dataclasses.replace(params, weights=weights)


def assert_rows_belong_to(params, prompt, sample):
    """The last layer's output must give the logits of each position."""
    read = (prompt + sample.token_ids)[:-1]
    logits = atom_jax.forward(params, np.array([read + [0] * (64 - len(read))]))[0, : len(read)]
    rows = sample.activations["residual", -1]
    assert len(rows) == len(read)
    close(
        atom_jax.unembed(params, np.pad(rows, ((0, 64 - len(read)), (0, 0))))[: len(read)], logits
    )


@pytest.fixture(scope="module")
def biased(awkward):
    return atom_jax.load(awkward, use_tqdm=False)


def test_the_logit_lens_gives_transformers_logits_and_the_parts_add_up(params, llm):
    ids, positions = tiny.prompt_of("llama")
    (output,) = tiny.run(llm, [ids], max_tokens=0, capture=ALL)
    found = output.activations
    close(atom_jax.unembed(params, found["residual", 1])[positions], tiny.expected_logits("llama"))
    stream = np.asarray(params.weights["embed"]["tokens"])[ids]
    for layer in range(2):
        stream = stream + found["attention", layer] + found["mlp", layer]
        close(found["residual", layer], stream)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        {},
        {"tensor_parallel_size": 4, "rules": "sequence-parallel"},
        {"pipeline_parallel_size": 3},
        {"data_parallel_size": 2, "tensor_parallel_size": 2, "async_scheduling": False},
    ],
    ids=str,
)
def test_each_request_gets_its_own_despite_cache_hits_and_preemption(biased, fused, strategy):
    llm = fused(biased, **TIGHT, **strategy)
    choices = [None, 0, 1, None, 0, 1]  # of a vector; all prompts begin alike
    each = [
        greedy(
            capture={"residual": -1} if index else None,
            interventions=None if c is None else [Intervention("mlp", 1, add, VECTORS[c])],
        )
        for index, c in enumerate(choices)
    ]
    outputs = llm.generate(PROMPTS, each, use_tqdm=False)
    assert llm._engine.outputs.totals["preempted"]
    assert tiny.is_idle(llm._engine)
    assert outputs[0].activations is None
    for prompt, choice, output in zip(PROMPTS, choices, outputs, strict=True):
        edited = biased if choice is None else with_bias(biased, 1, VECTORS[choice])
        with tiny.engine(edited) as plain:
            assert tiny.ids([output]) == tiny.ids(plain.generate(prompt, greedy(), use_tqdm=False))
        if output.activations:
            assert_rows_belong_to(edited, prompt, output.outputs[0])


def test_every_sample_has_the_rows_of_the_prompt(params):
    llm = tiny.engine(params, **TIGHT)
    tiny.run(llm, PROMPTS[1])
    (output,) = tiny.run(llm, PROMPTS[1], n=3, temperature=1, seed=0, capture={"residual": -1})
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 3
    for sample in output.outputs:
        assert_rows_belong_to(params, PROMPTS[1], sample)


def test_a_stream_has_the_rows_so_far_and_a_stop_string_cuts_them(params):
    engine = atom_jax.AsyncLLMEngine(params, **tiny.SIZES)

    async def stream(**fields):
        sampling = greedy(capture={"residual": -1}, **fields)
        return [output async for output in engine.generate(PROMPTS[0], sampling)]

    whole = asyncio.run(stream())
    stopped = asyncio.run(stream(stop=whole[-1].text[5:7]))[-1]
    engine.shutdown()
    assert stopped.outputs[0].finish_reason == "stop"
    for output in (whole[0], whole[-1], stopped):
        assert_rows_belong_to(params, PROMPTS[0], output.outputs[0])


@pytest.mark.slow
def test_pages_are_shared_only_by_requests_that_are_steered_alike(llm):
    def scale(x, token, vector):
        return x * vector

    def cached(*interventions, **fields):
        return tiny.run(llm, PROMPTS[1], interventions=interventions, **fields)[0].num_cached_tokens

    first, second = (
        Intervention("residual", 0, add, VECTORS[0]),
        Intervention("residual", 0, scale, VECTORS[0]),
    )
    different = [
        (),
        (first,),
        (second,),
        (first, second),
        (second, first),
        (Intervention("residual", 0, add, VECTORS[1]),),
        (Intervention("residual", 1, add, VECTORS[0]),),
        (Intervention("mlp", 0, add, VECTORS[0]),),
    ]
    assert [cached(*each, max_tokens=1) for each in different] == [0] * 8
    assert cached(Intervention("residual", [0], add, VECTORS[0].copy())) == 32
    assert cached(logits_processors=[LogitsProcessor(add, 1.0)]) == 32


def test_interventions_run_in_order_and_see_each_token(llm):
    def mark(x, token):
        return x.at[0].set(token.id).at[1].set(token.position)

    def double(x, token):
        return 2 * x

    steps = [Intervention("attention", 1, mark), Intervention("attention", 1, double)]
    each = [greedy(interventions=steps[::order], capture={"attention": 1}) for order in (1, -1)]
    for output, factor in zip(llm.generate(PROMPTS[:2], each, use_tqdm=False), (2, 1), strict=True):
        read = np.array(output.prompt_token_ids + output["token_ids"][:-1])
        expected = factor * np.stack([read, np.arange(len(read))], axis=1)
        np.testing.assert_array_equal(output.activations["attention", 1][:, :2], expected)


@pytest.mark.slow
def test_other_arrays_compile_nothing_and_plain_steps_keep_their_programs(fused):
    llm = fused(enforce_eager=False)
    plain = tiny.ids(tiny.run(llm, PROMPTS))

    def steered(vector):
        llm.reset_prefix_cache()
        return tiny.ids(tiny.run(llm, PROMPTS, interventions=[Intervention("mlp", 0, add, vector)]))

    assert steered(VECTORS[0]) != plain
    with tiny.compilations() as compiled:
        assert steered(0 * VECTORS[0]) == plain
        assert tiny.ids(tiny.run(llm, PROMPTS)) == plain
    assert not compiled
    assert not llm._engine.executor.runners[0]._hooks.tables


def residuals(llm, *interventions):
    """The first layer's output for one prompt, under each intervention in one batch."""
    each = [
        greedy(max_tokens=1, capture={"residual": 0}, interventions=edit) for edit in interventions
    ]
    outputs = llm.generate([PROMPTS[0]] * len(each), each, use_tqdm=False)
    return [output.activations["residual", 0] for output in outputs]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.float32, np.float64, jnp.asarray])
def test_a_function_reads_what_it_closes_over_at_each_call(llm, kind):
    matrix, settings = kind(MATRICES[0].copy()), types.SimpleNamespace(scale=1.0)

    def project(x, token):
        return settings.scale * jax.nn.relu(x @ matrix)

    def check():
        (rows,) = residuals(llm, steering)
        close(rows, settings.scale * np.maximum(plain @ np.asarray(matrix), 0))

    def cached():
        return tiny.run(llm, PROMPTS[1], interventions=steering, max_tokens=1)[0].num_cached_tokens

    (plain,), steering = residuals(llm, None), Intervention("residual", 0, project)
    check()
    assert [cached(), cached()] == [0, 32]
    matrix = kind(MATRICES[1].copy())
    with tiny.compilations() as compiled:
        check()
        assert cached() == 0
        matrix *= 2  # in place, for NumPy
        check()
        assert cached() == 0
    assert set(compiled) <= {"jit(multiply)"}  # the test's own
    if kind is np.float32:
        settings.scale = 1.5
        check()
        assert cached() == 0


def test_a_running_request_keeps_the_values_that_it_was_added_with(llm):
    bias = np.zeros(llm.params.config.vocab_size, np.float32)
    sampling = greedy(logits_processors=LogitsProcessor(lambda x, token: x + bias), max_tokens=3)
    for token in (7, 9):
        bias[:] = 1000 * (np.arange(len(bias)) == token)
        llm.add_request(str(token), PROMPTS[0], sampling)
    drawn = {}
    while llm.has_unfinished_requests():
        drawn |= {output.request_id: output["token_ids"] for output in llm.step()}
    assert drawn == {"7": [7] * 3, "9": [9] * 3}


def test_random_keys_and_the_constants_of_inner_functions_tell_functions_apart(llm):
    def noisy(seed):
        key, matrix = jax.random.key(seed), MATRICES[seed]
        project = jax.jit(lambda x: x @ matrix)
        return lambda x, token: project(x) + jax.random.uniform(key)

    plain, *found = residuals(llm, None, *(Intervention("residual", 0, noisy(n)) for n in (0, 1)))
    for seed, rows in enumerate(found):
        close(rows, plain @ MATRICES[seed] + jax.random.uniform(jax.random.key(seed)))


@pytest.mark.parametrize("strategy", [{}, tiny.slow({"tensor_parallel_size": 2})], ids=str)
def test_a_matrix_is_held_once_however_many_requests_bring_it(fused, monkeypatch, strategy):
    traces, given, probing = [], [], HookStore._inputs

    def project(x, token, matrix, shift):
        traces.append(matrix)
        return x @ matrix + shift

    def watch(*args):
        given.append(probing(*args))
        return given[-1]

    monkeypatch.setattr(HookStore, "_inputs", watch)
    choices = [0, 1, 0, 2, 0]
    edits = [Intervention("residual", 0, project, MATRICES[c], n) for n, c in enumerate(choices)]
    plain, *found = residuals(fused(**strategy), None, *edits)
    for shift, (choice, rows) in enumerate(zip(choices, found, strict=True)):
        close(rows, plain @ MATRICES[choice] + shift)
    assert len(traces) == 1
    assert edits[0].args[0] is edits[2].args[0]
    large = {id(array): array.shape for array in jax.tree.leaves(given) if array.size >= 48 * 48}
    assert list(large.values()) == [(48, 48)] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", tiny.slow("float16")])
def test_captures_of_a_16_bit_model_are_float32(params, dtype):
    llm = tiny.engine(params, dtype=dtype)
    steering = Intervention("mlp", 0, lambda x, token: jnp.ones_like(x))
    (output,) = tiny.run(llm, PROMPTS[0], max_tokens=1, n=2, capture=ALL, interventions=steering)
    for sample in output.outputs:
        assert {rows.dtype.name for rows in sample.activations.values()} == {"float32"}
    assert np.tile(output.activations["mlp", 0], (999, 1)).mean(0).tolist() == [1] * 48
    logits = atom_jax.unembed(llm.params, output.activations["residual", 1])
    assert logits.dtype == np.float32
    assert logits[-1, : len(params.tokenizer)].argmax() == output["token_ids"][0]


@pytest.mark.slow
def test_a_large_step_gives_the_last_layers_rows_of_every_token(params, fused):
    llm = fused(max_num_batched_tokens=4096, num_gpu_blocks_override=256, max_num_seqs=64)
    prompts = tiny.random_prompts(*[62] * 64)
    outputs = tiny.run(llm, prompts, max_tokens=1, capture={"residual": -1})
    assert_rows_belong_to(params, prompts[-1], outputs[-1].outputs[0])


@pytest.mark.parametrize("strategy", [{}, tiny.slow({"pipeline_parallel_size": 2})], ids=str)
def test_a_logits_processor_decides_the_draw_and_leaves_logprobs_raw(params, strategy):
    def count_up(logits, token, stride):
        return jnp.where(jnp.arange(len(logits)) == (token.id + stride) % 200, 0, -jnp.inf)

    llm = tiny.engine(params, **strategy)
    each = [
        SamplingParams(
            logits_processors=[LogitsProcessor(count_up, n)], logprobs=0, ignore_eos=True
        )
        for n in (1, 7)
    ]
    *counted, plain = llm.generate(PROMPTS[:3], [*each, greedy()], use_tqdm=False)
    assert tiny.ids([plain]) == tiny.ids(llm.generate(PROMPTS[2], greedy(), use_tqdm=False))
    for prompt, stride, tokens in zip(PROMPTS, (1, 7), tiny.ids(counted), strict=False):
        assert tokens == [(prompt[-1] + stride * n) % 200 for n in range(1, 17)]
    raw = atom_jax.score(params, PROMPTS[:2], tiny.ids(counted)).logprobs.sum(1)
    close([output.outputs[0].cumulative_logprob for output in counted], raw)


def test_a_function_that_gives_nan_fails_its_own_request_alone(params, llm):
    broken = greedy(interventions=[Intervention("residual", 0, add, np.nan)])
    failed, other = llm.generate(PROMPTS[:2], [broken, greedy()], use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error"
    assert "your own functions" in failed.outputs[0].stop_reason
    llm.reset_prefix_cache()  # so that the pages that hold NaN are used again
    with tiny.engine(params) as clean:
        expected = tiny.ids(clean.generate(PROMPTS, greedy(), use_tqdm=False))
    assert tiny.ids([other]) == expected[1:2]
    assert tiny.ids(llm.generate(PROMPTS, greedy(), use_tqdm=False)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [{}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}],
    ids=str,
)
def test_router_choices_are_captured_and_can_be_changed(tmp_path, strategy):
    llm = tiny.engine(tiny.load(tiny.write_checkpoint(tmp_path, "mixtral")), **strategy)
    prompt = tiny.prompt_of("mixtral")[0][:30]

    def run(*interventions):
        capture = {"router": 0, "experts": 0, "mlp": 0}
        output = tiny.run(llm, [prompt], max_tokens=1, capture=capture, interventions=interventions)
        return [output[0].activations[point, 0] for point in capture]

    scores, chosen, plain = run()
    assert chosen.dtype == np.int32
    np.testing.assert_array_equal(chosen, np.argsort(-scores)[:, :2])
    _, chosen, by_scores = run(Intervention("router", 0, add, [-99.0, 0, -99, 0]))
    assert {*chosen.ravel().tolist()} == {1, 3}
    *_, by_choice = run(Intervention("experts", 0, lambda x, token: jnp.array([1, 3])))
    close(by_choice, by_scores)
    assert np.abs(by_choice - plain).max() > 1


@pytest.mark.torch
@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "stablelm-parallel-head-norms"])
def test_captures_and_steering_match_pytorch_hooks(name, tmp_path):
    import torch
    from reference import make_expected

    model, expected = make_expected.tiny_model(name), {}
    vector = np.resize(VECTORS, model.config.hidden_size)

    def hook(point, layer):
        def keep(module, inputs, output):
            value = output[0] if isinstance(output, tuple) else output
            if (point, layer) == ("attention", 0):
                value += torch.from_numpy(vector)
            expected[point, layer] = value.reshape(-1, value.shape[-1]).numpy().copy()

        return keep

    points = {"attention": "self_attn", "mlp": "mlp", "residual": ""}
    points |= {"router": "mlp.gate"} if "moe" in name else {}
    for index, layer in enumerate(model.model.layers):
        for point, path in points.items():
            layer.get_submodule(path).register_forward_hook(hook(point, index))

    prompt = tiny.prompt_of(name)[0][:40]
    steering = [Intervention("attention", 0, add, vector)]
    sampling = greedy(capture=dict.fromkeys(points, "all"), interventions=steering)
    (output,) = atom_jax.generate(
        tiny.load(tiny.write_checkpoint(tmp_path, name)), prompt, sampling
    )
    with torch.no_grad():
        logits = model(torch.tensor([prompt + output["token_ids"][:-1]])).logits
    assert logits[0, 39:].argmax(-1).tolist() == output["token_ids"]
    assert output.activations.keys() == expected.keys()
    for site, rows in expected.items():
        close(output.activations[site], rows)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda: {"capture": ["residual"]}, "must be a dict from point to layers"),
        (lambda: {"capture": {"hidden": 0}}, "no point 'hidden'. Choose from embed, q, k"),
        (lambda: {"capture": {"mlp": 1.5}}, "must be a number, a list of numbers, or 'all'"),
        (lambda: {"capture": {"mlp": 2}}, "Prompt 0: layer 2 has no 'mlp'. Choose from 0 to 1"),
        (lambda: {"capture": {"router": 0}}, "this model has no experts"),
        (lambda: {"logits_processors": [lambda ids, logits: logits]}, "atom_jax.LogitsProcessor"),
        (lambda: {"interventions": [Intervention("mlp", 0, add, {"a": 1})]}, "must be an array"),
        (lambda: {"interventions": [Intervention("mlp", 0, add, np.ones(5))]}, r"float32\[48\]"),
        (lambda: {"interventions": [Intervention("mlp", 0, lambda x, t: x[:2])]}, r"shape \(2,\)"),
        (lambda: {"interventions": [Intervention("mlp", 0, lambda x, t: np.sin(x))]}, "pure JAX"),
        (
            lambda: {
                "interventions": [
                    Intervention("mlp", 0, lambda x, t, n=n: n * x) for n in range(17)
                ]
            },
            "17 different functions.*pass them as its arguments",
        ),
    ],
)
def test_bad_probes_are_refused_before_anything_runs(llm, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.run(llm, "go", **fields())
    assert tiny.is_idle(llm._engine)
