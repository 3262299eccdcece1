"""Tables of predicted times against measured ones: the simulator's and the planner's."""

from pathlib import Path

from benchmarks.report.bench import MODELS
from benchmarks.report.markdown import blocks, paragraph, signed_percent, table
from benchmarks.report.results import Report, read

_WORKLOADS = "offline", "latency", "prefill", "few-shot", "rollouts", "chat", "long-prompts"


def _label(model: str, fitted: bool) -> str:
    return MODELS.get(model, model) + " (fitted)" * fitted


def simulation(results: Path) -> str:
    report = read(results / "cpu-simulation.json")
    by_report: dict[str, list[Report]] = {}
    for run in report["runs"]:
        by_report.setdefault(run["report"], []).append(run)
    rows, sentences = [], []
    for name, runs in by_report.items():
        label = _label(runs[0]["model"], runs[0]["fitted"])
        errors = {run["workload"]: run["predicted_s"] / run["measured_s"] - 1 for run in runs}
        if "sweep" in name:
            low, high = (signed_percent(end(errors.values())) for end in (min, max))
            sentences.append(f"In the sweep of {label}, the errors run from {low} to {high}.")
        else:
            rows.append(
                [label, *(signed_percent(errors[w]) if w in errors else "" for w in _WORKLOADS)]
            )
    header = ["Error of the prediction", *(f"`{workload}`" for workload in _WORKLOADS)]
    speed = report["speed"]
    sentences.append(
        f"Simulating {speed['requests']:,} chat requests takes {speed['seconds']:.0f} s."
    )
    return blocks(table(header, rows), paragraph(" ".join(sentences)))


def _describe(step: Report) -> str:
    if training := step.get("training"):
        return "An adapter's gradient" if training["train"] == "lora" else "A gradient"
    if step["prompt_tokens"]:
        return f"A prompt of {step['prompt_tokens']:,}"
    decodes = "1 decode" if step["batch"] == 1 else f"{step['batch']} decodes"
    if sampling := step.get("sampling"):
        return f"{decodes}, {'logprobs' if 'logprobs' in sampling else 'penalties'}"
    return decodes


def planner(results: Path) -> str:
    """A table for each file of measurements."""
    files: dict[str, dict[str, dict[str, str]]] = {}
    for step in read(results / "cpu-planner.json")["steps"]:
        row = files.setdefault(step["file"], {}).setdefault(
            _label(step["shape"], step["fitted"]), {}
        )
        error = signed_percent(step["predicted_ms"] / step["ms"] - 1)
        row[_describe(step)] = f"{step['ms']:.2f} ({error})"
    parts = []
    for file, models in files.items():
        steps = list(dict.fromkeys(step for row in models.values() for step in row))
        rows = [[model, *(row.get(step, "") for step in steps)] for model, row in models.items()]
        caption = f"`{file}`: the measured ms, and in brackets the error of the prediction."
        parts += [paragraph(caption), table(["Model", *steps], rows)]
    return blocks(*parts)
