"""The quantised forms in which hybrids, gpt-oss and DeepSeek are published."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny

import atom_jax
from atom_jax.models import paths

MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
# Of the projections, publishers leave these plain.
PLAIN = re.compile(r"in_proj_(a|b|ba)\.|\.gate\.|expert_gate|router")


def assert_same_values(packed, plain):
    jax.tree.map(np.testing.assert_array_equal, atom_jax.dequantize(packed).weights, plain.weights)


def in_mxfp4():
    """gpt-oss's tensors with random packed experts; and with those decoded by ml_dtypes."""
    rng, stored, values = np.random.RandomState(0), {}, tiny.tensors_of("gpt-oss")
    for name, tensor in values.items():
        if not name.endswith("_proj"):
            stored[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        blocks = rng.randint(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        exponents = rng.randint(121, 125, blocks.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
        codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*exponents.shape, 32)
        decoded = codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * 2.0 ** (
            exponents[..., None] - 127.0
        )
        values[name] = (
            decoded.reshape(experts, outputs, inputs).swapaxes(1, 2).astype("f4", order="C")
        )
    return stored, values


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{}, {"tensor_parallel_size": 8}])
def test_mxfp4_experts_stay_packed(mesh, tmp_path):
    stored, values = in_mxfp4()
    packed = tiny.load(
        tiny.write_checkpoint(tmp_path / "packed", "gpt-oss", stored, **MXFP4), **mesh
    )
    plain = tiny.load(tiny.write_checkpoint(tmp_path / "plain", "gpt-oss", values), **mesh)
    forms = paths.forms_of(packed.weights)
    assert {(path[2], form.kind) for path, form in forms.items()} == {("experts", "mxfp4")}
    assert_same_values(packed, plain)
    prompt = [tiny.prompt_of("gpt-oss")[0][:20]]
    assert tiny.ids(tiny.run(tiny.engine(packed), prompt)) == tiny.ids(
        tiny.run(tiny.engine(plain), prompt)
    )

    atom_jax.save(packed, tmp_path / "saved")
    assert_same_values(tiny.load(tmp_path / "saved", **mesh), plain)
    assert (
        paths.forms_of(tiny.load(tmp_path / "packed", load_format="dummy").weights).keys()
        == forms.keys()
    )


@pytest.mark.torch
def test_transformers_decodes_mxfp4_alike():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (stored, values), name = in_mxfp4(), "model.layers.0.mlp.experts.down_proj"
    parts = (torch.from_numpy(stored[f"{name}_{part}"]) for part in ("blocks", "scales"))
    np.testing.assert_array_equal(convert_moe_packed_tensors(*parts).float(), values[name])


def one_by_one(tensors):
    """The tensors with each expert in its own, as quantised checkpoints have them."""
    split = {}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
        for index, expert in enumerate(tensor if parts else ()):
            names = (f"{stem}.{index}.{part}.weight" for part in parts)
            split |= zip(names, np.split(expert, len(parts)), strict=True)
        split |= {} if parts else {name: tensor}
    return split


def in_fp8_blocks(name, matrix):
    scales = np.random.RandomState(0).uniform(0.5, 2, -(-np.array(matrix.shape) // 8)).astype("f4")
    each = scales.repeat(8, 0).repeat(8, 1)[: len(matrix), : matrix.shape[1]]
    codes = (matrix / each).astype(ml_dtypes.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.astype("f4") * each


def in_gptq(name, matrix):
    """Symmetric, in groups of 8. Version 1 stores each zero point less one."""
    outputs, inputs = matrix.shape
    rng, stem = np.random.RandomState(0), name.removesuffix("weight")
    codes = rng.randint(0, 16, (inputs, outputs))
    scales = rng.rand(inputs // 8, outputs).astype("f2")
    words = (codes.reshape(-1, 8, outputs) << 4 * np.arange(8)[:, None]).sum(1).astype("u4")
    zeros = np.full((inputs // 8, outputs // 8), 0x77777777, "i4")
    tensors = {f"{stem}qweight": words.view("i4"), f"{stem}qzeros": zeros, f"{stem}scales": scales}
    return tensors, ((codes - 8) * scales.astype("f4").repeat(8, 0)).T.astype("f4", order="C")


def in_awq(name, matrix):
    """In groups of 8, with zero points. A word holds eight outputs, the even ones first."""
    outputs, inputs = matrix.shape
    rng, stem = np.random.RandomState(0), name.removesuffix("weight")
    codes, zeros = (rng.randint(0, 16, (rows, outputs)) for rows in (inputs, inputs // 8))
    scales = rng.rand(*zeros.shape).astype("f2")

    def pack(levels):
        in_order = levels.reshape(len(levels), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (in_order << 4 * np.arange(8)).sum(-1).astype("u4").view("i4")

    tensors = {f"{stem}qweight": pack(codes), f"{stem}qzeros": pack(zeros), f"{stem}scales": scales}
    values = (codes - zeros.repeat(8, 0)) * scales.astype("f4").repeat(8, 0)
    return tensors, values.T.astype("f4", order="C")


@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-next", "gemma4-moe", "deepseek-v3"])
@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [8, 8]}),
        tiny.slow(in_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 8}),
        tiny.slow(in_awq, {"quant_method": "awq", "bits": 4, "group_size": 8, "version": "gemm"}),
    ],
)
def test_fused_weights_are_put_together_from_packed_tensors(name, pack, settings, tmp_path):
    values, stored = one_by_one(tiny.tensors_of(name)), {}
    for tensor, matrix in values.items():
        if "proj" in tensor and matrix.ndim == 2 and not PLAIN.search(tensor):
            parts, values[tensor] = pack(tensor, matrix)
            stored |= parts
        else:
            stored[tensor] = matrix
    packed = tiny.load(
        tiny.write_checkpoint(tmp_path / "q", name, stored, quantization_config=settings)
    )
    assert paths.forms_of(packed.weights).keys() == paths.quantizable(packed.config).keys() - {
        ("head", "kernel")
    }
    assert_same_values(packed, tiny.load(tiny.write_checkpoint(tmp_path / "plain", name, values)))


@pytest.mark.parametrize(
    ("name", "tensor", "changes"),
    [
        ("deepseek-v3", "model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("gemma4-small", "model.layers.3.self_attn.k_proj.weight", {}),
    ],
)
def test_tensors_that_transformers_passes_over_are_passed_over(name, tensor, changes, tmp_path):
    tensors = tiny.tensors_of(name) | {tensor: np.ones((4, 4), "f4")}
    tiny.load(tiny.write_checkpoint(tmp_path, name, tensors, **changes))
    tensors = tiny.tensors_of(name) | {re.sub(r"\d", "1", tensor) + "s": np.ones((4, 4), "f4")}
    with pytest.raises(atom_jax.CheckpointError, match="no use for"):
        tiny.load(tiny.write_checkpoint(tmp_path, name, tensors, **changes))


@pytest.mark.slow
def test_random_mxfp4_experts_are_the_same_on_a_mesh():
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4, "vocab_size": 64}
    sizes |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}

    def experts(**options):
        params = tiny.load("gpt-oss-120b", load_format="dummy", hf_overrides=sizes, **options)
        return params.weights["layers"][0]["experts"]["down"]["kernel"].dequantize("float32")

    np.testing.assert_array_equal(values := experts(), experts(tensor_parallel_size=2))
    assert 0.015 < values.std() < 0.03
