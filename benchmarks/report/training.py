"""Tables of training and evaluating: the gradient, the loop around it, and the harness."""

from pathlib import Path

from benchmarks.report.bench import MODELS, beside, caption, rate_of, read_run
from benchmarks.report.markdown import blocks, paragraph, table
from benchmarks.report.results import read


def gradient(results: Path) -> str:
    rows, first_calls = [], []
    for model in ("qwen3-0.6b", "llama-3.1-8b"):
        report = read(results / "h200-gradient" / f"{model}.json")
        ours, peer = report["atom_jax"], report["pytorch"]
        for shape, step in ours["shapes"].items():
            theirs = peer["shapes"][shape]
            rates = beside(step["tokens_per_s"], theirs["tokens_per_s"], ",.0f")
            rows.append([MODELS[model], shape, *rates, f"{step['peak_gb']} ({theirs['peak_gb']})"])
        first = next(iter(ours["shapes"].values()))
        first_calls.append(f"{first['first_call_s']:.0f} s for {MODELS[model]}")
    method = (
        f"{ours['device']}; JAX {ours['versions']['jax']}, PyTorch {peer['versions']['torch']}, "
        f"transformers {peer['versions']['transformers']}; the mean of two calls after a first."
    )
    header = ["", "Completions x (prompt + completion)", "Tokens/s", "In PyTorch", "Ratio"]
    return blocks(
        paragraph(method),
        table([*header, "Peak GB (PyTorch's)"], rows),
        paragraph(f"With no compile cache, the first call takes {' and '.join(first_calls)}."),
    )


def grpo(results: Path) -> str:
    report = read(results / "h200-grpo.json")
    seconds = report["seconds"]
    cells = [f"{each:.2f}" for each in (*seconds.values(), sum(seconds.values()))]
    header = ["", *(part.replace("_", " ").capitalize() for part in seconds), "In all"]
    method = f"{report['device']}; JAX {report['versions']['jax']}; one reading."
    return blocks(paragraph(method), table(header, [["Seconds", *cells]]))


def batch_invariance(results: Path) -> str:
    runs = {
        mode: read_run(results / "h200-invariant" / f"{mode}.json")
        for mode in ("invariant", "ordinary")
    }
    rows = [
        [f"`{workload}`", *beside(*(rate_of(run, workload) for run in runs.values()), ",.0f")]
        for workload in ("offline", "latency", "prefill")
    ]
    return blocks(
        caption(runs), table(["Tokens/s", "`batch_invariant`", "Ordinary", "Ratio"], rows)
    )


def harness(results: Path) -> str:
    report = read(results / "cpu-harness.json")
    versions, rows = report["versions"], []
    for model in ("atom_jax", "hf"):
        found = report[model]["results"]
        accuracy = found["multiple_choice"]["acc,none"]
        perplexity = found["loglikelihood_rolling"]["word_perplexity,none"]
        rows.append(
            [
                f"`{model}`",
                f"{report[model]['seconds']:.0f}",
                f"{accuracy:.3f}",
                f"{perplexity:.2f}",
            ]
        )
    method = (
        f"{report['cpus']} CPU cores; float32; lm-eval {versions['lm_eval']}, "
        f"JAX {versions['jax']}, PyTorch {versions['torch']}; one reading each."
    )
    return blocks(
        paragraph(method), table(["`--model`", "Seconds", "Accuracy", "Word perplexity"], rows)
    )
