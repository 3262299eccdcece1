"""Tables of predicted times against measured ones: the simulator's and the planner's."""

import math
from pathlib import Path

from benchmarks.report.bench import MODELS
from benchmarks.report.markdown import blocks, paragraph, signed_percent, table
from benchmarks.report.results import Report, read

_WORKLOADS = "offline", "latency", "prefill", "few-shot", "rollouts", "chat", "long-prompts"
_HELD_OUT = "llama-3.1-8b"  # the shape that benchmarks/planner.py leaves out of its fit


def simulation(results: Path) -> str:
    report = read(results / "cpu-simulation.json")
    rows = [
        [MODELS[model], *(signed_percent(runs[workload]["error"]) for workload in _WORKLOADS)]
        for model, runs in report["models"].items()
    ]
    header = ["Error", *(f"`{workload}`" for workload in _WORKLOADS)]
    speed = report["speed"]
    sentence = f"Simulating {speed['requests']:,} chat requests takes {speed['seconds']:.0f} s."
    return blocks(table(header, rows), sentence)


def _error(step: Report) -> float:
    return float(step["predicted_ms"] / step["ms"] - 1)


def _describe(step: Report) -> str:
    if step["prompt_tokens"]:
        return f"a prompt of {step['prompt_tokens']:,}"
    return "1 decode" if step["batch"] == 1 else f"{step['batch']} decodes"


def planner(results: Path) -> str:
    steps = read(results / "h100-planner.json")["steps"]
    rows = []
    for step in steps:
        if step["shape"] == _HELD_OUT:
            times = f"{step['ms']:.2f}", f"{step['predicted_ms']:.2f}"
            rows.append([_describe(step).capitalize(), *times, signed_percent(_error(step))])

    fitted = [step for step in steps if step["shape"] != _HELD_OUT]
    *_, second_worst, worst = sorted(fitted, key=lambda step: abs(_error(step)))
    sentence = (
        f"The fitted steps are within {math.ceil(100 * abs(_error(second_worst)))}%, except "
        f"{_describe(worst)} on {MODELS.get(worst['shape'], worst['shape'])}, whose error is "
        f"{signed_percent(_error(worst))}."
    )
    header = ["Step", "Measured, ms", "Predicted, ms", "Error"]
    return blocks(table(header, rows), paragraph(sentence))
