"""Tables of what single features cost: streaming, batch jobs, the research tools, the scheduler."""

import re
from pathlib import Path

from benchmarks.report.markdown import blocks, paragraph, readings, table
from benchmarks.report.results import Report, read, read_text

_PROBES = {
    "steered": "With a steering vector at the middle layer",
    "captured": "Capturing that layer's residual stream",
}
_SCHEDULER_SETTINGS = {
    "256 running": "Decoding",
    "100,000 waiting": "With 100,000 waiting",
    "pool 10 times larger": "With a KV cache 10 times larger",
    "texts 10 times longer": "With texts 10 times longer",
    "with turnover": "With a request ending and a 500-token prompt entering every other step",
}


def _machine(report: Report) -> str:
    return f"{report['device']} with {report['cpus']} CPU cores; JAX {report['versions']['jax']}"


def _caption_with_tokenizer(report: Report, num_readings: int) -> str:
    tokenizer = f"a tokenizer of {report['tokenizer_words']:,} text tokens"
    return paragraph(f"{_machine(report)}; {tokenizer}; {readings(num_readings)}.")


def streaming(results: Path) -> str:
    report = read(results / "h200-streaming.json")
    runs = report["runs"]
    generate = runs["generate, first come"]["tokens_per_s"]
    streamed = runs["streamed, first come"]["tokens_per_s"]
    schema = runs["streamed with a schema, first come"]["tokens_per_s"]
    generate_reordered = runs["generate, reordered"]["tokens_per_s"]
    streamed_reordered = runs["streamed, reordered"]["tokens_per_s"]
    rows = [
        ["`LLM.generate`", f"{generate:,.0f}", f"{generate_reordered:,.0f}"],
        [
            "Streamed",
            f"{streamed:,.0f} ({streamed / generate:.0%} of `generate`)",
            f"{streamed_reordered:,.0f}",
        ],
        [
            "Streamed, with a JSON schema",
            f"{schema:,.0f} ({schema / streamed:.0%} of streamed)",
            "",
        ],
    ]
    count = len(runs["streamed, first come"]["seconds"])
    header = ["Output tokens/s", "First come", "Reordered"]
    return blocks(_caption_with_tokenizer(report, count), table(header, rows))


def serving(results: Path) -> str:
    report = read(results / "h200-serving.json")
    rows = []
    for streams, run in report["runs"].items():
        generate, http = (run[side]["output_tokens_per_s"] for side in ("generate", "http"))
        rows.append([streams, f"{generate:,.0f}", f"{http:,.0f}", f"**{http / generate:.0%}**"])
    header = ["Streams", "`LLM.generate`, tokens/s", "Over HTTP", "Share"]
    return blocks(_caption_with_tokenizer(report, report["repeats"]), table(header, rows))


def notebook(results: Path) -> str:
    report = read(results / "h200-notebook.json")
    processes = report["processes"]
    first, *_ = processes.values()
    rows = [[call, *(f"{waits[call]:.1f}" for waits in processes.values())] for call in first]
    rows.append(["In all", *(f"**{sum(waits.values()):.1f}**" for waits in processes.values())])
    header = ["Seconds", *(label.capitalize() for label in processes)]
    return blocks(paragraph(f"{_machine(report)}; {readings(1)}."), table(header, rows))


def trained_drafter(results: Path) -> str:
    report = read(results / "h200-trained-drafter.json")
    rows = [
        [
            f"{run['requests']} at temperature {run['temperature']:g}",
            f"{run['plain']:,.0f}",
            f"{run['speculating']:,.0f}",
            f"**{run['speculating'] / run['plain']:.2f}**",
            f"{run['acceptance_length']:.2f}",
        ]
        for run in report["runs"]
    ]
    target, drafter = report["training"]["target"], report["training"]["drafter"]
    caption = (
        f"{_machine(report)}; {readings(1)}. The target has {report['weights'] / 1e6:,.0f} million "
        f"weights, and after {target['seconds']:.0f} s a loss of {target['loss']:.2f} nats a byte. "
        f"The drafter was trained for {drafter['seconds']:.0f} s."
    )
    header = ["Requests", "Tokens/s", "With drafts", "Ratio", "Acceptance length"]
    return blocks(paragraph(caption), table(header, rows))


def isolation(results: Path) -> str:
    report = read(results / "cpu-isolation.json")
    cases = dict(report["cases"])
    loads = [case["load_average"] for case in cases.values()]
    quiet = cases.pop("Quiet")["longest_wait_s"]
    rows = [
        [
            name,
            re.sub(r"^(\d+): .*", r"\1", case["outcome"]),  # a status, without its message
            f"{case['wait_growth_s']:+z.2f}",
            f"{case['memory_growth_mb']:+,}",
        ]
        for name, case in cases.items()
    ]
    caption = (
        f"{report['model']} on {report['cpus']} CPU cores, which also run the clients; "
        f"{readings(1)}, under a load average of {min(loads):.0f} to {max(loads):.0f}. "
        f"In the quiet spell, the longest wait is {quiet:.2f} s."
    )
    header = ["Request", "Outcome", "Growth of the longest wait, s", "Growth of memory, MB"]
    return blocks(paragraph(caption), table(header, rows))


def _batch_runs(file: Path) -> dict[int, Report]:
    """The runs of `benchmarks.batch`, by their number of rows. The file's other keys are notes."""
    return {int(key): run for key, run in read(file).items() if key.isdigit()}


def batch_speed(results: Path) -> str:
    rows = [
        [f"{count:,}", f"{run['seconds']['run_batch']:.1f}", f"{run['seconds']['generate']:.1f}"]
        for count, run in _batch_runs(results / "h200-batch-speed.json").items()
    ]
    return table(["Rows", "`run_batch`, s", "`LLM.generate`, s"], rows)


def batch_growth(results: Path) -> str:
    rows = [
        [f"{count:,}", f"{run['seconds']:,.0f}", f"{run['peak_mb']:,}"]
        for count, run in _batch_runs(results / "cpu-batch-growth.json").items()
    ]
    return table(["Rows", "Seconds", "Peak memory, MB"], rows)


def research_tools(results: Path) -> str:
    report = read(results / "h200-workbench.json")
    probes, update = report["probes"], report["update"]
    caption = (
        f"{report['device']}; {report['dtype']}; JAX {report['versions']['jax']}; "
        f"{readings(len(probes['plain']['seconds']))}."
    )
    rows = [
        [label, f"{probes[name]['share_of_plain']:.1%}", f"{probes[name]['first_run_s']:.0f}"]
        for name, label in _PROBES.items()
    ]
    rows.append(["With 8 adapters of rank 16", f"{report['adapters']['share_of_base']:.1%}", ""])
    swaps = (
        "From calling `update_params` to the first token after a prompt of 128 tokens takes "
        f"{update['median_ms']:.0f} ms: the median of {len(update['ms'])} swaps, of which the "
        f"first took {update['ms'][0]:.0f} ms."
    )
    header = ["`offline`", "Share of the plain throughput", "The first run, s"]
    return blocks(paragraph(caption), table(header, rows), paragraph(swaps))


def scheduler(results: Path) -> str:
    """benchmarks/scheduler.py prints lines such as `256 running    0.28 ms`."""
    milliseconds = {}
    for line in read_text(results / "cpu-scheduler.txt").splitlines():
        if line.endswith(" ms"):
            setting, figure, _unit = line.rsplit(maxsplit=2)
            milliseconds[setting] = figure
    rows = [[label, milliseconds[setting]] for setting, label in _SCHEDULER_SETTINGS.items()]
    return table(["Setting", "ms a step"], rows)
