"""`save`, in both formats, and loading what it wrote."""

import asyncio
import dataclasses
import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import quantized_models as stored
import tiny
from flax import nnx

import atom_jax
from atom_jax import CheckpointError
from atom_jax.checkpoints import export, orbax
from atom_jax.models import GenerationDefaults, paths
from atom_jax.models.families import FAMILIES, Family, Source, gemma3, llama

VERSION_1 = tiny.REFERENCE / "saved-v1"
VERSION_2 = tiny.REFERENCE / "saved-v2"


def assert_same(ours, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, expected)


def doubled(params):
    return jax.tree.map(lambda weight: 2 * weight, params)


def test_all_comes_back_and_a_second_save_replaces_the_first(params, tmp_path):
    (tmp_path / "save-7").mkdir()  # the user's own
    atom_jax.save(params, tmp_path)
    edited = doubled(params)
    edited.weights["head"]["kernel"] = edited.weights["head"]["kernel"].astype("bfloat16")
    edited = dataclasses.replace(
        edited, generation=GenerationDefaults((2, 5), (("max_tokens", 9),))
    )

    async def in_a_notebook():
        atom_jax.save(edited, tmp_path)
        return atom_jax.load(tmp_path)

    loaded = asyncio.run(in_a_notebook())
    assert_same(loaded, edited)
    assert loaded.tokenizer.encode("Rivers flow") == params.tokenizer.encode("Rivers flow")
    assert loaded.tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert sorted(path.name for path in tmp_path.glob("save-*")) == ["save-7", "save-9"]


def test_from_one_mesh_to_another(awkward, tmp_path):
    target = {"tensor_parallel_size": 8, "rules": "sequence-parallel"}
    atom_jax.save(tiny.load(awkward, tensor_parallel_size=4, pipeline_parallel_size=2), tmp_path)
    for options in ({}, target, {"pipeline_parallel_size": 3, "dtype": "float16"}):
        ours, expected = atom_jax.load(tmp_path, **options), tiny.load(awkward, **options)
        assert_same(ours, expected)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, ours, expected))
    assert ours.tokenizer is None
    assert_same(tiny.load(tmp_path, quantization="int8"), tiny.load(awkward, quantization="int8"))


def every_kind(folder):
    """What `saved-v1` holds: each matrix from a checkpoint of another format."""
    params = tiny.load(stored.write(folder, "gptq-v1-4bit-ordered"), dtype="float16")
    others = {"qkv": "fp8-block", "out": "bnb-nf4", "up": "bnb-fp4", "down": "ct-w8"}
    for name, other in others.items():
        half = "mlp" if name in ("up", "down") else "attention"
        layer = tiny.load(stored.write(folder, other)).weights["layers"][0]
        params.weights["layers"][1][half][name] = layer[half][name]
    return params


def test_version_1_opens_on_any_mesh_and_can_be_saved_again(tmp_path):
    expected, mesh = every_kind(tmp_path / "hf"), {"tensor_parallel_size": 4}
    assert len({form.kind for form in paths.forms_of(expected.weights).values()}) == 5
    assert_same(atom_jax.load(VERSION_1), expected)
    split = atom_jax.load(VERSION_1, **mesh)
    assert_same(split, atom_jax.shard(expected, **mesh))
    atom_jax.save(split, tmp_path / "again")
    assert_same(
        atom_jax.dequantize(atom_jax.load(tmp_path / "again")), atom_jax.dequantize(expected)
    )
    with pytest.raises(ValueError, match="saved as fp4, fp8"):
        atom_jax.load(VERSION_1, quantization="awq")


KILLED = """
import os, pathlib, sys
import jax, atom_jax
from atom_jax.checkpoints import orbax, saving

def dying(function):
    def run(*arguments):
        function(*arguments)
        os.kill(os.getpid(), 9)
    return run

folder, moment = sys.argv[1:]
params = jax.tree.map(lambda weight: 2 * weight, atom_jax.load(folder))
if moment == "in Orbax":  # it has written the arrays, and is about to finish its own folder
    from orbax.checkpoint import PyTreeCheckpointHandler
    PyTreeCheckpointHandler.finalize = dying(lambda *_: None)
elif moment == "before the rename":
    saving._sync = dying(saving._sync)
else:
    saving._commit = dying(saving._commit)
atom_jax.save(params, folder)
"""


@pytest.mark.slow
def test_a_killed_save_leaves_one_whole_checkpoint(params, tmp_path):
    atom_jax.save(params, tmp_path)
    for moment in ("in Orbax", "before the rename", "after it"):
        assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, moment]).returncode == -9
        assert_same(atom_jax.load(tmp_path), doubled(params) if moment == "after it" else params)
    assert len(list(tmp_path.glob("save-*"))) > 1
    atom_jax.save(params, tmp_path)
    assert len(list(tmp_path.glob("save-*"))) == 1


@pytest.mark.parametrize(("format", "writer"), [("orbax", orbax), ("hf", export)])
def test_a_full_disk_leaves_nothing_behind(format, writer, params, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer, "write", full)
    with pytest.raises(OSError, match="No space"):
        atom_jax.save(params, tmp_path / "out", format=format)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_damage_is_named(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    fields = json.loads((manifest := tmp_path / "atom_jax.json").read_text())
    with pytest.raises(CheckpointError, match=r"mlp\.down\.kernel.*calls for \[64, 32\]"):
        atom_jax.load(tmp_path, hf_overrides={"intermediate_size": 32})
    largest = tmp_path / fields["folder"] / max(fields["files"], key=fields["files"].get)
    for content, message in ((bytes(largest.stat().st_size), "damaged"), (b"cut", "has 3 bytes")):
        largest.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            atom_jax.load(tmp_path)
    changes = [
        ("format_version", 3, "Upgrade"),
        ("format_version", "1", "damaged .its format_version"),
        ("folder", "..", "outside"),
        ("weights", {}, "damaged"),
        ("weights", json.loads(json.dumps(fields["weights"]), parse_int=float), "wrongly"),
    ]
    for name, value, message in changes:
        manifest.write_text(json.dumps(fields | {name: value}))
        with pytest.raises(CheckpointError, match=message):
            atom_jax.load(tmp_path)


def test_version_2_opens():
    loaded = atom_jax.load(VERSION_2)
    assert_same(loaded.weights, atom_jax.load(VERSION_1).weights)
    assert loaded.config.kv_scales == ((0.5, 0.25), (2, 4))
    assert loaded.tokenizer.chat_template == tiny.CHAT_TEMPLATE


def flip_a_bit(content, bit):
    return content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


def test_a_flipped_bit_or_a_cut_in_any_file_is_refused(tmp_path):
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    files = [path for path in tmp_path.glob("save-1/**/*") if path.is_file() and path.read_bytes()]
    assert {"chat_template.jinja", "config.json", "manifest.ocdbt"} < {path.name for path in files}
    rng = np.random.default_rng(0)
    for path in sorted(files):
        whole = path.read_bytes()
        for damaged in (
            flip_a_bit(whole, int(rng.integers(8 * len(whole)))),
            whole[: len(whole) // 2],
        ):
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
                tiny.load(tmp_path)
        path.write_bytes(whole)


def test_a_flipped_bit_in_the_manifest_is_refused(tmp_path):
    whole = (VERSION_2 / "atom_jax.json").read_bytes()
    anywhere = np.random.default_rng(0).integers(8 * len(whole), size=300).tolist()
    for bit in [*range(8 * whole.index(b"folder")), *anywhere]:
        (tmp_path / "atom_jax.json").write_bytes(flip_a_bit(whole, bit))
        with pytest.raises(CheckpointError, match="damaged"):
            tiny.load(tmp_path)


def test_a_cut_template_is_refused_in_version_1_too(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    fields = json.loads((tmp_path / "atom_jax.json").read_text())
    fields["files"]["chat_template.jinja"] = len(tiny.CHAT_TEMPLATE)
    (tmp_path / "atom_jax.json").write_text(json.dumps(fields))
    (tmp_path / "save-1/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE[:100])
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is damaged"):
        atom_jax.load(tmp_path)


@pytest.mark.parametrize(
    "pieces", [lambda x: [x.copy()], lambda x: [x + 1], lambda x: [x[:9], x[9:].copy()]]
)
def test_a_family_that_copies_its_tensors_is_not_exported_as_zeros(pieces, tmp_path):
    def norm(path, shape):
        return Source({"norm.weight": shape}, pieces)

    family = Family(llama.configure, lambda config: llama.NAMES | {"head.norm": norm})
    atom_jax.register_model("copying", family)
    fields = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
    tiny.write_checkpoint(tmp_path / "in", "llama", model_type="copying", **fields)
    with pytest.raises(ValueError, match=r"head\.norm\.scale.*copies of norm\.weight"):
        atom_jax.save(tiny.load(tmp_path / "in"), tmp_path / "out", format="hf")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_what_is_not_ours_is_not_overwritten(params, folder):
    before = sorted(folder.iterdir())
    with pytest.raises(FileExistsError, match="Hugging Face model"):
        atom_jax.save(params, folder)
    with pytest.raises(FileExistsError, match="not empty"):
        atom_jax.save(params, folder, format="hf")
    with pytest.raises(FileExistsError, match="is a file"):
        atom_jax.save(params, folder / "config.json")
    with pytest.raises(ValueError, match="mounted"):
        atom_jax.save(params, "gs://bucket/model")
    assert sorted(folder.iterdir()) == before


def test_an_edited_config_must_be_described(params, tmp_path):
    config = dataclasses.replace(params.config, layers=params.config.layers[:1])
    weights = params.weights | {"layers": params.weights["layers"][1:]}
    pruned = dataclasses.replace(params, config=config, weights=weights)
    with pytest.raises(ValueError, match=r"differs.* in layers.*hf_overrides"):
        atom_jax.save(pruned, tmp_path)
    atom_jax.save(pruned, tmp_path, hf_overrides={"num_hidden_layers": 1})
    assert_same(atom_jax.load(tmp_path), pruned)


class GatedLayer(gemma3.Gemma3Layer):
    """Has a weight with no axes, and one of Flax's own linear layers."""

    def __init__(self, config, index, *, rngs):
        super().__init__(config, index, rngs=rngs)
        self.gain = nnx.Param(np.float32(2 + index) * jax.numpy.ones(()))
        self.gate = nnx.Linear(config.hidden_size, 3, rngs=rngs)


class Gated(gemma3.Gemma3):
    layer_class = GatedLayer


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_an_architecture_of_ones_own_is_saved_once_it_is_registered(format, tmp_path, monkeypatch):
    own = atom_jax.with_architecture(tiny.load(tiny.write_checkpoint(tmp_path, "gemma3")), Gated)
    with pytest.raises(ValueError, match=r"a Gated.*register_model.*\['gemma3_text'\]"):
        atom_jax.save(own, tmp_path / "out", format=format)
    monkeypatch.setitem(FAMILIES, "gated", FAMILIES["gemma3_text"].with_architecture(Gated))
    atom_jax.save(own, tmp_path / "out", format=format, hf_overrides={"model_type": "gated"})
    loaded = tiny.load(tmp_path / "out")
    assert loaded.config == dataclasses.replace(own.config, model_type="gated")
    assert_same(loaded.weights, own.weights)
    packed = tiny.load(tmp_path / "out", quantization="int8")
    assert {path[-2] for path in paths.forms_of(packed.weights)} == {"qkv", "out", "up", "down"}


ONE_BY_ONE = re.compile("mix|qwen.*(moe|next)|deepseek|glm")


@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if not ONE_BY_ONE.search(name)])
def test_hf_gets_transformers_own_tensors(name, tmp_path):
    """Experts are left to the next test: these have them stacked, and files one by one."""
    params = tiny.load(tiny.write_checkpoint(tmp_path / "in", name))
    atom_jax.save(params, tmp_path / "out", format="hf")
    expected = tiny.tensors_of(name)
    for tensor in filter(lambda tensor: "embed_positions" in tensor, expected):
        expected[tensor][:2] = 0  # OPT's padding rows are not kept
    assert_same(stored.tensors_in(tmp_path / "out" / "model.safetensors"), expected)
    assert tiny.load(tmp_path / "out").config == params.config


@pytest.mark.torch
@pytest.mark.parametrize(
    "name",
    [
        *("rope-yarn", "gpt2", "mixtral", "qwen3-moe", "opt", "falcon-alibi", "gemma2", "gemma3"),
        *("gemma3-caps-nested-rope", "gpt-neox", "gpt-neox-sequential-tied", "granite"),
        *("ministral3", "olmo2", "olmo3", "phi3-longrope", "smollm3"),
        *("qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4-small", "gemma4-moe", "gemma4-unified"),
        *("gpt-oss", "deepseek-v2", "deepseek-v3", "glm4-moe-lite", "qwen4", "qwen4-moe"),
    ],
)
def test_transformers_loads_it(name, tmp_path, monkeypatch):
    import torch
    import transformers

    monkeypatch.setattr(export, "SHARD_BYTES", 40_000)
    mesh = {"tensor_parallel_size": 3 if name == "gpt2" else 2}
    params = tiny.load(tiny.write_checkpoint(tmp_path / "in", name), quantization="int8", **mesh)
    atom_jax.save(params, tmp_path / "out", format="hf")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    attention = "sdpa" if "alibi" in name else "eager"  # as in reference/make_expected.py
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, attn_implementation=attention
    )
    assert not any(report.values())
    tokens = np.array([tiny.prompt_of(name)[0][:30]])
    theirs = model(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(atom_jax.forward(params, tokens), theirs, atol=1e-3)
