"""An installed package registers a model and a kernel through an entry point."""

import json
import sys

import pytest
import tiny

import atom_jax
from atom_jax import plugins
from atom_jax.entrypoints.cli import main

PLUGIN = """
import atom_jax
from atom_jax.kernels.paged_attention import paged_attention
from atom_jax.models import Decoder

attended = []

class Plugged(Decoder):
    pass

def attend(queries, pages, batch, *, scale, window):
    attended.append(queries.shape)
    return paged_attention(queries, pages, batch, scale=scale, window=window)

def register():
    atom_jax.register_model("plugged", Plugged)
    atom_jax.register_attention_backend("plugged", attend)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(target):
        (tmp_path / "a_plugin.py").write_text(PLUGIN)
        (info := tmp_path / "a_plugin-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: a-plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[atom_jax.plugins]\nplugged = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.load_plugins.cache_clear()

    yield install
    sys.modules.pop("a_plugin", None)


def test_a_batch_job_sees_a_plugins_model_and_kernel(install, tmp_path, llm):
    fields = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "tie_word_embeddings": False}
    model = tiny.write_checkpoint(tmp_path / "model", "llama", model_type="plugged", **fields)
    tiny.write_tokenizer(model)
    (source := tmp_path / "in.jsonl").write_text('{"text": "Rivers flow"}\n')
    install("a_plugin:register")
    flags = ["--model", model, "-o", tmp_path / "out.jsonl", "--attention-backend", "plugged"]
    main(list(map(str, ["batch", source, *flags, "--temperature=0", "--max-tokens=3"])))

    expected = atom_jax.run_batch({"text": ["Rivers flow"]}, llm, temperature=0, max_tokens=3)
    assert json.loads((tmp_path / "out.jsonl").read_text())["output"] == expected["output"][0]
    assert sys.modules["a_plugin"].attended


def test_a_broken_plugin_is_named(install, folder):
    install("a_plugin:no_such_function")
    with pytest.raises(ImportError, match=r"plugin 'plugged' .* uninstall"):
        tiny.load(folder)
