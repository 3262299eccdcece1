"""Models on the Hub: the real client, in a process of its own, against a stand-in on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

CLIENT = """
import json, sys, time
import atom_jax, huggingface_hub.constants

waits = []
time.sleep = waits.append  # between the client's retries
for line in sys.stdin:
    name, offline, options = json.loads(line)
    huggingface_hub.constants.HF_HUB_OFFLINE = offline
    waits.clear()
    try:
        params = atom_jax.load(name, use_tqdm=False, **options)
        reply = {"params": repr(params), "eos": params.generation.eos_token_ids}
        reply["template"] = params.tokenizer and params.tokenizer.chat_template
    except (atom_jax.CheckpointError, ValueError) as error:
        reply = {"error": str(error)}
    print(json.dumps(reply | {"retries": len(waits)}), flush=True)
"""
COMMIT = "a" * 40
TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
NO_TOKENIZER = {"skip_tokenizer_init": True}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        """The status, the Hub's error code and the body."""
        hub, path = self.server.hub, self.path.split("?")[0]
        repo, _, rest = path.partition("/org/")[2].partition("/")
        folder, name = hub.root / repo, "listing" if "/api/" in path else rest.split("/", 2)[2]
        hub.asked.append(name)
        if name in hub.failing:
            return 503, "", b""
        lacks_token = repo == "private" and self.headers["Authorization"] != "Bearer made-up"
        if repo == "gated" or lacks_token:
            return 403, "GatedRepo", b""
        if not folder.is_dir():
            return 404, "RepoNotFound", b""
        if "/v9" in path:
            return 404, "RevisionNotFound", b""
        if name == "listing" and not rest.startswith("tree"):
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
            return 200, "", json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()
        if name == "listing":
            below = folder.joinpath(*rest.split("/")[2:]).rglob("*.*")
            entry = {"type": "file", "size": 1, "oid": COMMIT}
            files = [entry | {"path": str(file.relative_to(folder))} for file in below]
            return 200, "", json.dumps(files).encode()
        if (folder / name).is_file():
            return 200, "", (folder / name).read_bytes()
        return 404, "" if repo == "mirrored" else "EntryNotFound", b""

    def do_HEAD(self):
        status, code, body = self.answer()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub:
    """Serves each folder in `root` as `org/<its name>`."""

    def __init__(self, root):
        self.root, self.port, self.asked, self.failing = root, 0, [], set()
        self.start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.port}", "HF_HOME": str(root / "home")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.client = subprocess.Popen([sys.executable, "-c", CLIENT], env=env, text=True, **pipes)

    def start(self):
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.server.hub, self.port = self, self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def publish(self, repo):
        folder = tiny.write_checkpoint(self.root / repo, "llama")
        tiny.write_tokenizer(folder)
        (folder / "generation_config.json").write_text('{"eos_token_id": [2, 5]}')
        (folder / "chat_template.jinja").write_text(TEMPLATES["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["tool_use"])
        return folder

    def load(self, repo, failing=(), offline=False, **options):
        self.asked, self.failing = [], set(failing)
        print(json.dumps([f"org/{repo}", offline, options]), file=self.client.stdin, flush=True)
        return json.loads(self.client.stdout.readline())

    def load_unreachable(self, repo, **options):
        self.stop()
        try:
            return self.load(repo, **options)
        finally:
            self.start()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("hub"))
    with hub.client:
        yield hub
    hub.stop()


@pytest.mark.slow
def test_what_is_out_of_reach_is_explained(hub):
    hub.publish("tiny")
    assert "org/gated is gated" in hub.load("gated")["error"]
    assert "neither a folder nor a model" in hub.load("absent")["error"]
    assert "no revision 'v9'" in hub.load("tiny", revision="v9")["error"]
    assert "config.json of org/tiny is not in the local" in hub.load("tiny", offline=True)["error"]


@pytest.mark.slow
def test_a_token_a_download_folder_and_the_tokenizers_revision(hub, tmp_path):
    hub.publish("private")
    assert "is gated" in hub.load("private")["error"]
    options = {"hf_token": "made-up", "download_dir": str(tmp_path)}
    assert hub.load("private", **options)["template"] == TEMPLATES
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in tmp_path.rglob("*")}
    assert not list((hub.root / "home").glob("**/*private/**/*.json"))
    assert hub.load("private", offline=True, **options)["template"] == TEMPLATES
    assert "no revision 'v9'" in hub.load("private", tokenizer_revision="v9", **options)["error"]


def test_a_save_loads(hub):
    shutil.copytree(tiny.REFERENCE / "saved-v1", hub.root / "saved")
    assert hub.load("saved")["params"].endswith("nf4 and float16 weights)")


def test_a_mirrors_plain_404_means_no_file(hub):
    hub.publish("mirrored")
    assert hub.load("mirrored")["template"] == TEMPLATES


def test_only_the_indexed_shards_are_fetched(hub):
    folder = hub.publish("sharded")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"not to be read")
    index = {"weight_map": dict.fromkeys(tiny.tensors_of("llama"), "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert hub.load("sharded")["params"].startswith("Params(llama")
    assert "consolidated.safetensors" not in hub.asked


def test_a_shard_of_vision_tensors_alone_is_not_fetched(hub):
    folder = hub.root / "multimodal"
    folder.mkdir()
    config = {"model_type": "gemma3", "text_config": tiny.CONFIGS["gemma3"]}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    text = {f"language_model.{name}": x for name, x in tiny.tensors_of("gemma3").items()}
    shards = {
        "model-1.safetensors": {"vision_tower.probe": np.ones(3)},
        "model-2.safetensors": {"multi_modal_projector.weight": np.ones(3), **text},
    }
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file in shards for name in shards[file]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    online = hub.load("multimodal", **NO_TOKENIZER)
    assert online["params"].startswith("Params(gemma3_text")
    assert "model-1.safetensors" not in hub.asked
    assert hub.load("multimodal", offline=True, **NO_TOKENIZER) == online


@pytest.mark.parametrize(
    ("fields", "missing"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "(Mamba) layers"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with 'hqq'"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_any_weight_is_fetched(hub, fields, missing):
    folder = tiny.write_checkpoint(hub.root / f"lacks-{next(iter(fields))}", "llama", **fields)
    assert missing in hub.load(folder.name, **NO_TOKENIZER)["error"]
    assert "config.json" in hub.asked
    assert not any("safetensors" in name for name in hub.asked)


@pytest.mark.parametrize(
    "name",
    [
        "generation_config.json",
        "adapter_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "listing",
        "tokenizer.json",
        "model.safetensors",
    ],
)
def test_a_failed_download_is_not_taken_for_no_file(hub, name):
    repo = hub.publish("flaky-" + name.replace("/", "-")).name
    error = hub.load(repo, failing=[name])["error"]
    assert "503" in error
    assert name.replace("listing", "list of files") in error
    assert "local cache" in hub.load(repo, offline=True)["error"]  # half a model is no model
    loaded = hub.load(repo)
    assert (loaded["eos"], loaded["template"]) == ([2, 5], TEMPLATES)


def test_a_cached_model_loads_without_the_hub_and_without_retries(hub):
    hub.publish("cached")
    online = hub.load("cached")
    assert online["template"] == TEMPLATES
    # `hf download` does not record which files are absent.
    shutil.rmtree(hub.root / "home/hub/models--org--cached/.no_exist")
    assert hub.load("cached", offline=True) == online
    assert hub.load_unreachable("cached") == online
    assert hub.load("cached", failing=["config.json"]) == online
    assert online["retries"] == 0


@pytest.mark.torch
def test_a_cached_pickle_loads_without_the_hub(hub):
    import torch

    folder = hub.publish("pickled")
    (folder / "model.safetensors").unlink()
    tensors = {name: torch.tensor(tensor) for name, tensor in tiny.tensors_of("llama").items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    online = hub.load("pickled", **NO_TOKENIZER)
    assert online["params"].startswith("Params(llama")
    assert hub.load("pickled", offline=True, **NO_TOKENIZER) == online
    assert hub.load_unreachable("pickled", **NO_TOKENIZER) == online


@pytest.mark.parametrize(
    ("name", "kind"), [("adapter_config.json", "PEFT adapter"), ("model-Q4_K_M.gguf", "GGUF")]
)
def test_a_repository_of_another_kind_is_named(hub, name, kind):
    folder = hub.root / name[:5]
    folder.mkdir()
    (folder / name).write_text("{}")
    assert kind in hub.load(folder.name)["error"]
