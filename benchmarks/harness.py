"""lm-evaluation-harness on our engine and on `--model hf`: the seconds of each whole command.

python -m benchmarks.harness --out benchmarks/results/cpu-harness.json

The tasks are local, and made of Python's own help texts. Both run in float32.
"""

import argparse
import datetime
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

QUESTIONS = 48
_FEW_SHOT = {"num_fewshot": 5, "fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
TASKS = {
    "multiple_choice": _FEW_SHOT | {"doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood": {"doc_to_target": " {{word}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{passage}}"},
    "generate_until": _FEW_SHOT
    | {"doc_to_target": "{{word}}", "generation_kwargs": {"until": ["."], "max_gen_toks": 16}},
}


def write_tasks(folder: Path) -> None:
    words = " ".join(topics[name] for name in sorted(topics)).split()
    rows = [
        {
            "text": " ".join(words[at : at + 25]),
            "word": words[at + 25],
            "passage": " ".join(words[at : at + 150]),
            "choices": [" ".join(words[at + 25 * n : at + 25 * n + 4]) for n in range(1, 5)],
            "label": 0,
        }
        for at in range(0, 200 * (QUESTIONS + 5), 200)
    ]
    files = {"train": folder / "train.json", "test": folder / "test.json"}
    for file, own in zip(files.values(), (rows[:5], rows[5:]), strict=True):
        file.write_text(json.dumps(own))
    data = {"data_files": {split: str(file) for split, file in files.items()}}
    for kind, fields in TASKS.items():
        task = {"task": kind, "output_type": kind, "test_split": "test", "doc_to_text": "{{text}}"}
        source = {"dataset_path": "json", "dataset_kwargs": data}
        (folder / f"{kind}.yaml").write_text(json.dumps(task | source | fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="for hf")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "lm_eval")}
    report = {"date": str(datetime.date.today()), "model": given.model, "device": given.device}
    report |= {"cpus": os.cpu_count(), "versions": versions}
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        flags = ["--tasks", ",".join(TASKS), "--include_path", name, "--batch_size", "8"]
        flags += [
            "--device",
            given.device,
            "--model_args",
            f"pretrained={given.model},dtype=float32",
        ]
        for model in ("atom_jax", "hf"):
            program = ["atom_jax", "eval"] if model == "atom_jax" else ["lm_eval"]
            own = ["--model", model, "--output_path", str(folder / model)]
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", *program, *flags, *own], check=True)
            seconds = round(time.perf_counter() - started, 1)
            (file,) = (folder / model).rglob("results*.json")
            report[model] = {"seconds": seconds, "results": json.loads(file.read_text())["results"]}
    given.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
