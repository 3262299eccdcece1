"""Recurrent states, shared caches and latents give transformers' tokens, come what may."""

import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from interrupts import interrupt_at
from oracle import oracle

import atom_jax
from atom_jax import Intervention, SamplingParams
from atom_jax.kernels.recurrence import DELTA_RULE

KINDS = "qwen3.5", tiny.slow("gemma4-small"), tiny.slow("deepseek-v3"), tiny.slow("qwen4-moe")
ROOMY = {"num_gpu_blocks_override": 128}
PROMPT = tiny.prompt_of("qwen3.5")[0][:70]  # the same for all of these


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def load(name, **options):
        return tiny.load(tiny.write_checkpoint(tmp_path_factory.mktemp("model"), name), **options)

    return load


def greedy(name):
    return tiny.expected()["greedy"][name]


def run(llm, copies=1):
    return tiny.run(llm, [PROMPT] * copies, max_tokens=20)


def drafter(name):
    """A proposer that knows most of what follows the prompt."""
    completion = types.SimpleNamespace(token_ids=greedy(name))
    return oracle([types.SimpleNamespace(prompt_token_ids=PROMPT, outputs=[completion])], wrong=0.3)


@pytest.mark.parametrize("name", ["qwen3.5", tiny.slow("qwen4-moe")])
def test_tiny_chunks_beside_other_requests_and_then_a_warm_cache(name, model):
    llm = tiny.engine(model(name), max_num_batched_tokens=7, **ROOMY)
    outputs = tiny.run(llm, [PROMPT[:9], PROMPT, PROMPT[::-1]], max_tokens=20)
    (again,) = run(llm)
    assert tiny.ids([outputs[1], again]) == [greedy(name)] * 2
    assert again.num_cached_tokens == 64
    assert tiny.is_idle(llm._engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen4"])
def test_rejected_drafts_leave_no_trace(name, model):
    llm = tiny.engine(model(name), speculative_config=drafter(name), **ROOMY)
    # The later prompts bring steps without drafts between those with them.
    lengths = [20, 3, 20, 9, 20, 5, 20]
    each = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in lengths]
    outputs = llm.generate([PROMPT] * len(each), each, use_tqdm=False)
    assert tiny.ids(outputs) == [greedy(name)[:length] for length in lengths]
    assert 0.2 < outputs[0].metrics.speculation.acceptance_rate < 1


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_preemption(name, model, plans):
    options = {"block_size": 4, "max_num_seqs": 2, "enable_prefix_caching": False}
    spec = tiny.engine(model(name), **options, **ROOMY)._engine.executor.spec
    # Room for both prompts, and not for both completions.
    llm = tiny.engine(model(name), num_gpu_blocks_override=2 * spec.num_pages_for(74), **options)
    assert tiny.ids(run(llm, copies=2)) == [greedy(name)] * 2
    assert any(plan.preempted for plan in plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_samples_share_their_prompt(name, model, plans):
    (output,) = tiny.run(tiny.engine(model(name), **ROOMY), [PROMPT], n=3, top_k=1, temperature=1)
    assert [each.token_ids for each in output.outputs] == [greedy(name)[:16]] * 3
    assert sum(len(chunk.tokens) for plan in plans for chunk in plan.chunks) == 70 + 2 * 6


@pytest.mark.parametrize("name", KINDS)
def test_pages_full_of_nan_and_an_abort_in_prefill_have_no_effect(name, model):
    llm = tiny.engine(model(name), **ROOMY)
    layers = llm._engine.executor.runners[0].stages[0].state.kv_cache
    layers[:] = [pages * jnp.nan for pages in layers]
    llm.add_request("left", PROMPT, SamplingParams())
    llm.step()
    llm.step()
    llm.abort_request("left")
    assert tiny.ids(run(llm, copies=2)) == [greedy(name)] * 2
    assert tiny.is_idle(llm._engine)


def spoil(x, token, _):
    return x * jnp.nan


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
def test_a_request_full_of_nan_harms_neither_its_neighbours_nor_its_slot(name, model):
    llm, fields = tiny.engine(model(name), **ROOMY), {"temperature": 0, "ignore_eos": True}
    broken = SamplingParams(interventions=[Intervention("residual", 0, spoil, 0.0)], **fields)
    each = [SamplingParams(max_tokens=20, **fields), broken] * 3
    outputs = llm.generate([PROMPT, PROMPT[:21]] * 3, each, use_tqdm=False)
    assert tiny.ids(outputs[::2]) == [greedy(name)] * 3
    assert {output.outputs[0].finish_reason for output in outputs[1::2]} == {"error"}


@pytest.mark.parametrize("name", KINDS)
def test_no_state_outlives_its_weights(name, model):
    llm = tiny.engine(jax.tree.map(lambda weight: 0.8 * weight, model(name)), **ROOMY)
    assert tiny.ids(run(llm)) != [greedy(name)]
    llm.update_params(model(name))
    (output,) = run(llm)
    assert (tiny.ids([output]), output.num_cached_tokens) == ([greedy(name)], 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_an_interrupt_anywhere_in_a_step(name, model):
    llm = tiny.engine(model(name), **ROOMY)

    def twice():
        llm.reset_prefix_cache()
        return tiny.ids(tiny.run(llm, [PROMPT] * 2, max_tokens=3))

    twice()
    with interrupt_at(None) as lines:
        twice()
    for line in random.Random(0).sample(range(1, lines[0]), 25):
        with pytest.raises(KeyboardInterrupt), interrupt_at(line):
            twice()
        assert tiny.ids(tiny.run(llm, [PROMPT], max_tokens=3)) == [greedy(name)[:3]]


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_gpus_programs_with_several_steps_a_launch(name, model, fused, plans):
    llm = fused(model(name), num_scheduler_steps=4, **ROOMY)
    each = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in (20, 7, 14)]
    outputs = llm.generate([PROMPT] * 3, each, use_tqdm=False)
    assert tiny.ids(outputs) == [greedy(name)[:length] for length in (20, 7, 14)]
    assert any(plan.steps == 4 for plan in plans)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        # Two of these stages have no keys and values.
        ("qwen3.5", {"pipeline_parallel_size": 3, "data_parallel_size": 2}),
        ("qwen3.5-moe", {"tensor_parallel_size": 4, "rules": "weight-gathered"}),
        ("qwen4", {"pipeline_parallel_size": 2}),
        ("qwen4-moe", {"tensor_parallel_size": 4}),
        ("gemma4-small", {"tensor_parallel_size": 4}),
        ("gemma4-moe", {"tensor_parallel_size": 4, "rules": "sequence-parallel"}),
        ("gpt-oss", {"tensor_parallel_size": 4, "rules": "all-to-all"}),
        ("deepseek-v2", {"tensor_parallel_size": 4}),
        ("deepseek-v3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
)
def test_on_a_mesh_with_drafts_where_it_can_have_them(name, layout, model):
    drafts = {} if "pipeline_parallel_size" in layout else {"speculative_config": drafter(name)}
    llm = tiny.engine(model(name, **layout), max_num_batched_tokens=16, **drafts, **ROOMY)
    assert tiny.ids(run(llm, copies=3)) == [greedy(name)] * 3


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16"}, tiny.slow({"dtype": "float16"}), tiny.slow({"kv_cache_dtype": "fp8"})],
)
@pytest.mark.slow
def test_a_state_keeps_its_float32_bits_in_narrow_pages(options, tmp_path):
    """With no attention at all, only the rounding of the activations is left."""
    stored = tiny.tensors_of("qwen3.5")
    tensors = {name: t for name, t in stored.items() if "layers" not in name or "layers.0" in name}
    changes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    folder = tiny.write_checkpoint(tmp_path, "qwen3.5", tensors, **changes)
    params = tiny.load(folder, dtype=options.get("dtype", "float32"))
    assert params.weights["layers"][0]["attention"]["log_rate"].dtype == jnp.float32

    def scores(tokens_a_step):
        llm = tiny.engine(params, max_num_batched_tokens=tokens_a_step, **options, **ROOMY)
        return tiny.scores(tiny.run(llm, [PROMPT[:32]], prompt_logprobs=0, max_tokens=0)[0])

    assert np.abs(np.subtract(scores(1), scores(32))).mean() < (
        0.02 if "dtype" in options else 1e-5
    )


def test_what_cannot_be_split_or_drafted_with_is_refused_by_name(model):
    with pytest.raises(ValueError, match=r"input for each layer.*tensor_parallel_size"):
        tiny.engine(model("gemma4-small", pipeline_parallel_size=2))
    with pytest.raises(ValueError, match="attention heads"):
        model("qwen3.5", tensor_parallel_size=8)  # it has four key heads
    with pytest.raises(ValueError, match="draft model cannot have recurrent"):
        config = {"model": model("qwen3.5"), "num_speculative_tokens": 2}
        tiny.engine(model("gpt-oss"), speculative_config=config)
    atom_jax.register_attention_backend("keys-and-values", lambda *arrays, **variant: None)
    with pytest.raises(ValueError, match="holds latents"):
        tiny.engine(model("deepseek-v3"), attention_backend="keys-and-values")


@pytest.mark.slow
def test_the_delta_rules_kernels_in_an_engine_with_drafts_on_a_mesh(
    tmp_path, fused, no_compile_cache
):
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    folder = tiny.write_checkpoint(tmp_path, "qwen3.5")
    params = tiny.load(folder, load_format="dummy", hf_overrides=sizes)
    prompts, sampling = [PROMPT[:40], PROMPT[:1], PROMPT[:40]], {"max_tokens": 9, "logprobs": 0}
    expected = tiny.run(tiny.engine(params, **ROOMY), prompts, **sampling)

    atom_jax.register_backend("delta_rule", "interpreted", DELTA_RULE.named("triton").run)
    options = {"speculative_config": oracle(expected, wrong=0.3), "tensor_parallel_size": 2}
    llm = fused(params, kernel_backends={"delta_rule": "interpreted"}, **options, **ROOMY)
    ours = tiny.run(llm, prompts, **sampling)
    assert tiny.ids(ours) == tiny.ids(expected)
    totals = [[output.outputs[0].cumulative_logprob for output in run] for run in (ours, expected)]
    np.testing.assert_allclose(*totals, atol=1e-4)
    assert ours[0].metrics.speculation.num_accepted_tokens > 0
    assert ours[2].num_cached_tokens == 32
