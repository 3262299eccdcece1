"""Tables from the JSON of `atom-jax bench`."""

from pathlib import Path

from atom_jax.entrypoints.bench.summary import describe_speculation
from atom_jax.research.workloads import batch_size_of
from benchmarks.report.markdown import blocks, paragraph, readings, table
from benchmarks.report.results import Report, read

# By the name of the config in benchmarks/configs.
MODELS = {"qwen3-0.6b": "Qwen3-0.6B", "llama-3.1-8b": "Llama-3.1-8B", "qwen2-0.5b": "Qwen2-0.5B"}

_HEADLINE_MODELS = "qwen3-0.6b", "llama-3.1-8b"
_HEADLINE_WORKLOADS = {
    "offline": "A batch of 256 requests",
    "latency": "One request",
    "few-shot": "A batch with a shared few-shot prefix",
    "long-prompts": "Prompts of 16,000 tokens",
}
# An engine's other figures: the label and the format of each.
_FACTS = {
    "startup_s": ("Cold start-up, s", ".1f"),
    "warm_startup_s": ("Warm start-up, s", ".1f"),
    "kv_cache_tokens": ("Tokens in the KV cache", ","),
}
_SCHEMES = {
    "fp8": "`--quantization fp8`",
    "fp8-and-cache": "`--quantization fp8 --kv-cache-dtype fp8`",
    "int4": "`--quantization awq` (int4 in groups of 128)",
    "nf4": "`--quantization bitsandbytes` (NF4)",
}
_PACKAGES = {"jax": "JAX", "vllm": "vLLM", "transformers": "transformers", "torch": "PyTorch"}
_SLOW_WORKLOADS = "latency", "long-prompts", "small-batch", "small-single"  # shown with a decimal


def read_run(file: Path, *, may_speculate: bool = False) -> Report:
    """A run's results. One with speculation is refused, unless its table is going to say so."""
    report = read(file)
    if (speculation := describe_speculation(report.get("options", {}))) and not may_speculate:
        raise ValueError(f"{file} was measured with {speculation}. Measure again without it.")
    if report["scale"] != 1:
        raise ValueError(f"{file} holds shrunken workloads. Measure again without --scale.")
    return report


def rate_of(report: Report, workload: str, engine: str = "atom_jax") -> float:
    return float(report["engines"][engine]["workloads"][workload]["tokens_per_s"])


def _rate_format(workload: str) -> str:
    return ",.1f" if workload in _SLOW_WORKLOADS else ",.0f"


def _speedup(report: Report, workload: str, peer: str) -> float:
    return rate_of(report, workload) / rate_of(report, workload, peer)


def _readings(report: Report) -> str:
    """How often the workloads were timed. Some may have been timed only once."""
    results = report["engines"]["atom_jax"]["workloads"]
    repeated = [f"`{name}`" for name, result in results.items() if len(result["seconds"]) > 1]
    if len(repeated) in (0, len(results)):
        return readings(report["repeats"])
    return f"{readings(report['repeats'])} of {', '.join(repeated)}, and one of each other"


def _conditions(report: Report) -> list[str]:
    ours = report["engines"]["atom_jax"]
    device = "" if ours["device"] == "cpu" else f"{ours['device']} with "
    versions = [
        f"{_PACKAGES[package]} {version}"
        for engine in report["engines"].values()
        for package, version in engine["versions"].items()
        if package in _PACKAGES
    ]
    hardware = f"{device}{report['cpus']} CPU cores"
    return [hardware, ours["dtype"], ", ".join(versions), _readings(report)]


def caption(reports: dict[str, Report]) -> str:
    """How the labelled reports were measured: what they share, and then how they differ."""
    conditions = {label: _conditions(report) for label, report in reports.items()}
    first, *others = conditions.values()
    shared = [each for each in first if all(each in other for other in others)]
    labels_by_difference: dict[str, list[str]] = {}
    for label, own in conditions.items():
        if difference := "; ".join(each for each in own if each not in shared):
            labels_by_difference.setdefault(difference, []).append(label)
    sentences = ["; ".join(shared) + "."] if shared else []
    sentences += [f"{', '.join(labels)}: {text}." for text, labels in labels_by_difference.items()]
    return paragraph(" ".join(sentences))


def beside(ours: float | None, peers: float | None, form: str) -> list[str]:
    """Three cells: our figure, the peer's, and their ratio. Empty unless both were measured."""
    if ours is None or peers is None:
        return ["", "", ""]
    return [format(ours, form), format(peers, form), f"**{ours / peers:.2f}**"]


def beside_vllm(results: Path) -> str:
    reports = {label: read_run(results / f"h100-{name}.json") for name, label in MODELS.items()}
    header = [""]
    for label in reports:
        header += [label, "in vLLM", "Ratio"]

    rows = []
    workloads = dict.fromkeys(name for report in reports.values() for name in report["workloads"])
    for workload in workloads:
        if workload == "scoring" or batch_size_of(workload):  # they have tables of their own
            continue
        row = [f"`{workload}`, tokens/s"]
        for report in reports.values():
            ours, vllm = rate_of(report, workload), rate_of(report, workload, "vllm")
            row += beside(ours, vllm, _rate_format(workload))
        rows.append(row)
    for fact, (label, form) in _FACTS.items():
        row = [label]
        for report in reports.values():
            engines = report["engines"]
            row += beside(engines["atom_jax"].get(fact), engines["vllm"].get(fact), form)
        rows.append(row)
    return blocks(caption(reports), table(header, rows))


def read_baseline(results: Path, model: str = "llama-3.1-8b") -> Report:
    """The plain run that was measured together with a model's quantised and speculating ones."""
    return read_run(results / f"h100-baseline-{model}.json")


def _read_quantised(results: Path, scheme: str) -> Report:
    return read_run(results / "h100-quantised" / f"{scheme}.json")


def quantised(results: Path) -> str:
    baseline = read_baseline(results)
    reports = {scheme: _read_quantised(results, scheme) for scheme in _SCHEMES}
    weights = read(results / "h100-quantised" / "weights.json")["gb"]
    rows = []
    for scheme, report in reports.items():
        row = [_SCHEMES[scheme]]
        for workload in ("latency", "offline"):
            rate = rate_of(report, workload)
            row.append(
                f"{rate:{_rate_format(workload)}} (**{rate / rate_of(baseline, workload):.2f}**)"
            )
        size = weights.get(scheme)
        row.append(f"{size['allocated']:.2f} ({size['packed']:.2f})" if size else "")
        rows.append(row)
    header = ["Options", "`latency`, tokens/s", "`offline`, tokens/s", "Weights, GB"]
    return blocks(caption({"bfloat16": baseline, **reports}), table(header, rows))


def cpu(results: Path) -> str:
    report = read_run(results / "cpu-smollm2.json")
    engines = [report["engines"]["atom_jax"], report["engines"]["transformers"]]
    rows = []
    for workload in report["workloads"]:
        rates = [f"{engine['workloads'][workload]['tokens_per_s']:.1f}" for engine in engines]
        speedup = _speedup(report, workload, "transformers")
        rows.append([f"`{workload}`, tokens/s", *rates, f"**{speedup:.1f}**"])
    batch_seconds = [engine["workloads"]["small-batch"]["seconds"] for engine in engines]
    ranges = [f"{min(seconds):.1f} to {max(seconds):.1f}" for seconds in batch_seconds]
    rows.append(["The readings of `small-batch`, s", *ranges, ""])
    rows.append(["Start-up, s", *(f"{engine['startup_s']:.0f}" for engine in engines), ""])
    header = ["", "atom_jax", "transformers", "Ratio"]
    return blocks(caption({"SmolLM2": report}), table(header, rows))


def headline_speedups(results: Path) -> dict[str, dict[str, float]]:
    """Throughput over vLLM's, by the labels of the model and of the workload."""
    speedups = {}
    for name in _HEADLINE_MODELS:
        report = read_run(results / f"h100-{name}.json")
        speedups[MODELS[name]] = {
            label: _speedup(report, workload, "vllm")
            for workload, label in _HEADLINE_WORKLOADS.items()
        }
    return speedups


def headline(results: Path) -> str:
    """The figures of the README's chart, as a table."""
    speedups = headline_speedups(results)
    rows = [
        [label, *(f"{by_workload[label]:.2f}x" for by_workload in speedups.values())]
        for label in _HEADLINE_WORKLOADS.values()
    ]
    return table(["", *speedups], rows)


def highlights(results: Path) -> str:
    """The README's other figures: quantised models and the CPU."""
    baseline = read_baseline(results)
    int4 = rate_of(_read_quantised(results, "int4"), "latency") / rate_of(baseline, "latency")
    fp8 = rate_of(_read_quantised(results, "fp8-and-cache"), "offline") / rate_of(
        baseline, "offline"
    )
    on_cpu = _speedup(read_run(results / "cpu-smollm2.json"), "small-batch", "transformers")
    return paragraph(
        f"int4 weights make Llama {int4:.1f} times as fast for one request, and FP8 weights with "
        f"an FP8 cache make the batch {fp8:.1f} times as fast. On a CPU, SmolLM2 completes a batch "
        f"of few-shot prompts {on_cpu:.1f} times as fast as transformers does."
    )
