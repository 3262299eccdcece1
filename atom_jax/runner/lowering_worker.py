"""The program that a worker of `lowering` runs: a job and its buckets in, their steps out."""

import contextlib
import pickle
import sys
from collections.abc import Hashable
from typing import Any

import jax
from jax.stages import Traced

from atom_jax.kernels import backends
from atom_jax.runner import warmup
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.lowering import Job, LoweredStep
from atom_jax.startup import quick_garbage_collection

# The settings that are about a process and its devices, and not about a program.
_NOT_TAKEN_OVER = "platform", "device", "cache", "cpu", "cuda", "rocm"
# JAX promises these no later version, but here the reader is of the same one.
_UNSTABLE_CALLS = "__gpu$xla.gpu.triton", "triton_kernel_call", "triton_kernel_call_ffi"


class _Exporter(warmup.Tracer):
    """A tracer that exports the steps that it meets."""

    def __init__(self, job: Job) -> None:
        self.steps: dict[Bucket, LoweredStep] = {}
        super().__init__(job.spec, job.num_pages, 0, lambda key, traced: None)

    def _trace(self, key: Hashable, program: Any, arrays: Any, static: dict[str, Any]) -> Traced:
        traced, bucket = program.trace(*arrays, **static), static.get("bucket")
        if bucket is not None and bucket not in self.steps:
            self.steps[bucket] = self._exported(key, traced, program.__name__)
        return traced

    def _exported(self, key: Hashable, traced: Traced, name: str) -> LoweredStep:
        def flat_step(*leaves: Any) -> Any:
            return jax.core.eval_jaxpr(traced.jaxpr.jaxpr, traced.jaxpr.consts, *leaves)

        flat_step.__name__ = name
        platform = "cpu" if self.spec.device.platform == "cpu" else "cuda"
        checks = list(map(jax.export.DisabledSafetyCheck.custom_call, _UNSTABLE_CALLS))
        export = jax.export.export(jax.jit(flat_step), platforms=[platform], disabled_checks=checks)
        shapes = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in traced.jaxpr.in_avals)
        by_argument = enumerate(map(jax.tree.leaves, traced.args_info[0]))
        donated = tuple(at for at, leaves in by_argument if any(leaf.donated for leaf in leaves))
        results = jax.tree.structure(traced.out_info)
        return LoweredStep(key, bytes(export(*shapes).serialize()), results, donated)


def answer(job: Job, buckets: list[Bucket] | None) -> dict[Bucket, LoweredStep] | str | None:
    """The buckets' steps; or with none, the sample of code."""
    for name, value in job.jax_config.items():
        differs = jax.config.values.get(name, value) != value
        if differs and not any(word in name for word in _NOT_TAKEN_OVER):
            jax.config.update(name, value)
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    backends.lower_for(card := job.spec.device)
    if buckets is None:
        return warmup.sample_of_code(job.spec, job.num_pages, job.weights)

    device = jax.sharding.AbstractDevice(card.device_kind, None, "cuda")
    on_the_card = jax.sharding.AbstractMesh((), (), abstract_device=device)
    exporter = _Exporter(job)
    with jax.sharding.use_abstract_mesh(on_the_card):
        for bucket in buckets:
            warmup.dummy_step(exporter, job.weights, bucket)
    return exporter.steps


if __name__ == "__main__":
    with quick_garbage_collection(), contextlib.redirect_stdout(sys.stderr):
        result = answer(pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer))
    sys.stdout.buffer.write(pickle.dumps(result))
