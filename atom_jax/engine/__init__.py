"""The engine's core, and its three front doors: `LLM`, `AsyncLLMEngine` and `generate`."""

from atom_jax.distributed import HostLostError
from atom_jax.engine.async_llm import AsyncLLMEngine
from atom_jax.engine.background import AsyncEngineDeadError
from atom_jax.engine.functional import generate, release
from atom_jax.engine.llm import LLM, LLMEngine
from atom_jax.runner.executor import WeightsDonatedError

__all__ = [
    "LLM",
    "AsyncEngineDeadError",
    "AsyncLLMEngine",
    "HostLostError",
    "LLMEngine",
    "WeightsDonatedError",
    "generate",
    "release",
]
