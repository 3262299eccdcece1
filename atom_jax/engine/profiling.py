"""`start_profile`: JAX's profiler, with its folder named as in vLLM."""

import os
from pathlib import Path

import jax

from atom_jax.config import EngineOptions


def start(options: EngineOptions, prefix: str | None) -> None:
    folder = options.profiler_config.get("torch_profiler_dir")
    if not (folder := folder or os.getenv("VLLM_TORCH_PROFILER_DIR")):
        raise ValueError(
            "The profile has no folder. Start the engine with "
            "profiler_config={'torch_profiler_dir': FOLDER}."
        )
    jax.profiler.start_trace(Path(folder, prefix or "").expanduser())
