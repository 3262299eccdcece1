"""The text model inside multimodal checkpoints."""

import copy
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import atom_jax
from atom_jax.checkpoints.model import StoredModel
from atom_jax.config import LoadOptions

MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
# For some tiny text models: the wrapper's model_type, and what its text_config has besides.
WRAPPED = {
    "gemma3": ("gemma3", {"final_logit_softcapping": 5.0}),  # which the wrapper does not apply
    "gemma4-small": ("gemma4", {}),
    "gemma4-unified": ("gemma4_unified", {}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5-moe": ("qwen3_5_moe", {}),
    "qwen4": ("qwen4", {}),
    "qwen4-moe": ("qwen4_moe", {}),
    "ministral3": ("mistral3", {}),
    "mistral-window": ("mistral3", {}),
    "qwen3": (
        "qwen3_vl",
        {"model_type": "qwen3_vl_text", "rope_theta": 1e4, "rope_scaling": MROPE},
    ),
}
PUBLISHED = "language_model.model.", "language_model.lm_head."
IN_TRANSFORMERS = "model.language_model.", "lm_head."
VISION = {"vision_tower.probe": np.ones(3), "model.visual.merger.weight": np.ones(3)}
VISION |= {"model.audio_tower.probe": np.ones(3), "model.embed_vision.probe": np.ones(3)}


def wrapper_fields(name):
    model_type, extra = WRAPPED[name]
    text_config = tiny.CONFIGS[name] | extra
    tied = text_config.pop("tie_word_embeddings", False)
    return {"model_type": model_type, "text_config": text_config, "tie_word_embeddings": tied}


def write_wrapped(folder, name, prefixes=PUBLISHED, tensors=None, **changes):
    body, head = prefixes
    renamed = {
        tensor.replace("model.", body).replace("lm_head.", head): values
        for tensor, values in (tensors or tiny.tensors_of(name)).items()
    }
    folder.mkdir(exist_ok=True)
    save_file(renamed | VISION, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(wrapper_fields(name) | changes))
    return folder


def assert_same_model(ours, expected):
    assert ours.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, ours.weights, expected.weights)


@pytest.mark.parametrize("prefixes", [PUBLISHED, IN_TRANSFORMERS])
@pytest.mark.parametrize("name", WRAPPED)
def test_it_loads_as_the_text_model_alone_does(name, prefixes, tmp_path):
    alone = tiny.load(tiny.write_checkpoint(tmp_path / "alone", name))
    assert_same_model(tiny.load(write_wrapped(tmp_path / "wrapped", name, prefixes)), alone)


def test_a_text_model_that_was_saved_with_its_wrappers_names_and_class(tmp_path):
    alone = tiny.load(tiny.write_checkpoint(tmp_path / "alone", "qwen3.5-moe"))
    folder = write_wrapped(tmp_path / "tuned", "qwen3.5-moe", IN_TRANSFORMERS)
    fields = tiny.CONFIGS["qwen3.5-moe"] | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(fields))
    assert_same_model(tiny.load(folder), alone)


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_it_is_saved_as_a_text_model(format, tmp_path):
    params = tiny.load(write_wrapped(tmp_path / "in", "gemma3", eos_token_id=[1, 7]))
    atom_jax.save(params, tmp_path / "out", format=format)
    loaded = tiny.load(tmp_path / "out")
    assert_same_model(loaded, params)
    assert loaded.generation.eos_token_ids == (1, 7)


def test_the_text_config_relies_on_transformers_defaults(tmp_path):
    text_config = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text_config |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    fields = {"model_type": "gemma3", "text_config": text_config}  # Gemma 3 4B's
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = StoredModel.open(tmp_path, LoadOptions()).config
    assert (config.num_heads, config.num_kv_heads, config.head_dim) == (8, 4, 256)
    assert (config.context_length, config.tied_embeddings) == (131072, True)
    assert [layer.window for layer in config.layers[:7]] == [1024] * 5 + [None, 1024]
    assert (config.rope.frequencies[0], config.sliding_rope.frequencies[0]) == (1 / 8, 1)


def test_the_end_token_is_the_generation_configs_or_the_wrappers_or_the_text_models(tmp_path):
    assert tiny.load(write_wrapped(tmp_path, "qwen3")).generation.eos_token_ids == (2,)
    write_wrapped(tmp_path, "qwen3", eos_token_id=5)
    assert tiny.load(tmp_path).generation.eos_token_ids == (5,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 6}')
    assert tiny.load(tmp_path).generation.eos_token_ids == (6,)


def test_overrides_reach_the_text_model_bare_or_nested(tmp_path):
    changes = {"num_hidden_layers": 1, "rope_local_base_freq": 7.0}
    alone = tiny.load(tiny.write_checkpoint(tmp_path / "alone", "gemma3"), hf_overrides=changes)
    folder = write_wrapped(tmp_path / "wrapped", "gemma3")
    for overrides in (changes, {"text_config": changes}):
        assert_same_model(tiny.load(folder, hf_overrides=overrides), alone)
    with pytest.raises(TypeError, match=r"'sliding_windoe'.*'sliding_window'"):
        tiny.load(folder, hf_overrides={"text_config": {"sliding_windoe": 4}})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"architectures": ["Gemma3ForTokenClassification"]}, "no causal"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("ministral3", {"text_config": {"model_type": "granite"}}, "'granite'.*ministral3"),
        ("qwen3", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
    ],
)
def test_other_maths_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.load(write_wrapped(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma4-unified", {"attention_k_eq_v": False}),
        ("gemma4-unified", {"global_head_dim": 32}),
        ("gemma4-small", {"num_hidden_layers": 2, "num_kv_shared_layers": 0}),
        ("qwen4-moe", {"num_hidden_layers": 2}),
    ],
)
def test_overrides_reach_what_differs_by_layer(name, overrides, tmp_path):
    options = LoadOptions(hf_overrides=overrides)
    alone = StoredModel.open(tiny.write_checkpoint(tmp_path / "alone", name), options)
    assert (
        StoredModel.open(write_wrapped(tmp_path / "wrapped", name), options).config == alone.config
    )


def test_fewer_layers_keep_their_own_per_layer_configs(tmp_path):
    changes = {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
    folder = tiny.write_checkpoint(tmp_path, "gemma4-small", num_kv_shared_layers=0, **changes)
    config = StoredModel.open(folder, LoadOptions(hf_overrides={"num_hidden_layers": 2})).config
    assert [shape.head_dim for shape in config.shapes] == [8, 32]


def test_a_text_tensor_that_is_left_over_is_refused(tmp_path):
    tensors = tiny.tensors_of("qwen3") | {"model.layers.0.mlp.up_proj.bias": np.ones(80)}
    with pytest.raises(atom_jax.CheckpointError, match=r"up_proj\.bias .*no use for"):
        tiny.load(write_wrapped(tmp_path, "qwen3", tensors=tensors))


def test_the_processors_chat_template_serves_if_the_tokenizer_has_none(tmp_path):
    tiny.write_tokenizer(folder := write_wrapped(tmp_path / "in", "gemma3"))
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert atom_jax.load(folder).tokenizer.chat_template == tiny.CHAT_TEMPLATE
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    atom_jax.save(atom_jax.load(folder), tmp_path / "out", format="hf")
    assert atom_jax.load(tmp_path / "out").tokenizer.chat_template == "{{ messages }}"


def test_ministrals_static_fp8_is_read(tmp_path):
    stored, values = tiny.tensors_of("ministral3"), tiny.tensors_of("ministral3")
    for name in (name for name in values if name.endswith("_proj.weight")):
        scale = np.array(np.abs(values[name]).max() / 400, ml_dtypes.bfloat16)
        stored[name] = (values[name] / scale).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scale
        stored[name.replace("weight", "activation_scale")] = np.array(0.1, ml_dtypes.bfloat16)
        values[name] = stored[name].astype(np.float32) * scale.astype(np.float32)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    settings |= {"dequantize": False, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}
    write_wrapped(tmp_path / "fp8", "ministral3", tensors=stored, quantization_config=settings)
    params = tiny.load(tmp_path / "fp8")
    assert params.weights["layers"][0]["attention"]["qkv"]["kernel"].kind == "fp8"
    plain = tiny.load(tiny.write_checkpoint(tmp_path / "plain", "ministral3", values))
    assert_same_model(atom_jax.dequantize(params), plain)


@pytest.mark.torch
@pytest.mark.parametrize("name", WRAPPED)
def test_it_matches_transformers_multimodal_model_which_reads_the_export(name, tmp_path):
    import torch
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14}
    if name.startswith("qwen"):
        vision |= {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
    elif name == "gemma4-unified":
        vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8}
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    fields = copy.deepcopy(wrapper_fields(name))
    config = transformers.AutoConfig.for_model(**fields, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for tensor, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(tiny.seeded_tensor(tensor, tuple(parameter.shape)))
    ids = np.array([tiny.prompt_of(name)[0]])
    expected = model.eval()(input_ids=torch.tensor(ids)).logits.detach()

    for as_published in (True, False):
        folder = tmp_path / str(as_published)
        model.save_pretrained(folder, max_shard_size="40KB", save_original_format=as_published)
        params = tiny.load(folder)
        np.testing.assert_allclose(atom_jax.forward(params, ids), expected, atol=1e-3, rtol=0)

    if name.startswith(("qwen3.5", "qwen4")):  # as a script that tunes the text model saves it
        transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "text")
        assert_same_model(tiny.load(tmp_path / "text"), params)

    atom_jax.save(params, tmp_path / "out", format="hf")
    text_model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert text_model.config.architectures == [type(text_model).__name__]
    exported = text_model(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(exported, expected, atol=1e-3, rtol=0)
