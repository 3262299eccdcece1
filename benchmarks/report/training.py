"""Tables of training and evaluating: the gradient, the loop around it, and the harness."""

from pathlib import Path

from benchmarks.report.markdown import blocks, paragraph, table
from benchmarks.report.results import read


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
