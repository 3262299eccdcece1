"""Compiling a runner's programs side by side, in worker processes.

Threads cannot share this work: lowering a kernel holds Python's lock, and compiling a Mosaic one
holds LLVM's. A worker compiles for a description of the GPU, and so takes none of its memory.
"""

import dataclasses
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from atom_jax.kernels import OPS, Backend
from atom_jax.kernels.backends import DeviceInfo
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.runner import store
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.runner import Compiled, StageWeights
from atom_jax.runner.spec import RunnerSpec

_MOST_WORKERS = 16  # each takes about a gigabyte
_FEWEST_WORKERS = 3  # fewer would not make up for their start

Share = list[Bucket]  # a worker's; with no bucket, it has the programs that belong to none


class Job(NamedTuple):
    """What every worker is sent."""

    spec: RunnerSpec
    num_pages: int
    weights: StageWeights  # their shapes
    jax_config: dict[str, Any]
    topology: bytes | None  # XLA's description of the host's GPUs; none for a CPU
    device_id: int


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
    device, topology = spec.device, None
    if device.platform != "cpu":
        topology = topologies.TopologyDescription([device]).serialize()  # type: ignore[attr-defined,unused-ignore]
    spec = dataclasses.replace(
        spec, kernels=dataclasses.replace(spec.kernels, device=DeviceInfo.of(device))
    )
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    job = Job(spec, num_pages, shapes, jax.config.values, topology, device.id)
    _JobPickler(buffer := io.BytesIO()).dump(job)
    return buffer.getvalue()


def num_workers(buckets: int) -> int:
    """Among how many workers to share the buckets, if any. A core is left to load the weights."""
    count = min((os.cpu_count() or 1) - 1, buckets, _MOST_WORKERS)
    return count if count >= _FEWEST_WORKERS else 0


class Workers:
    """The processes that compile a runner's programs. They start at once, and need `close`."""

    def __init__(self, spec: RunnerSpec, num_pages: int, weights: StageWeights) -> None:
        buckets = (spec.buckets.without_drafts + spec.buckets.with_drafts)[::-1]
        count = num_workers(len(buckets))
        shares = [buckets[first::count] for first in range(count)]

        self._device = spec.device
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads = ThreadPoolExecutor(count + 3, "atom_jax-compile")
        self.shares: list[Future[Compiled]] = []
        if count:
            self._job = self._threads.submit(_pickled_job, spec, num_pages, weights)
            self._their_code_text = self._threads.submit(self._ask, None)
            self.shares = [self._threads.submit(self._compile, share) for share in (*shares, [])]

    def _ask(self, share: Share | None) -> Any:
        """One worker's answer: its share's programs, or with none its `code_text`."""
        request = self._job.result() + pickle.dumps(share)
        command = [sys.executable, "-P", "-m", "atom_jax.runner.compile_worker_main"]
        no_gpu = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment = os.environ | no_gpu | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        self._processes.append(process)
        answer, log = process.communicate(request)
        if process.returncode:
            raise ChildProcessError(log.decode(errors="replace")[-2000:])
        return pickle.loads(answer)

    def _compile(self, share: Share) -> Compiled:
        return {key: store.load(parts, self._device) for key, parts in self._ask(share).items()}

    def result(self, code_text: str) -> Compiled:
        """Wait for all programs. They count only if the workers' `code_text` is this one."""
        if not self.shares:
            raise ChildProcessError("there are too few cores")
        if self._their_code_text.result() != code_text:
            raise ChildProcessError("this process has changed the code that they run")
        return {key: program for share in self.shares for key, program in share.result().items()}

    def close(self) -> None:
        """End the workers that still run."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
