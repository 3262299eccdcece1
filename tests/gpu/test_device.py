"""What only a GPU can show: float32 precision, huge pools, and the memory budget.

The `memory` tests take the whole GPU, so each is a process of its own and they run in turn.
"""

import ctypes
import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from attention_cases import Case
from scipy.special import log_softmax

import atom_jax
from atom_jax.kernels import OPS
from atom_jax.kernels.paged_attention import paged_attention, pages_shape, write_pages
from atom_jax.models.host_memory import cuda_driver

pytestmark = pytest.mark.gpu

QWEN = Path(__file__).parents[2] / "benchmarks" / "configs" / "qwen3-0.6b"


def test_float32_is_not_tf32(folder):
    params = tiny.load(folder, dtype="float32")
    ids, positions = tiny.prompt_of("llama")
    expected = tiny.expected_logits("llama")
    logits = atom_jax.forward(params, np.array([ids]))[0, positions]
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)
    (output,) = atom_jax.generate(params, [ids], max_tokens=0, prompt_logprobs=0)
    paged = [output.prompt_logprobs[at + 1][ids[at + 1]].logprob for at in positions]
    wanted = log_softmax(expected, axis=-1)[range(len(positions)), np.take(ids, positions + 1)]
    np.testing.assert_allclose(paged, wanted, atol=2e-4, rtol=0)


def test_an_ngram_table_is_read_from_the_host(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "qwen4-moe")
    ids, positions = tiny.prompt_of("qwen4-moe")
    params = tiny.load(folder, dtype="float32")
    table = params.weights["layers"][0]["ngrams"]["table"]
    memory_type, address = ctypes.c_uint(), ctypes.c_uint64(table.unsafe_buffer_pointer())
    with cuda_driver(table.device) as cuda:
        assert cuda.cuPointerGetAttribute(ctypes.byref(memory_type), 2, address) == 0
    assert memory_type.value == 1  # CU_MEMORYTYPE_HOST

    expected = tiny.expected_logits("qwen4-moe")
    logits = atom_jax.forward(params, np.array([ids]))[0, positions]
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    gradient = jax.jit(jax.grad(lambda p: atom_jax.forward(p, np.array([ids[:9]])).sum()))(params)
    assert gradient.weights["layers"][0]["ngrams"]["table"].any()
    with atom_jax.LLM(params, level=0, num_gpu_blocks_override=2048, max_model_len=512) as llm:
        (output,) = llm.generate([ids[: positions[1] + 1]], atom_jax.SamplingParams(temperature=0))
    assert output["token_ids"][0] == expected[1].argmax()
    halved = tiny.load(folder, dtype="bfloat16").weights["layers"][0]["ngrams"]["table"]
    np.testing.assert_array_equal(halved + 0, table.astype(jnp.bfloat16))


def test_filters_on_a_gpu(folder):
    params = tiny.load(folder, dtype="float32")
    ids, positions = tiny.prompt_of("llama")
    order = np.argsort(-tiny.expected_logits("llama")[1])
    for fields, kept in [({"top_k": 3}, 3), ({"top_p": 1e-9}, 1), ({"min_p": 1.0}, 1)]:
        prompt = ids[: positions[1] + 1]
        (output,) = atom_jax.generate(params, prompt, n=200, max_tokens=1, temperature=9, **fields)
        assert {sample.token_ids[0] for sample in output.outputs} == set(order[:kept])


def test_grammars_on_a_gpu(folder):
    digits = atom_jax.StructuredOutputsParams(regex=r"\d{12}")
    each = [atom_jax.SamplingParams(top_p=0.9, structured_outputs=form) for form in (digits, None)]
    with tiny.engine(folder, dtype="bfloat16") as llm:
        outputs = llm.generate(tiny.random_prompts(40, 3, 9, 20), each * 2)
    assert [bool(re.fullmatch("[0-9]{12}", out.text)) for out in outputs] == [True, False] * 2


@pytest.mark.parametrize("backend", ["mosaic", "triton", "xla"])
def test_the_last_page_of_an_array_of_over_2_to_the_31_elements(backend):
    params = tiny.load(QWEN, load_format="dummy", hf_overrides={"num_hidden_layers": 1})
    pages = 2**31 // (8 * 2 * 16 * 128) + 64
    llm = tiny.engine(params, num_gpu_blocks_override=pages, attention_backend=backend)
    (prompt,) = tiny.random_prompts(45)
    (first,) = tiny.run(llm, prompt, max_tokens=4, logprobs=5)
    llm.reset_prefix_cache()
    scheduler, (stage,) = llm._engine.scheduler, llm._engine.executor.runners[0].stages
    assert stage.state.kv_cache[0].size > 2**31
    pool = scheduler.state.pool._replace(untouched=pages - 3)
    scheduler.state = dataclasses.replace(scheduler.state, pool=pool)
    (last,) = tiny.run(llm, prompt, max_tokens=4, logprobs=5)
    assert last.outputs == first.outputs
    assert np.asarray(stage.state.kv_cache[0][-1:]).any()


@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_scores_far_past_a_soft_cap_and_sinks_of_any_size(backend):
    """A GPU's tanh and exponential are approximate, and the interpreter's are not."""
    case = Case(((1, 900), (600, 700)), group=4, head_dim=256, window=512, soft_cap=50.0)
    (queries, pages, batch), _ = case.build()
    sinks = jnp.array([[-jnp.inf, 0, 48, 1e4]], jnp.bfloat16)
    actual, expected = (
        np.float64(
            case.jitted(paged_attention, sinks=sinks, backend=name)(16 * queries, pages, batch)
        )
        for name in (backend, "xla")
    )
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert not actual[:, :, -1].any()  # that sink takes all the weight


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_xla_reads_and_writes_the_pool_in_place(kv_heads):
    def layer(queries, keys_values, pages, batch):
        pages = write_pages(pages, keys_values, batch.locate(len(queries), 16)[1])
        return paged_attention(queries, pages, batch, scale=1.0, backend="xla"), pages

    (queries, _, batch), _ = Case(((1, 70), (20, 150)), kv_heads=kv_heads).build()
    pages = jax.ShapeDtypeStruct(pages_shape(2**14, kv_heads, 16, 64), jnp.bfloat16)
    lowered = jax.jit(layer, donate_argnames="pages").lower(queries, queries, pages, batch)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < pages.size / 10


def test_the_kernels_give_the_same_under_shard_map():
    params = tiny.load(QWEN, load_format="dummy", hf_overrides={"num_hidden_layers": 2})
    prompts, outputs = tiny.random_prompts(900, 40), []
    for mesh in (None, {"tensor": 1}):
        llm = tiny.engine(
            params, mesh=mesh, max_num_batched_tokens=1024, num_gpu_blocks_override=99
        )
        assert (llm.attention_backend, bool(llm.params.layout.mesh)) == (
            "mosaic+triton",
            bool(mesh),
        )
        outputs.append(tiny.run(llm, prompts, max_tokens=9, logprobs=0))
    assert tiny.ids(outputs[0]) == tiny.ids(outputs[1])
    totals = [[output["cumulative_logprob"] for output in run] for run in outputs]
    np.testing.assert_allclose(*totals, atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"num_scheduler_steps": 1},
        {"num_scheduler_steps": 1, "prefetch_weights": True},
        {"prefetch_weights": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"method": "eagle3", "prefetch_weights": True},
        {"method": "dflash"},
        {"method": "draft_model"},
    ],
    ids=str,
)
def test_decodes_draw_what_the_dense_pass_finds_likeliest(options, tmp_path):
    """Within rounding. A kernel that started too early, or wrote a wrong page, would not."""
    layers = {"num_hidden_layers": 6, "vocab_size": 4096, "tie_word_embeddings": False}
    params = tiny.load(QWEN, load_format="dummy", hf_overrides=layers)
    if method := options.get("method"):
        config = json.loads((QWEN / "config.json").read_text()) | layers | {"num_hidden_layers": 1}
        (tmp_path / "config.json").write_text(json.dumps(config | {"mask_token_id": 9}))
        drafter = params
        if method != "draft_model":
            drafter = atom_jax.load_drafter(tmp_path, params, method=method, load_format="dummy")
        always = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
        options = options | {"method": None, "speculative_config": {"model": drafter, **always}}
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 512}
    prompts = tiny.random_prompts(*range(30, 230, 10))
    lengths = [60] * 3 + [30] * 17
    each = [atom_jax.SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in lengths]
    outputs = tiny.engine(params, **sizes, **options).generate(prompts, each)

    rows = [prompt + ids for prompt, ids in zip(prompts, tiny.ids(outputs), strict=True)]
    tokens = np.array([np.pad(row, (0, 256 - len(row))) for row in rows])
    logits = np.asarray(jax.jit(atom_jax.forward)(params, tokens))
    shortfall = (
        logits.max(-1)[:, :-1] - np.take_along_axis(logits[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    )
    for row, prompt, missed in zip(rows, prompts, shortfall, strict=True):
        assert missed[len(prompt) - 1 : len(row) - 1].max() < 0.1 * logits.std()
    if method == "draft_model":
        assert np.mean([out.metrics.speculation.acceptance_rate for out in outputs]) > 0.7


@pytest.mark.parametrize("prefetch_weights", [False, True])
def test_a_long_decode_repeats_to_the_last_bit(prefetch_weights):
    """A race between a cluster's blocks spoils few steps, and seldom changes a token."""
    layers = {"num_hidden_layers": 6, "vocab_size": 4096}
    params = tiny.load(QWEN, load_format="dummy", hf_overrides=layers)
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 512}
    llm = tiny.engine(params, **sizes, prefetch_weights=prefetch_weights)
    prompts = tiny.random_prompts(*range(40, 70, 5))
    sampling = atom_jax.SamplingParams(max_tokens=600, temperature=0, ignore_eos=True, logprobs=0)
    totals = set()
    for _ in range(4):
        llm.reset_prefix_cache()
        outputs = llm.generate(prompts, sampling)
        assert [len(ids) for ids in tiny.ids(outputs)] == [600] * 6
        totals.add(tuple(out.outputs[0].cumulative_logprob for out in outputs))
    assert len(totals) == 1


def test_probes_on_the_kernels_give_what_xla_gives():
    params = tiny.load(QWEN, load_format="dummy", hf_overrides={"num_hidden_layers": 2})
    vector = np.random.default_rng(0).standard_normal(params.config.hidden_size, np.float32)
    steering = [atom_jax.Intervention("attention", 0, lambda x, token, v: x + v, vector)]
    forced = [atom_jax.LogitsProcessor(lambda x, token: x.at[token.position].set(1e9))]
    fields = {"capture": {"mlp": 0, "residual": -1}, "logits_processors": forced, "max_tokens": 9}

    def rows(interventions, **options):
        with tiny.engine(params, max_num_batched_tokens=1024, **options) as llm:
            prompts = tiny.random_prompts(900, 40)
            outputs = tiny.run(llm, prompts, interventions=interventions, **fields)
        assert tiny.ids(outputs) == [list(range(899, 908)), list(range(39, 48))]
        return np.vstack([x for out in outputs for x in out.activations.values()], dtype="float32")

    exact = rows(steering, kernel_backends=dict.fromkeys(OPS, "xla"))
    errors = [np.linalg.norm(rows(each) - exact) / np.linalg.norm(exact) for each in (steering, [])]
    assert errors[0] < 0.02 < 0.2 < errors[1]


def in_a_process(script):
    start = f"""
import json, atom_jax, jax
OPTIONS = dict(load_format="dummy", level=0)
QWEN = {str(QWEN)!r}
stat = lambda name: jax.devices()[0].memory_stats()[name]
"""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_memory_is_used_up_to_the_budget_and_given_back():
    facts, _ = in_a_process("""
from atom_jax.runner.memory import read_device_memory
total, baseline = read_device_memory(jax.devices()[0]).total, stat("bytes_in_use")
prompts = [[i] * 32 for i in range(255)] + [list(range(8000))]
sampling = atom_jax.SamplingParams(
    max_tokens=2, top_k=50, top_p=0.9, presence_penalty=1, logprobs=5, prompt_logprobs=1
)
llm = atom_jax.LLM(QWEN, **OPTIONS)
llm.generate(prompts, sampling)
llm.generate([list(range(i, i + 8192)) for i in range(3)], atom_jax.SamplingParams(max_tokens=2))
peak, first = stat("peak_bytes_in_use"), llm
llm = atom_jax.LLM(QWEN, **OPTIONS)
pools = [first.kv_cache_tokens, llm.kv_cache_tokens]
again = len(first.generate(prompts[:255], sampling))
del llm, first
print(json.dumps([peak / total, pools, again, stat("bytes_in_use") - baseline]))
""")
    peak, (first, second), again, left = facts
    assert 0.85 < peak <= 0.9
    assert second > 0.95 * first
    assert again == 255
    assert left < 64 << 20


def test_memory_of_generate_is_modest_and_a_started_backend_is_reported():
    (share, pool), log = in_a_process("""
import os
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.75"  # as if JAX had started before the import
params = atom_jax.load(QWEN, load_format="dummy", hf_overrides={"num_hidden_layers": 4})
atom_jax.generate(params, [[1, 2, 3]], max_tokens=1)
share = stat("bytes_in_use") / stat("bytes_limit")
print(json.dumps([share, atom_jax.LLM(params, level=0).kv_cache_tokens]))
""")
    assert share < 0.05
    assert pool > 0
    assert "JAX is capped at 75% of the GPU" in log


def test_memory_of_quantised_weights_is_their_packed_size():
    held, _ = in_a_process("""
held, llama = {}, QWEN.replace("qwen3-0.6b", "llama-3.1-8b")
for scheme in ("int4", "nf4", "fp8"):
    params = atom_jax.load(llama, load_format="dummy", quantization=scheme)
    held[scheme] = stat("bytes_in_use")
    del params
print(json.dumps(held))
""")
    layers, tables = 32 * 4096 * (6144 + 4096 + 3 * 14336), 2 * 128_256 * 4096
    # A group has a 16-bit scale, and for int4 a 4-bit zero point, as in a GPTQ checkpoint.
    for scheme, bits in {"int4": 4 + 20 / 128, "nf4": 4 + 16 / 64, "fp8": 8}.items():
        assert 1 < held[scheme] / (layers * bits / 8 + tables * 2) < 1.1


def test_stored_programs_give_the_same_tokens(tmp_path, monkeypatch):
    """The second start stores what JAX's own cache gave it, and the third loads that."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    script = """
lowered = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **rest: lowered.append("mlir" in event and "_step" in fun_name)
)
sizes = dict(max_num_batched_tokens=1, num_gpu_blocks_override=64, max_model_len=64)
llm = atom_jax.LLM(QWEN, load_format="dummy", hf_overrides={"num_hidden_layers": 2}, **sizes)
(output,) = llm.generate([5, 6, 7], atom_jax.SamplingParams(seed=0, top_p=0.9, ignore_eos=True))
print(json.dumps([output["token_ids"], any(lowered)]))
"""
    first, _ = in_a_process(script)
    shutil.rmtree(tmp_path / "atom_jax-programs")
    assert in_a_process(script)[0] == first == [first[0], True]
    assert in_a_process(script)[0] == [first[0], False]
