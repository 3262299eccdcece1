"""Each region's name, and the function that writes its Markdown from the folder of results."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.report import (
    accuracy,
    bench,
    features,
    kernels,
    limits,
    predictions,
    speculation,
    training,
)

TABLES: dict[str, Callable[[Path], str]] = {
    "headline": bench.headline,
    "highlights": bench.highlights,
    "beside-vllm": bench.beside_vllm,
    "sweep": limits.sweep,
    "scoring": limits.scoring,
    "speculation": speculation.speculation,
    "trained-drafter": features.trained_drafter,
    "quantised": bench.quantised,
    "families": limits.families,
    "cpu": bench.cpu,
    "streaming": features.streaming,
    "serving": features.serving,
    "notebook": features.notebook,
    "isolation": features.isolation,
    "batch-speed": features.batch_speed,
    "batch-growth": features.batch_growth,
    "research-tools": features.research_tools,
    "gradient": training.gradient,
    "grpo": training.grpo,
    "batch-invariance": training.batch_invariance,
    "harness": training.harness,
    "scheduler": features.scheduler,
    "attention": kernels.attention,
    "experts": kernels.experts,
    "family-kernels": kernels.families,
    "draw": kernels.draw,
    "parity": accuracy.parity,
    "score-gap": accuracy.score_gap,
    "perplexity": accuracy.perplexity,
    "simulation": predictions.simulation,
    "planner": predictions.planner,
}
