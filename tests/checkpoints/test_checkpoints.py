"""Checkpoints as they come: sharded, tied, damaged, or out of reach."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import atom_jax
from atom_jax import CheckpointError
from atom_jax.checkpoints.model import StoredModel
from atom_jax.config import LoadOptions

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS, BIN = "model.layers.1.self_attn.k_proj.weight", "pytorch_model.bin"
FULL = ["full_attention"] * 2


def same_weights(a, b):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, a.weights, b.weights)))


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def test_tied_embeddings(tmp_path, caplog):
    def load(tensors):
        return tiny.load(tiny.write_checkpoint(tmp_path, "qwen3", tensors))

    tensors = tiny.tensors_of("qwen3")
    plain, both = load(tensors), tensors | {HEAD: tensors[EMBED].copy()}
    assert same_weights(load(both), plain)
    assert same_weights(load(without(both, EMBED)), plain)
    assert not caplog.records
    differing = load(tensors | {HEAD: -tensors[EMBED]})
    np.testing.assert_array_equal(differing.weights["head"]["kernel"], -tensors[EMBED])
    assert "differ" in caplog.text
    with pytest.raises(CheckpointError, match=r"lm_head\.weight.*tie_word_embeddings"):
        tiny.load(tiny.write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=False))


@pytest.mark.parametrize("row", [0, 257, tiny.VOCAB - 1])
def test_a_tied_head_that_differs_in_one_value_is_used(tmp_path, monkeypatch, row):
    monkeypatch.setattr("atom_jax.checkpoints.reading._ROWS_COMPARED", 100)
    tensors = tiny.tensors_of("llama")
    tensors[HEAD] = tensors[EMBED].copy()
    tensors[HEAD][row, -1] += 1
    params = tiny.load(tiny.write_checkpoint(tmp_path, "llama", tensors, tie_word_embeddings=True))
    np.testing.assert_array_equal(params.weights["head"]["kernel"], tensors[HEAD])


def write_shards(folder):
    tensors = tiny.tensors_of("llama")
    weight_map = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"]))
    (folder / "consolidated.safetensors").write_bytes(b"not to be read")


def test_indexed_shards(params, tmp_path):
    write_shards(tmp_path)
    assert same_weights(tiny.load(tmp_path), params)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"no model-1\.safetensors.*download"):
        tiny.load(tmp_path)


def test_the_file_that_transformers_reads_is_read(params, tmp_path):
    write_shards(tmp_path)
    newer = {name: 2 * tensor for name, tensor in tiny.tensors_of("llama").items()}
    tiny.write_checkpoint(tmp_path, "llama", newer)
    doubled = jax.tree.map(lambda weight: 2 * weight, params)
    assert same_weights(tiny.load(tmp_path), doubled)
    named = {"transformers_weights": "model.safetensors.index.json"}
    assert same_weights(tiny.load(tmp_path, hf_overrides=named), params)
    (tmp_path / "model-1.safetensors").unlink()
    assert same_weights(tiny.load(tmp_path), doubled)


def test_an_adapter_is_refused_by_name(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    with pytest.raises(CheckpointError, match=r"PEFT adapter.*org/base.*merge_and_unload"):
        tiny.load(tmp_path)
    with pytest.raises(CheckpointError, match="PEFT adapter"):
        tiny.load(tiny.write_checkpoint(tmp_path, "llama"))
    (tmp_path / "adapter_config.json").rename(tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match="PEFT adapter"):
        tiny.load(tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(CheckpointError, match=r"GGUF.*safetensors"):
            tiny.load(model)
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"]))
    for load in (tiny.load, atom_jax.load):
        with pytest.raises(CheckpointError, match="holds a GGUF"):
            load(tmp_path)


def test_a_link_to_nothing_is_not_taken_for_no_file(tmp_path):
    (tmp_path / "generation_config.json").symlink_to(tmp_path / "blobs/gone")
    with pytest.raises(CheckpointError, match=r"generation_config\.json is a link"):
        tiny.load(tiny.write_checkpoint(tmp_path, "llama"))


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16])
def test_dtypes(tmp_path, stored):
    tensors = {name: tensor.astype(stored) for name, tensor in tiny.tensors_of("llama").items()}
    tiny.write_checkpoint(tmp_path, "llama", tensors)
    for dtype, expected in (("auto", np.float32), ("bfloat16", ml_dtypes.bfloat16)):
        params = tiny.load(tmp_path, dtype=dtype)
        assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(expected)}
        assert np.array_equal(params.weights["embed"]["tokens"], tensors[EMBED].astype(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: without(t, KEYS), r"no tensor layers\.1\.self_attn\.k_proj\.weight.*Download"),
        (lambda t: t | {KEYS: t[KEYS][:3]}, rf"{KEYS}.*\(3, 48\).*\(16, 48\)"),
        (lambda t: t | {KEYS: t[KEYS].astype(np.int8)}, rf"{KEYS}.*int8.*quantization_config"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        tiny.load(tiny.write_checkpoint(tmp_path, "llama", change(tiny.tensors_of("llama"))))


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model.safetensors", 0.5, r"model\.safetensors is truncated.*download"),
        ("model.safetensors", 0, r"model\.safetensors is truncated.*download"),
        ("model.safetensors", None, r"no model\.safetensors.*dummy"),
        ("config.json", 0.5, r"config\.json is not valid"),
        ("config.json", None, r"no config\.json"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, keep, message):
    path = tiny.write_checkpoint(tmp_path, "llama") / file
    data = path.read_bytes()
    path.unlink() if keep is None else path.write_bytes(data[: int(len(data) * keep)])
    with pytest.raises(CheckpointError, match=message):
        tiny.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*gemma3, .*llama.*register_model"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'.*yarn"),
        ({"rope_scaling": {"type": "novel"}}, "'novel'"),
        ({"partial_rotary_factor": 0.4}, "turns pairs"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}}, "auto_map"),
        ({"model_type": "stablelm", "auto_map": {"AutoModel": "mine.Model"}}, "mine.Model"),
        ({"is_causal": False}, "is_causal=False"),
        ({"architectures": ["LlamaForTokenClassification"]}, "Classification.*no causal"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma2", "final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "hidden_activation": "mish"}, "'mish'"),
        ({"model_type": "olmo3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "granite", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1], "layer_types": FULL}, "no_rope_layers"),
        ({"draft_vocab_size": 32}, "EAGLE draft head"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "lacks sparse attention"),
        ({"model_type": "llama4", "text_config": {"attention_chunk_size": 8}}, "chunked attention"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"0": {"sliding_window": 3}}},
            "their own",
        ),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "leaves no full_attention"),
        ({"model_type": "qwen3_5_text", "linear_num_value_heads": 24}, "multiple of linear_num"),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_group": 7}, "n_group"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, fields, message):
    with pytest.raises((ValueError, NotImplementedError), match=f"(?s){message}"):
        tiny.load(tiny.write_checkpoint(tmp_path, "llama", **fields))


def test_a_pickle_without_pytorch_says_what_to_install(tmp_path, monkeypatch):
    (tiny.write_checkpoint(tmp_path, "opt") / "model.safetensors").rename(tmp_path / BIN)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.5.1+cpu")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin needs.*pip install 'torch>="):
        tiny.load(tmp_path)


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_load_as_weights_only(tmp_path, zipped):
    import torch

    def save(tensors, name):
        torch.save(tensors, tmp_path / name, _use_new_zipfile_serialization=zipped)

    halved = {name: t.astype(ml_dtypes.bfloat16) for name, t in tiny.tensors_of("opt").items()}
    expected = tiny.load(tiny.write_checkpoint(tmp_path, "opt", halved))
    (tmp_path / "model.safetensors").unlink()
    # As in old repositories: no prefix, a head that shares its memory, and strides of any kind.
    tensors = {
        name.removeprefix("model."): torch.tensor(tensor).bfloat16().t().contiguous().t()
        for name, tensor in tiny.tensors_of("opt").items()
    }
    tensors[HEAD] = tensors["decoder.embed_tokens.weight"]
    save(tensors, BIN)
    assert same_weights(tiny.load(tmp_path), expected)
    with pytest.raises(CheckpointError, match="load_format='auto'"):
        tiny.load(tmp_path, load_format="safetensors")

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tensors | {"extra": Trap()}, BIN)
    with pytest.raises(CheckpointError, match="more than weights"):
        tiny.load(tmp_path)
    assert not (tmp_path / "ran").exists()

    weight_map = {name: f"part-{i % 2}.bin" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save({name: t for name, t in tensors.items() if weight_map[name] == file}, file)
    (tmp_path / f"{BIN}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match="more than weights"):  # the whole file comes first
        tiny.load(tmp_path)
    (tmp_path / BIN).unlink()
    assert same_weights(tiny.load(tmp_path, load_format="pt"), expected)


def test_a_family_that_transformers_does_not_know(params, tmp_path):
    from atom_jax.models.families import Family, llama

    fields = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
    tiny.write_checkpoint(tmp_path, "llama", model_type="novel", **fields)
    atom_jax.register_model("novel", Family(llama.configure, lambda config: llama.NAMES))
    loaded = tiny.load(tmp_path)
    assert dataclasses.replace(loaded.config, model_type="llama") == params.config
    assert same_weights(loaded, params)

    atom_jax.register_model("novel", Family(llama.configure, lambda config: {}))
    with pytest.raises(ValueError, match=r"'novel' names no tensor for 'embed\.tokens'"):
        tiny.load(tmp_path)
    with pytest.raises(TypeError, match="functions"):
        atom_jax.register_model("novel", Family(llama.configure, llama.NAMES))


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("falcon-alibi", "tiiuae/falcon-7b--modeling_falcon.FalconForCausalLM"),
        ("stablelm", "modeling_stablelm.StableLmForCausalLM"),
        ("phi3", "modeling_phi3.Phi3ForCausalLM"),
    ],
)
def test_stock_checkpoints_may_still_name_their_old_code(tmp_path, name, code):
    tiny.write_checkpoint(tmp_path, name, auto_map={"AutoModelForCausalLM": code})
    assert tiny.load(tmp_path).config.model_type == tiny.CONFIGS[name]["model_type"]


def test_custom_code_can_be_declared_stock(params, tmp_path):
    tiny.write_checkpoint(tmp_path, "llama", auto_map={"AutoModelForCausalLM": "mine.Model"})
    assert same_weights(tiny.load(tmp_path, hf_overrides={"auto_map": None}), params)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.mlp.act.scales",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_would_change_the_model_is_refused(tmp_path, name):
    tensors = tiny.tensors_of("llama") | {name: np.ones(48, np.float32)}
    tiny.write_checkpoint(tmp_path, "llama", tensors)
    for overrides in (None, {"rope_theta": 1e5}):
        with pytest.raises(CheckpointError, match=f"{name} .*no use for"):
            tiny.load(tmp_path, hf_overrides=overrides)


def test_tensors_that_change_nothing_are_passed_over(params, tmp_path):
    spare = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32),
        "model.layers.0.self_attn.q_proj.bias": np.zeros(48, np.float32),
        "v_head.summary.weight": np.ones((1, 48), np.float32),
    }
    tiny.write_checkpoint(tmp_path, "llama", tiny.tensors_of("llama") | spare)
    assert same_weights(tiny.load(tmp_path), params)


def test_overrides_may_leave_tensors_out(tmp_path):
    tiny.write_checkpoint(tmp_path, "llama-biases-tied")
    params = tiny.load(tmp_path, hf_overrides={"num_hidden_layers": 1, "mlp_bias": False})
    (layer,) = params.weights["layers"]
    assert "bias" not in layer["mlp"]["up"]


def overridden_config(folder, name, overrides, **changes):
    tiny.write_checkpoint(folder, name, **changes)
    return StoredModel.open(folder, LoadOptions(hf_overrides=overrides)).config


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("stored_as", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("change", [{"rope_theta": 1e6}, {"factor": 32.0}])
def test_a_nested_override_changes_only_what_it_names(tmp_path, spelling, stored_as, change):
    def config(parameters, overrides=None):
        fields = {"rope_scaling": None} | {stored_as: parameters}
        return overridden_config(tmp_path, "rope-llama3", overrides, **fields)

    stored = tiny.CONFIGS["rope-llama3"]["rope_scaling"] | {"rope_theta": 5e5}
    assert config(stored, {spelling: change}) == config(stored | change) != config(stored)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("llama", {"rope_thetta": 1e6}, "'rope_thetta'.*'rope_theta'"),
        ("llama", {"num_hiden_layers": 1}, "'num_hiden_layers'.*'num_hidden_layers'"),
        ("rope-llama3", {"rope_parameters": {"facter": 2.0}}, "'facter'.*'factor'"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "type 'default'.*'factor'"),
        ("gpt2", {"rope_theta": 1e6}, "'rope_theta'"),
        ("phi3-longrope", {"rope_scaling": {"type": "longrope", "long": []}}, "'long_factor'"),
        ("gemma3", {"rope_parameters": {"full_attention": {}, "sliding": {}}}, "'sliding_att"),
    ],
)
def test_an_override_that_nothing_reads_is_named(tmp_path, name, overrides, message):
    with pytest.raises(TypeError, match=message):
        overridden_config(tmp_path, name, overrides)


def test_overrides_may_name_what_the_file_does_not(tmp_path):
    assert overridden_config(tmp_path, "qwen2-window-off", {"head_dim": 32}).head_dim == 32
    assert len(overridden_config(tmp_path, "gpt2", {"num_hidden_layers": 1}).layers) == 1
    assert overridden_config(tmp_path, "qwen3-moe", {"num_local_experts": 4}).experts.total == 4


def test_overrides_in_either_rope_spelling(tmp_path):
    def rope(name, **overrides):
        return tiny.load(tiny.write_checkpoint(tmp_path, name), hf_overrides=overrides).config.rope

    plain = rope("rope-yarn", rope_scaling=None)
    assert plain == rope("rope-llama3", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert plain.frequencies[1] == pytest.approx(1e6 ** (-2 / 32))
    assert rope("rope-yarn", rope_theta=1e4) != rope("rope-yarn")


@pytest.mark.parametrize("name", ["gemma3", "gpt-neox", "ministral3", "olmo3", "phi3-longrope"])
def test_rope_is_read_and_overridden_alike_in_the_spelling_that_transformers_saves(name, tmp_path):
    def config(folder, **overrides):
        return StoredModel.open(folder, LoadOptions(hf_overrides=overrides)).config

    older, newer = tiny.write_checkpoint(tmp_path / "older", name), tmp_path / "newer"
    StoredModel.open(older, LoadOptions()).hf_config.save_pretrained(newer)
    assert "rope_parameters" in (newer / "config.json").read_text()
    assert config(newer) == config(older)
    plain = config(newer, rope_theta=256.0, rope_scaling=None)
    assert plain == config(older, rope_parameters={"rope_type": "default", "rope_theta": 256.0})
    pairs = len(config(older).rope.frequencies)
    assert plain.rope.frequencies == pytest.approx(256.0 ** -(np.arange(pairs) / pairs))
    assert getattr(plain, "sliding_rope", None) == getattr(config(older), "sliding_rope", None)


@pytest.mark.parametrize("name", ["gemma3", "gemma3-caps-nested-rope"])
def test_an_override_may_change_the_rope_of_one_type_of_layer(name, tmp_path):
    stored = overridden_config(tmp_path, name, None)
    nested = {"rope_parameters": {"sliding_attention": {"rope_theta": 7.0}}}
    changed = overridden_config(tmp_path, name, nested)
    assert changed == overridden_config(tmp_path, name, {"rope_local_base_freq": 7.0})
    assert changed.rope == stored.rope
    first, second, *_ = changed.sliding_rope.frequencies
    assert first == stored.sliding_rope.frequencies[0]  # so its scaling is kept
    assert second / first == pytest.approx(7.0 ** (-2 / 16))


def test_fewer_layers_keep_the_first_of_the_listed_types(tmp_path):
    (layer,) = overridden_config(tmp_path, "olmo3", {"num_hidden_layers": 1}).layers
    assert layer.window == 11


def test_gemma_stored_in_float16_is_not_run_in_it(tmp_path):
    for name, expected in (("gemma3", "bfloat16"), ("gpt-neox", "float16")):
        tiny.write_checkpoint(tmp_path, name, dtype="float16")
        assert StoredModel.open(tmp_path, LoadOptions()).dtype("gpu") == expected


def test_gpt_neox_has_its_head_under_either_name_and_old_buffers(tmp_path):
    tensors = tiny.tensors_of("gpt-neox")
    published = tiny.load(tiny.write_checkpoint(tmp_path, "gpt-neox"))
    tensors[HEAD] = tensors.pop("embed_out.weight")
    tensors["gpt_neox.layers.0.attention.bias"] = np.ones((1, 1, 4, 4), bool)
    tensors["gpt_neox.layers.0.attention.masked_bias"] = np.array(-1e9, np.float32)
    assert same_weights(tiny.load(tiny.write_checkpoint(tmp_path, "gpt-neox", tensors)), published)


def test_a_null_head_dim_is_derived(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "qwen3", head_dim=None)
    assert tiny.load(folder, load_format="dummy").config.head_dim == 48 // 6


def test_dummy_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["gpt2"]), encoding="utf-8-sig")
    params = atom_jax.load(tmp_path, load_format="dummy")
    assert params.tokenizer is None
    assert same_weights(params, atom_jax.load(tmp_path / "config.json", load_format="dummy"))
    first, second = (layer["mlp"]["up"]["kernel"] for layer in params.weights["layers"])
    assert first.std() == pytest.approx(0.02, rel=0.05)
    assert not np.array_equal(first, second)
    assert np.isfinite(atom_jax.forward(params, np.array([[1, 2]]))).all()


def test_the_tokenizer_can_come_from_elsewhere(folder, tmp_path):
    tiny.write_checkpoint(tmp_path, "llama")
    with pytest.raises(CheckpointError, match="skip_tokenizer_init"):
        atom_jax.load(tmp_path)
    assert atom_jax.load(tmp_path, tokenizer=folder).tokenizer.encode("Rivers")[1:] == [259]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_begin_with_a_byte_order_mark(params, folder, tmp_path, encoding):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("é\n{{ messages }}", encoding="utf-8")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 5}')
    for path in tmp_path.glob("*.j*"):
        path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    loaded = atom_jax.load(tmp_path)
    assert loaded.generation.eos_token_ids == (5,)
    assert loaded.tokenizer.chat_template == "é\n{{ messages }}"
    assert loaded.tokenizer.encode("Rivers flow") == params.tokenizer.encode("Rivers flow")


def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    original = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    original.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    original.decoder = decoders.ByteLevel()
    original.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = atom_jax.load(tiny.write_checkpoint(tmp_path, "llama")).tokenizer
    text = "Rivers flow south"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert (ids, tokenizer.decode(ids)) == (original.encode(text).ids, text)


def test_remote_code_runs_only_when_trusted(tmp_path):
    tiny.write_checkpoint(tmp_path, "llama", auto_map={"AutoConfig": "custom.Config"})
    (tmp_path / "custom.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n"
        "    def to_dict(self):\n"
        "        return super().to_dict() | {'rms_norm_eps': 0.5}\n"
    )
    assert tiny.load(tmp_path).config.norm_eps == 1e-6
    assert tiny.load(tmp_path, trust_remote_code=True).config.norm_eps == 0.5


def test_modelscope_is_warned_of(monkeypatch, caplog):
    from atom_jax.checkpoints.files import ModelFiles

    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    ModelFiles("org/model")
    assert "to a folder first" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_holds_about_one_tensor_beyond_the_weights(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    old = {48: 768, 80: 3072, 16: 256, tiny.VOCAB: tiny.VOCAB}
    tensors = {
        name.replace("layers.0", f"layers.{layer}"): np.ones([old[n] for n in t.shape], np.float32)
        for name, t in tiny.tensors_of("llama").items()
        for layer in range(12)
        if "layers.1" not in name
    }
    tiny.write_checkpoint(tmp_path, "llama", tensors, **sizes)
    script = f"""
import re, atom_jax
def memory(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
atom_jax.load({str(tmp_path)!r}, skip_tokenizer_init=True, hf_overrides={{"num_hidden_layers": 0}})
baseline = memory("VmRSS")
params = atom_jax.load({str(tmp_path)!r}, skip_tokenizer_init=True)
print(memory("VmHWM") - baseline)
"""
    # Left to itself, glibc keeps a varying share of what was freed.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    growth = int(subprocess.check_output([sys.executable, "-c", script], env=env))
    weights = sum(tensor.nbytes for tensor in tensors.values())  # a CPU's device is the host
    assert 0.9 * weights < growth < 1.25 * weights
