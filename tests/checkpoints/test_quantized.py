"""Quantised checkpoints against their own tools, and quantising here."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantized_models as stored
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from tiny import slow

import atom_jax
from atom_jax import CheckpointError, Quantized
from atom_jax.kernels.quantized import BITS, Form, pack, unpack
from atom_jax.models import paths, quantizing

CONFIGS = tiny.REFERENCE.parents[1] / "benchmarks/configs"
PROMPT = np.random.RandomState(0).randint(3, 16, 40).tolist()
UP, DOWN = (f"model.layers.0.mlp.{name}_proj." for name in ("up", "down"))


def assert_equals_its_tools(params, name, folder):
    atom_jax.save(params, folder, format="hf")
    ours, expected = stored.tensors_in(folder / "model.safetensors"), stored.facts(name, "expected")
    assert {n: [t, stored.digest(ours[n], t)] for n, (t, _) in expected.items()} == expected


def assert_runs_as_its_values(llm):
    """The plain pass, which is tested against transformers, is the reference."""
    plain = atom_jax.dequantize(atom_jax.shard(llm.params, tensor_parallel_size=1))
    (output,) = tiny.run(llm, [PROMPT], max_tokens=3, prompt_logprobs=0)
    tokens = PROMPT + output.outputs[0].token_ids
    exact = log_softmax(atom_jax.forward(plain, np.array([tokens]))[0], axis=-1)
    np.testing.assert_allclose(tiny.scores(output), exact[range(39), PROMPT[1:]], atol=1e-3)
    assert exact[39:-1].argmax(1).tolist() == tokens[40:]


@pytest.mark.parametrize("name", stored.NAMES)
def test_a_format_equals_its_own_tools_dequantisation(name, tmp_path, caplog):
    params = tiny.load(stored.write(tmp_path / "in", name))
    packed = {path[-2] for path in paths.forms_of(params.weights)}
    mixed = "some-plain" in name  # its keys are plain, and its queries and values not
    assert packed == {"up", "down", *(() if mixed or "stacked" in name else ("qkv", "out"))}
    assert ("dequantised" in caplog.text) == mixed
    assert_equals_its_tools(params, name, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        slow("gptq-v1-4bit-ordered", {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}),
        ("gptq-v2-8bit-ordered-experts", {"tensor_parallel_size": 2}),
        slow(
            "gptq-v2-8bit-ordered-experts",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        ),
        slow("ct-w4-ordered", {"tensor_parallel_size": 2, "rules": "weight-gathered"}),
        slow("ct-fp8-tensor", {"tensor_parallel_size": 4, "rules": "sequence-parallel"}),
        slow("bnb-fp4-nested-gpt2", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_format_on_a_mesh(name, strategy, tmp_path, fused):
    params = tiny.load(stored.write(tmp_path / "in", name), **strategy)
    moved = atom_jax.shard(tiny.load(tmp_path / "in"), **strategy)
    jax.tree.map(np.testing.assert_array_equal, params, moved)
    layer = params.weights["layers"][0]
    codes = layer.get("mlp", layer.get("experts"))["down"]["kernel"].codes
    assert codes.addressable_shards[0].data.size * strategy["tensor_parallel_size"] == codes.size
    assert_equals_its_tools(params, name, tmp_path / "out")
    assert_runs_as_its_values(fused(params, max_num_batched_tokens=16))


def test_fused_tensors_that_disagree_are_dequantised(tmp_path, caplog):
    name = "gptq-v1-4bit-ordered"
    tensors, whole = stored.tensors_of(name), tiny.load(stored.write(tmp_path / "whole", name))
    tensors[UP + "g_idx"] = tensors[UP + "g_idx"][::-1]
    params = tiny.load(stored.write(tmp_path / "odd", name, tensors))
    assert "layers.0.mlp.up.kernel, are dequantised" in caplog.text
    ours, expected = (p.weights["layers"][0]["mlp"]["up"]["kernel"] for p in (params, whole))
    np.testing.assert_array_equal(ours[0], expected.dequantize()[0])
    assert not np.allclose(ours[1], expected.dequantize()[1])


def test_settings_in_a_file_of_their_own(tmp_path):
    name = "gptq-v2-4bit"
    config = stored.facts(name, "config")
    folder, settings = stored.write(tmp_path / "in", name), config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="no tensor"):
        tiny.load(folder)
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    for wanted in (None, "gptq_marlin"):
        assert_equals_its_tools(
            tiny.load(folder, quantization=wanted), name, tmp_path / str(wanted)
        )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"version": "GEMV"}, "version='gemv'.*'gemm'"),
        ("awq", {"quant_method": "hqq"}, "'hqq'.*awq, bitsandbytes"),
        ("gptq-v2-4bit", {"bits": 3}, "bits=3.*4 or 8"),
        ("gptq-v2-4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("bnb-nf4", {"load_in_8bit": True}, "load_in_8bit"),
        ("fp8-block", {"weight_block_size": 128}, "blocks of 128"),
        ("ct-w4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-w4", {"transform_config": {"config_groups": {}}}, "rotates"),
        ("ct-w4", {"config_groups": ["weights"]}, "malformed"),
        ("gptq-v2-4bit", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-v2-4bit", {"adapter": {"name": "lora"}}, "adapter="),
        ("gptq-v2-4bit", {"method": "qqq"}, "method='qqq'"),
        ("gptq-v2-4bit", {"dynamic": {"+:.*mlp.*": {"format": "gptq"}}}, "format='gptq'"),
        ("awq", {"backend": "llm-awq"}, "backend='llm-awq'"),
        ("fp8-block", {"weight_scale_semantics": "log"}, "semantics='log'"),
        ("ct-w4", {"config_groups": {"a": {"weights": {"novel": 1}}}}, "novel=1"),
        *(
            (name, {"novel": False}, "novel=False")
            for name in ("awq", "gptq-v2-4bit", "bnb-nf4", "fp8-block", "ct-w4")
        ),
    ],
)
def test_what_cannot_be_read_is_refused(name, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.load(stored.write(tmp_path, name, **settings))


@pytest.mark.parametrize(
    ("name", "part", "damage", "message"),
    [
        ("awq", "qzeros", None, "no tensor"),
        ("awq", "qweight", np.transpose, "has shape"),
        ("gptq-v2-4bit", "qweight", lambda x: x[:9], "4 or 8 bits"),
        ("gptq-v2-4bit", "scales", np.transpose, "equal groups"),
        ("gptq-v1-4bit-ordered", "g_idx", np.zeros_like, "3 equal groups"),
        ("gptq-v1-4bit-ordered", "g_idx", None, "no tensor"),
        ("fp8-block", "weight_scale_inv", np.transpose, "fits no blocks"),
        ("ct-fp8-tensor", "weight_scale", None, "no tensor"),
        ("ct-w4-zero-points", "weight_zero_point", None, "no tensor"),
        ("bnb-nf4", "weight.quant_map", np.negative, "levels"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[:9], "damaged"),
    ],
)
def test_a_bad_tensor_is_named(name, part, damage, message, tmp_path):
    tensors = stored.tensors_of(name)
    if damage:
        tensors[DOWN + part] = damage(tensors[DOWN + part])
    else:
        del tensors[DOWN + part]
    with pytest.raises(CheckpointError, match=message) as caught:
        tiny.load(stored.write(tmp_path, name, tensors))
    assert f"down_proj.{part}" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("gptq-v2-4bit", "GPTQConfig", {"bits": 4}),
        ("awq", "AwqConfig", {}),
        ("bnb-nf4", "BitsAndBytesConfig", {"load_in_4bit": True}),
        ("fp8-block", "FineGrainedFP8Config", {}),
    ],
)
@pytest.mark.torch
def test_every_field_that_transformers_writes_is_known(name, tool, arguments, tmp_path):
    import transformers

    written = json.loads(json.dumps(getattr(transformers, tool)(**arguments).to_dict()))
    settings = written | stored.facts(name, "config")["quantization_config"]
    assert paths.forms_of(tiny.load(stored.write(tmp_path, name, **settings)).weights)


@pytest.mark.parametrize(
    ("method", "shape"), [("tensor", ()), ("row", (64,)), ("block", (2, 3))], ids=str
)
def test_gptqmodels_fp8_divides_by_its_scales(method, shape, tmp_path):
    tensors = stored.tensors_of("fp8-block")
    scales = np.random.default_rng(0).uniform(100, 900, shape).astype(np.float32)
    tensors[DOWN + "weight_scale_inv"] = scales
    settings = {"method": "fp8", "bits": 8, "format": "float8_e4m3fn", "meta": {"pack_impl": "cpu"}}
    settings |= {"weight_scale_method": method, "weight_scale_semantics": "inverse"}
    params = tiny.load(stored.write(tmp_path, "fp8-block", tensors, **settings))
    divisors = np.kron(scales, np.ones((32, 32))) if method == "block" else scales.reshape(-1, 1)
    expected = tensors[DOWN + "weight"].astype(np.float32) / divisors
    ours = params.weights["layers"][0]["mlp"]["down"]["kernel"].dequantize()
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


def load_with_kv_scales(folder, scales):
    """A tiny Llama with these tensors in its second layer's attention."""
    prefix = "model.layers.1.self_attn."
    extra = {prefix + name: np.array(scale, np.float32) for name, scale in scales.items()}
    return tiny.load(tiny.write_checkpoint(folder, "llama", tiny.tensors_of("llama") | extra))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 2, "v_scale": [0.5], "q_scale": 3}, (2, 0.5)),
        ({"attn.k_scale": 2, "attn.v_scale": 0.5}, (2, 0.5)),
        ({"k_proj.k_scale": 2, "v_proj.v_scale": 0.5}, (2, 0.5)),
        ({"qkv_proj.k_scale": 2, "qkv_proj.v_scale": 0.5}, (2, 0.5)),
        ({"k_proj.output_scale": 2, "v_proj.output_scale": 0.5}, (2, 0.5)),
        ({"k_cache.scale": 2, "v_cache.scale": 0.5}, (2, 0.5)),
        ({"k_scale": [[[1]], [[2]]], "v_scale": [[[0.5]], [[0.25]]]}, (2, 0.5)),
        ({"kv_scale": 2}, (2, 2)),
        ({"k_scale": 2, "v_scale": -1}, (2, 2)),
    ],
    ids=str,
)
def test_kv_scales_in_each_spelling(scales, expected, tmp_path):
    assert load_with_kv_scales(tmp_path, scales).config.kv_scales == ((1, 1), expected)


def test_a_kv_scale_that_is_no_number_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"self_attn\.k_scale .* is nan"):
        load_with_kv_scales(tmp_path, {"k_scale": np.nan})


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_kv_scales_are_saved(format, tmp_path):
    params = load_with_kv_scales(tmp_path / "in", {"k_scale": 0.3, "v_scale": 0.007})
    atom_jax.save(params, tmp_path / "out", format=format)
    assert tiny.load(tmp_path / "out").config.kv_scales == params.config.kv_scales != ()


def test_what_quantization_cannot_do(folder, params, tmp_path):
    with pytest.raises(ValueError, match=r"calibration.*'fp8', 'int8', 'int4' or 'bitsandbytes'"):
        tiny.load(folder, quantization="awq")
    with pytest.raises(ValueError, match="stored as awq"):
        tiny.load(stored.write(tmp_path, "awq"), quantization="fp8")
    with pytest.raises(ValueError, match="contradicts"):
        tiny.load(folder, quantization="fp8", load_format="bitsandbytes")
    with pytest.raises(ValueError, match="6 words of int4, which 4 devices"):
        tiny.load(
            tmp_path,
            tensor_parallel_size=4,
            load_format="dummy",
            hf_overrides={"intermediate_size": 48},
        )
    with pytest.raises(ValueError, match=r"group_size must divide.*16"):
        atom_jax.quantize(params, "int4", group_size=32)
    with pytest.raises(ValueError, match="int4, nf4"):
        atom_jax.quantize(params, "int3")
    packed = tiny.load(tmp_path)
    with pytest.raises(ValueError, match="quantised already"):
        atom_jax.quantize(packed, "int8")
    with pytest.raises(ValueError, match=r"codes is float32.*dequantize"):
        atom_jax.generate(jax.tree.map(lambda leaf: 0.9 * leaf, packed), [PROMPT])


@given(st.lists(st.integers(0, 2**32 - 1), min_size=3, max_size=3), st.sampled_from([4, 8]))
def test_the_first_code_takes_the_lowest_bits(words, bits):
    codes = [word >> shift & 2**bits - 1 for word in words for shift in range(0, 32, bits)]
    assert unpack(np.uint32(words), bits).tolist() == codes
    assert pack(np.uint8(codes), bits).tolist() == words


@pytest.mark.parametrize("kind", BITS)
def test_each_value_goes_to_the_nearest_level(kind):
    matrix = np.random.default_rng(0).normal(size=(5, 3, 32)).astype(np.float16)
    matrix[0, 0], matrix[0, 1], matrix[0, 2] = 0, abs(matrix[0, 1]), matrix[0, 2] * 1e4
    form = Form(kind, 3, "float32" if kind == "fp8" else "float16")
    ours = jax.jit(quantizing.nearest, static_argnums=1)(matrix.reshape(5, -1), form)

    def with_every_code(code):
        codes = jnp.full((5, 96), code, jnp.uint8)
        codes = codes.view(ours.codes.dtype) if kind == "fp8" else pack(codes, BITS[kind])
        return dataclasses.replace(ours, codes=codes).dequantize()

    levels = jax.vmap(with_every_code)(jnp.arange(2 ** BITS[kind]))
    errors = abs(ours.dequantize() - matrix.reshape(5, -1))
    largest = abs(matrix).max(-1).repeat(32, axis=1).astype(np.float32)
    assert (errors <= np.nanmin(abs(levels - matrix.reshape(5, -1)), axis=0) + 1e-6 * largest).all()
    assert (errors <= largest * {"int8": 0.005, "fp8": 0.04, "int4": 0.07}.get(kind, 0.17)).all()


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_our_rounding_is_bitsandbytes(kind):
    """One checkpoint has a matrix plain that the others have quantised."""
    plain = stored.tensors_of("bnb-nf4-nested-some-plain")["model.layers.0.self_attn.o_proj.weight"]
    _, expected = stored.facts(f"bnb-{kind}", "expected")["model.layers.0.self_attn.o_proj.weight"]
    ours = quantizing.nearest(plain, Form(kind, 1, "float32")).dequantize()
    assert stored.digest(np.asarray(ours), "float32") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "wanted", "kind"),
    [
        ("llama", "bitsandbytes", "nf4"),
        slow("qwen3-moe", "fp8", "fp8"),
        slow("gpt2", "int4", "int4"),
        slow("falcon-one-kv-head", "int8", "int8"),
    ],
)
def test_quantising_at_load_or_after_it_on_any_mesh(family, wanted, kind, tmp_path):
    tiny.write_checkpoint(tmp_path, family)
    mesh = {"tensor_parallel_size": 3 if family == "gpt2" else 2}
    llm = tiny.engine(tmp_path, quantization=wanted, skip_tokenizer_init=True)
    assert f"{kind} and float32 weights" in repr(llm.params)
    assert_runs_as_its_values(llm)
    later = atom_jax.shard(atom_jax.quantize(tiny.load(tmp_path), kind), **mesh)
    for split in (
        tiny.load(tmp_path, quantization=wanted, **mesh),
        atom_jax.shard(llm.params, **mesh),
    ):
        jax.tree.map(np.testing.assert_array_equal, split, later)
    jax.tree.map(
        lambda leaf, axes: np.testing.assert_equal(leaf.ndim, len(axes)),
        later.weights,
        later.logical_axes(),
    )


def test_another_dtype_leaves_the_matrices_packed(params):
    packed = atom_jax.quantize(params, "fp8", group_size=16)
    kernel = tiny.engine(packed, dtype="bfloat16").params.weights["layers"][0]["mlp"]["up"][
        "kernel"
    ]
    assert isinstance(kernel, Quantized)
    assert (kernel.codes.dtype, kernel.scales.shape) == (jnp.float8_e4m3fn, (2, 80, 3))


@pytest.mark.parametrize(
    ("wanted", "bits"), [("awq", 4 + 20 / 128), ("fp8", 8), ("nf4", 4 + 8 / 64)]
)
def test_llamas_weights_are_within_a_tenth_of_the_packed_size(wanted, bits):
    model = CONFIGS / "llama-3.1-8b"
    plain, packed = atom_jax.plan(model), atom_jax.plan(model, quantization=wanted)
    matrices = 32 * 4096 * (6144 + 4096 + 3 * 14336)
    others = plain.stages[0].weight_bytes - 2 * matrices
    assert 1 <= (packed.stages[0].weight_bytes - others) / (matrices * bits / 8) < 1.1
    assert packed.step_seconds < plain.step_seconds
    halved = atom_jax.plan(model, kv_cache_dtype="fp8")
    assert halved.kv_cache_tokens == pytest.approx(2 * plain.kv_cache_tokens, rel=0.02)


def test_an_fp8_pool_keeps_to_what_triton_can_address():
    (stage,) = atom_jax.plan(CONFIGS / "qwen3-0.6b", kv_cache_dtype="fp8").stages
    assert stage.kv_bytes == len(stage.layers) << 31


def test_an_fp8_cache_holds_the_rounded_keys_and_values(params):
    def pool(llm):
        return np.asarray(llm._engine.executor.runners[0].stages[0].state.kv_cache[0])

    plain, small = tiny.engine(params), tiny.engine(params, kv_cache_dtype="fp8")
    scores = [
        tiny.scores(tiny.run(e, [PROMPT], max_tokens=0, prompt_logprobs=0)[0])
        for e in (plain, small)
    ]
    assert pool(small).nbytes * 4 == pool(plain).nbytes
    np.testing.assert_array_equal(pool(small), pool(plain).astype(jnp.float8_e4m3fn).view(np.uint8))
    assert 0 < np.abs(np.subtract(*scores)).mean() < 0.2
