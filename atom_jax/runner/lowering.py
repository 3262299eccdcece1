"""Lowering a runner's steps side by side, in worker processes.

Lowering the kernels is Python's work, and most of a cold start, so threads cannot share it. A
worker has no GPU, and so takes none of its memory. It hands back each step through `jax.export`.
Whatever the workers fail to deliver, the engine's own process lowers.
"""

import dataclasses
import io
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.stages import Traced

from atom_jax.kernels import OPS, Backend
from atom_jax.kernels.backends import Card
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.programs import compiler_options
from atom_jax.runner.runner import StageWeights
from atom_jax.runner.spec import RunnerSpec

logger = logging.getLogger("atom_jax")

_MOST_WORKERS = 14  # each takes most of a gigabyte
_FEWEST_WORKERS = 3  # fewer would not make up for their start


class Job(NamedTuple):
    """What every worker is sent."""

    spec: RunnerSpec
    num_pages: int
    weights: StageWeights  # their shapes
    jax_config: dict[str, Any]


class LoweredStep(NamedTuple):
    """What a worker sends back for a bucket."""

    key: Hashable  # the runner's `program_key`
    exported: bytes  # from the arguments' leaves to the results'
    results: Any  # their tree
    donated: tuple[int, ...]


def _backend(op: str, name: str) -> Backend:
    return OPS[op].named(name)


def _own_device() -> jax.Device:
    return jax.local_devices()[0]


class _JobPickler(pickle.Pickler):
    """Sends what holds code or a device by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModelGraph):
            return graph_of, (value.config,)
        if isinstance(value, Backend):
            return _backend, next((op, value.name) for op in OPS if value in OPS[op].built_in)
        if isinstance(value, jax.Device):
            return _own_device, ()
        return NotImplemented


def _pickled_job(spec: RunnerSpec, num_pages: int, weights: StageWeights) -> bytes:
    kernels = dataclasses.replace(spec.kernels, device=Card.of(spec.device))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    job = Job(dataclasses.replace(spec, kernels=kernels), num_pages, shapes, jax.config.values)
    _JobPickler(buffer := io.BytesIO()).dump(job)
    return buffer.getvalue()


def num_workers(buckets: int) -> int:
    """How many workers to start, if any. They leave cores for loading the weights."""
    count = min((os.cpu_count() or 1) - 2, buckets, _MOST_WORKERS)
    return count if count >= _FEWEST_WORKERS else 0


class Workers:
    """The processes that lower one runner's steps. They start at once; call `close` at the end."""

    def __init__(
        self, spec: RunnerSpec, num_pages: int, weights: StageWeights, sample_of_code: str
    ) -> None:
        """The workers' results count only if their `sample_of_code` equals this one."""
        self._spec, self._sample_of_code = spec, sample_of_code
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stand_ins: dict[Hashable, Traced] = {}
        self._shares: dict[Bucket, Future[dict[Bucket, LoweredStep]]] = {}

        buckets = (spec.buckets.without_drafts + spec.buckets.with_drafts)[::-1]
        count = num_workers(len(buckets))
        self._threads = ThreadPoolExecutor(count + 2, "atom_jax-lower")
        if count:
            job = self._threads.submit(_pickled_job, spec, num_pages, weights)
            self._their_sample = self._threads.submit(self._run, job.result, None)
            for share in (buckets[first::count] for first in range(count)):
                lowered = self._threads.submit(self._run, job.result, share)
                self._shares |= dict.fromkeys(share, lowered)

    def _run(self, job: Callable[[], bytes], buckets: list[Bucket] | None) -> Any:
        """One worker's answer: its steps for the buckets, or with none its sample of code."""
        request = job() + pickle.dumps(buckets)
        command = [sys.executable, "-P", "-m", "atom_jax.runner.lowering_worker"]
        no_gpu = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment = os.environ | no_gpu | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        self._processes.append(process)
        answer, log = process.communicate(request)
        if process.returncode:
            raise ChildProcessError(log.decode(errors="replace")[-2000:])
        return pickle.loads(answer)

    def traced(self, key: Hashable, bucket: Bucket | None, arrays: Any) -> Traced | None:
        """A stand-in for a program, which is quick to lower; `None` if no worker has that one."""
        if key not in self._stand_ins and bucket in self._shares:
            try:
                if self._their_sample.result() != self._sample_of_code:
                    raise ChildProcessError("this process has changed the code that they run")
                step = self._shares[bucket].result()[bucket]
                if step.key == key:
                    self._stand_ins[key] = self._stand_in(step, bucket).trace(*arrays)
            except Exception as error:  # lowering it here will succeed, or name the cause
                logger.debug("The steps are lowered without workers: %s", error)
                self.close()
        return self._stand_ins.get(key)

    def _stand_in(self, step: LoweredStep, bucket: Bucket) -> Any:
        exported = jax.export.deserialize(bytearray(step.exported))

        def lowered_step(*arrays: Any) -> Any:
            return jax.tree.unflatten(step.results, exported.call(*jax.tree.leaves(arrays)))

        lowered_step.__name__ = exported.fun_name  # which profiles show
        options = compiler_options(self._spec.uses_command_buffers(bucket))
        return jax.jit(
            lowered_step, donate_argnums=step.donated, keep_unused=True, compiler_options=options
        )

    def close(self) -> None:
        """End the workers that still run."""
        self._shares = {}
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
