"""The sweep, scoring and other families: each rate beside the GPU's limit, and beside vLLM's."""

from pathlib import Path

from atom_jax.research.workloads import batch_size_of
from benchmarks.report.bench import MODELS, beside, caption, rate_of, read_run
from benchmarks.report.markdown import blocks, table
from benchmarks.report.results import Report

# Each run's label, by its path among the results.
_FAMILIES = {
    "h100-families/qwen3.5-9b": "Qwen3.5-9B",
    "h100-families/qwen3-30b-a3b": "Qwen3-30B-A3B",
    "h100-families/gemma-4-12b": "Gemma 4 12B",
    "h100-families/glm-4.7-flash": "GLM-4.7-Flash",
    "h200-families/gpt-oss-20b": "gpt-oss-20b",
}


def _plain_runs(results: Path, model: str) -> dict[str, Report]:
    """For each workload, the run that measured it on this model without speculation.

    A sweep may be part of the model's main run, or have a file of its own, which then counts.
    """
    files = results / f"h100-{model}.json", results / f"h100-sweep-{model}.json"
    reports = [read_run(file) for file in files if file.exists()]
    return {name: each for each in reports for name in each["engines"]["atom_jax"]["workloads"]}


def beside_vllm(report: Report, workload: str) -> list[str]:
    """Two cells: vLLM's rate and ours over it. They are empty if vLLM was not run."""
    vllm = rate_of(report, workload, "vllm") if "vllm" in report["engines"] else None
    _ours, *cells = beside(rate_of(report, workload), vllm, ",.0f")
    return cells


def _cells(report: Report | None, workload: str) -> list[str]:
    if report is None:
        return ["", "", "", ""]
    rate = rate_of(report, workload)
    limit = report["engines"]["atom_jax"]["workloads"][workload].get("limit_tokens_per_s")
    return [f"{rate:,.0f}", f"{rate / limit:.0%}" if limit else "", *beside_vllm(report, workload)]


def sweep(results: Path) -> str:
    by_model: dict[str, dict[int, Report]] = {}
    for model, label in MODELS.items():
        for workload, report in _plain_runs(results, model).items():
            if size := batch_size_of(workload):
                by_model.setdefault(label, {})[size] = report
    if not by_model:
        raise KeyError("sweep")

    header = ["Requests"]
    for label in by_model:
        header += [f"{label}, tokens/s", "Of the limit", "In vLLM", "Ratio"]
    rows = []
    for size in sorted(set().union(*by_model.values())):
        row = [str(size)]
        for runs in by_model.values():
            row += _cells(runs.get(size), f"batch-{size}")
        rows.append(row)
    reports = {label: runs[max(runs)] for label, runs in by_model.items()}
    return blocks(caption(reports), table(header, rows))


def families(results: Path) -> str:
    reports = {label: read_run(results / f"{path}.json") for path, label in _FAMILIES.items()}
    rows = [
        [label, f"`{workload}`", *_cells(report, workload)]
        for label, report in reports.items()
        for workload in ("offline", "latency", "prefill")
    ]
    header = ["", "Workload", "Tokens/s", "Of the limit", "In vLLM", "Ratio"]
    return blocks(caption(reports), table(header, rows))


def scoring(results: Path) -> str:
    reports = {
        label: report
        for model, label in MODELS.items()
        if (report := _plain_runs(results, model).get("scoring"))
    }
    if not reports:
        raise KeyError("scoring")
    rows = [[label, *_cells(report, "scoring")] for label, report in reports.items()]
    header = ["", "Prompt tokens/s", "Of the limit", "In vLLM", "Ratio"]
    return blocks(caption(reports), table(header, rows))
