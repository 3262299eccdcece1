"""lm-evaluation-harness: the results of `--model hf`, on a local task of each type of request."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny

from atom_jax.entrypoints import cli

pytestmark = pytest.mark.torch

STORY = "The river rose all night, and by morning it had reached the old stone bridge. "
ROWS = [
    {"text": STORY * n + question, "choices": [" water", " a boat of wood", " it"], "label": n % 3}
    for n, question in enumerate(["It", "What did they see?", "The town lost", "Then came", "And "])
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood": {"doc_to_target": " the"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text}} End."},
    "generate_until": {
        "doc_to_target": "it",
        "generation_kwargs": {"until": [","], "max_gen_toks": 9},
    },
}


def write_tasks(folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
    }
    for kind, fields in TASKS.items():
        task = {"task": kind, "output_type": kind, "test_split": "test", "doc_to_text": "{{text}}"}
        (folder / f"{kind}.yaml").write_text(json.dumps(task | data | fields))


def test_the_results_are_those_of_hf(tmp_path):
    """The context is short, so that some requests are truncated, and some fill it."""
    pytest.importorskip("lm_eval")
    write_tasks(tmp_path)
    flags = ["eval", "--tasks", ",".join(TASKS), "--include_path", str(tmp_path), "--log_samples"]
    flags += ["--model_args", f"pretrained={tiny.SMOLLM},dtype=float32,max_length=48"]
    for name, model in ("ours", []), ("hf", ["--model", "hf", "--device", "cpu"]):
        assert cli.main([*flags, *model, "--output_path", str(tmp_path / name)]) == 0

    def responses(name, kind):
        (file,) = (tmp_path / name).rglob(f"samples_{kind}_2*.jsonl")
        return np.ravel([json.loads(line)["filtered_resps"] for line in file.open()])

    for kind in TASKS:
        for ours, theirs in zip(responses("ours", kind), responses("hf", kind), strict=True):
            is_number = kind != "generate_until" and theirs not in ("True", "False")
            assert (
                float(ours) == pytest.approx(float(theirs), abs=2e-3)
                if is_number
                else ours == theirs
            )


def test_the_harness_own_command_finds_the_model(folder, tmp_path):
    pytest.importorskip("lm_eval")
    write_tasks(tmp_path)
    command = [Path(sys.executable).with_name("lm_eval"), "--model", "atom_jax", "--limit", "1"]
    command += ["--model_args", f"pretrained={folder}", "--include_path", tmp_path]
    printed = subprocess.check_output([*command, "--tasks", "loglikelihood"], text=True)
    assert "perplexity" in printed


def test_the_choices_share_their_context(params, monkeypatch):
    harness = pytest.importorskip("atom_jax.entrypoints.harness")
    model, cached = harness.AtomJaxLM(params, **tiny.SIZES), []
    likelihood = model._likelihood

    def noting(ids, count, output):
        cached.append(output.num_cached_tokens)
        return likelihood(ids, count, output)

    monkeypatch.setattr(model, "_likelihood", noting)
    (context,) = tiny.random_prompts(100)
    model._loglikelihood_tokens([(None, context, [choice, 9]) for choice in range(3, 7)])
    assert cached == [0, 96, 96, 96]
