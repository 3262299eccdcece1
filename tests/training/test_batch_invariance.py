"""`batch_invariant`: its parts on a CPU, and on a Hopper GPU the promise itself."""

import dataclasses
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from attention_cases import CASES
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import trained

import atom_jax
from atom_jax import SamplingParams
from atom_jax.kernels import OPS, Backend, fixed_order

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"


@jax.jit
def fixed_total(x):
    with fixed_order.tracing(True):
        return fixed_order.total(x)[0]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([8, 5000]), st.integers(-25, 25), st.integers(0, 6), st.booleans())
def test_a_sum_is_the_same_in_any_order_and_is_accurate(size, exponent, spread, signed):
    rng = np.random.default_rng(0)
    x = 10.0 ** rng.normal(exponent, spread / 3, size) * (
        rng.choice([-1, 1], size) if signed else 1
    )
    x = np.float32(x)
    assert fixed_total(x) == fixed_total(rng.permutation(x))
    assert abs(float(fixed_total(x)) - math.fsum(x)) <= 3e-7 * np.abs(np.float64(x)).sum()
    assert np.isnan(fixed_total(np.append(x[1:], np.float32("nan"))))


@pytest.mark.parametrize("name", ["mixed-poisoned", "every-feature-group19", "decode"])
def test_the_attention_kernel_in_the_interpreter(name):
    from atom_jax.kernels.paged_attention import invariant

    dataclasses.replace(CASES[name], fp8=False, poisoned=None).check(invariant.attend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "it needs bfloat16"),
        ({"dtype": "bfloat16"}, "needs a Hopper GPU"),
        ({"dtype": "bfloat16", "tensor_parallel_size": 2}, "one device"),
        ({"dtype": "bfloat16", "quantization": "int8"}, "not quantised"),
    ],
)
def test_what_cannot_keep_the_promise_raises(folder, options, message, monkeypatch):
    params = tiny.load(folder, **options)
    with pytest.raises(ValueError, match=message):
        atom_jax.score(params, [[1]], [[2]], batch_invariant=True)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match=message):
        atom_jax.generate(params, [[1]])


def sampled_and_scored(params, adapter, engines, tokens, longest=150):
    """One request's logprobs from each engine, alone and among others, and then from `score`."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(48, size=n).tolist() for n in (70, 5, longest, 33)]
    sampling = SamplingParams(max_tokens=tokens, seed=3, logprobs=0, ignore_eos=True)
    found, together = [], []
    for options in engines:
        with atom_jax.LLM(
            params, batch_invariant=True, level=0, enable_lora=bool(adapter), **options
        ) as llm:
            outputs = llm.generate(prompts, sampling, lora_request=adapter)
            together.append([output.outputs[0].token_logprobs for output in outputs])
            outputs[1:] = llm.generate(prompts[:1], sampling, lora_request=adapter)  # it is cached
            found += [output.outputs[0] for output in outputs]
    np.testing.assert_array_equal(together[0], together[-1])
    assert all(each.token_ids == found[0].token_ids for each in found)

    def score(params):
        completions = [[1], found[0].token_ids, [2, 3]]
        options = {"batch_invariant": True, "remat": True, "adapter": adapter}
        logprobs = atom_jax.score(params, [prompts[0]] * 3, completions, **options).logprobs[1]
        return logprobs.sum(), logprobs

    gradient, scored = jax.jit(jax.grad(score, has_aux=True))(params)
    rows = np.float32([*(each.token_logprobs for each in found), score(params)[1], scored])
    return rows, gradient, (prompts[0], found[0].token_ids)


@pytest.mark.slow
def test_the_whole_path_in_the_interpreter(tmp_path, monkeypatch):
    """A CPU's matmuls keep no order, so here the results can only be close."""
    for module in ("models.invariance", "kernels.experts.op"):
        monkeypatch.setattr(f"atom_jax.{module}.mosaic_obstacle", lambda device: None)
    for op in ("attention", "linear", "experts"):
        backend = OPS[op].named("invariant")
        monkeypatch.setitem(OPS[op].backends, "invariant", Backend("invariant", backend.run))
    monkeypatch.setattr("atom_jax.runner.state.pages_dtype", lambda dtype, platform: dtype)
    params = tiny.load(tiny.write_checkpoint(tmp_path, "qwen3-moe"), dtype="bfloat16")
    adapter = trained(params, 1)
    sizes = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
    rows, gradient, (prompt, tokens) = sampled_and_scored(params, adapter, [sizes], 3)

    def plain(params):
        return atom_jax.score(params, [prompt], [tokens], adapter=adapter).logprobs.sum()

    expected, wanted = jax.value_and_grad(plain)(params)
    np.testing.assert_allclose(rows.sum(1), expected, atol=0.15)
    a, b = (np.float32(each.weights["embed"]["tokens"]) for each in (gradient, wanted))
    assert np.linalg.norm(a - b) < 0.2 * np.linalg.norm(b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "with_adapter"),
    [("qwen3-0.6b", True), ("qwen3-30b-a3b", False), ("gemma-4-12b", False)],
)
def test_the_same_bits_on_a_gpu(model, with_adapter):
    sizes = {"num_hidden_layers": 2, "vocab_size": 32_000}
    params = tiny.load(CONFIGS / model, load_format="dummy", hf_overrides=sizes)
    adapter = jax.tree.map(lambda x: x / 10, trained(params, 1)) if with_adapter else None
    roomy = {"num_gpu_blocks_override": 1024, "max_num_seqs": 4}
    cramped = {"num_gpu_blocks_override": 70, "max_num_batched_tokens": 16}  # it preempts
    rows, gradient, _ = sampled_and_scored(params, adapter, [roomy, cramped], 100, longest=900)
    np.testing.assert_array_equal(rows, np.broadcast_to(rows[0], rows.shape))
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
