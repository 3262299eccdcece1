"""The engine's core, and its three front doors: `LLM`, `AsyncLLMEngine` and `generate`."""

from atom_jax.distributed import HostLostError
from atom_jax.engine.async_llm import AsyncEngineArgs, AsyncLLMEngine
from atom_jax.engine.background import AsyncEngineDeadError
from atom_jax.engine.functional import generate, release
from atom_jax.engine.llm import (
    LLM,
    LLMEngine,
    destroy_distributed_environment,
    destroy_model_parallel,
)
from atom_jax.runner.executor import WeightsDonatedError

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncEngineDeadError",
    "AsyncLLMEngine",
    "HostLostError",
    "LLMEngine",
    "WeightsDonatedError",
    "destroy_distributed_environment",
    "destroy_model_parallel",
    "generate",
    "release",
]
