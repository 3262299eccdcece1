"""Compiling every program that a runner can meet, side by side, before the first request."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from atom_jax.models.transformer import Weights
from atom_jax.progress import progress_bar
from atom_jax.runner import packing, store
from atom_jax.runner.runner import Compiled, Runner, program_key
from atom_jax.runner.spec import Bucket, RunnerSpec
from atom_jax.sampling.controls import blank_records
from atom_jax.sampling.history import blank_entries


def rehearse(runner: Runner, weights: Weights) -> None:
    """Launch each program on padding alone, which changes no page."""
    spec = runner.spec

    def step(bucket: Bucket, rows: int, history: bool, logprobs: int) -> None:
        records = blank_records(rows, spec.max_num_seqs)
        records["has_history"], records["logprobs"] = history, logprobs
        runner.step(weights, bucket, packing.blank_step(bucket), records)

    for bucket in spec.buckets():
        step(bucket, spec.sampled_rows(bucket, 1), False, -1)
        if spec.bursts(bucket):
            records = blank_records(bucket.rows, spec.max_num_seqs)
            blank = packing.with_controls(packing.blank_step(bucket), records)
            runner.burst(weights, bucket, np.stack([blank] * spec.burst_steps))
    for rows in reversed(spec.row_counts):
        for top in (0, 1):
            step(spec.bucket_for(rows, decode_only=True), rows, True, top)
    for top in (0, 1):
        runner.score(weights, 0, (), top)
    runner.write_table(packing.blank_table_writes())
    runner.write_history(blank_entries(spec.max_num_seqs))


class _Tracer(Runner):
    """A runner of shapes only. It hands over the programs that a real one would call."""

    def __init__(self, spec: RunnerSpec, num_pages: int, take: Callable[[Any, Any], None]) -> None:
        self._take, self._sharding = take, jax.device_put(0, spec.device).sharding
        super().__init__(spec, num_pages)

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

    def _call(self, program: Any, *arrays: Any, **static: Any) -> Any:
        traced = program.trace(*arrays, **static)
        key = program_key(program, arrays, static) if self.spec.fused else traced.jaxpr
        self._take(key, traced)
        return jax.tree.map(lambda out: self._zeros(out.shape, out.dtype), traced.out_info)


def _sample_of_code(spec: RunnerSpec, num_pages: int, weights: Weights) -> str:
    """One traced step. It shows changes made to the model at run time, which no file does."""
    seen: list[str] = []
    tracer = _Tracer(spec, num_pages, lambda _, traced: seen.append(str(traced.jaxpr)))
    bucket = spec.buckets()[-1]
    records = blank_records(bucket.rows, spec.max_num_seqs)
    tracer.step(weights, bucket, packing.blank_step(bucket), records)
    return "".join(seen)


@contextlib.contextmanager
def compiling(
    spec: RunnerSpec, num_pages: int, weights: Weights
) -> Iterator[Callable[[], Compiled]]:
    """Compile in the background. Gives a function that waits, and returns the programs.

    A runner that is not fused gets none back: it finds them in JAX's own cache.
    """
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 1, "atom_jax-compile")
    futures: dict[Any, Future[Any]] = {}

    def take(key: Any, traced: Any) -> None:
        # Lowering holds the interpreter lock, so only compiling gains from more threads.
        if key not in futures:
            futures[key] = threads.submit(traced.lower().compile)

    def build() -> Compiled:
        path = None
        if spec.fused and spec.kernels.built_in and (folder := store.folder()):
            traced = _sample_of_code(spec, num_pages, weights)
            path = folder / store.file_name(spec, num_pages, traced)
        if path and (found := store.read(path, spec.device, threads)):
            return found
        rehearse(_Tracer(spec, num_pages, take), weights)
        compiled = {key: future.result() for key, future in futures.items()}
        if path:
            store.write(path, compiled)
        return compiled if spec.fused else {}

    def finish() -> Compiled:
        with progress_bar("Compiling", 0, unit="program") as bar:
            done = False
            while not done:
                done, started = bool(wait([built], timeout=0.1).done), list(futures.values())
                bar.total = len(started)
                bar.update(sum(future.done() for future in started) - bar.n)
        return built.result()

    try:
        built = threads.submit(build)
        yield finish
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
