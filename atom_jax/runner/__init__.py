"""The device's side of the engine: the KV cache, the jitted step and its buckets."""

from atom_jax.runner.executor import Executor
from atom_jax.runner.outputs import LaunchedStep, RowLogprobs, StepOutput
from atom_jax.runner.runner import Runner
from atom_jax.runner.spec import RunnerSpec, runner_spec

__all__ = [
    "Executor",
    "LaunchedStep",
    "RowLogprobs",
    "Runner",
    "RunnerSpec",
    "StepOutput",
    "runner_spec",
]
