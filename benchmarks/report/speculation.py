"""Speculation beside plain decoding, and beside vLLM with the same drafter."""

from pathlib import Path

from atom_jax.entrypoints.bench.summary import describe_speculation
from benchmarks.report.bench import MODELS, caption, rate_of, read_baseline, read_run
from benchmarks.report.limits import beside_vllm
from benchmarks.report.markdown import blocks, table


def speculation(results: Path) -> str:
    """A row for each workload of each run in the folder `h100-speculation`."""
    folder = results / "h100-speculation"
    files = sorted(folder.glob("*.json"))
    if not files:
        raise ValueError(f"{folder} has no results. Run the commands that the page gives for it.")
    reports, rows = {}, []
    for file in files:
        report = read_run(file, may_speculate=True)
        model = Path(report["model"]).name
        label = f"{MODELS.get(model, model)}, {describe_speculation(report['options'])}"
        reports[label] = report
        plain = read_baseline(results, model)
        for workload in report["engines"]["atom_jax"]["workloads"]:
            rate, gain = rate_of(report, workload), ""
            if workload in plain["engines"]["atom_jax"]["workloads"]:
                gain = f"**{rate / rate_of(plain, workload):.2f}**"
            cells = [f"{rate:,.0f}", gain, *beside_vllm(report, workload)]
            rows.append([label, f"`{workload}`", *cells])
    header = ["", "Workload", "Tokens/s", "Over no speculation", "In vLLM, alike", "Ratio"]
    return blocks(caption(reports), table(header, rows))
