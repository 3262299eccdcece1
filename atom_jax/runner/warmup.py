"""Compiling every program that a runner can meet, side by side, before the first request."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from atom_jax.models.transformer import Weights
from atom_jax.progress import progress_bar
from atom_jax.runner import packing
from atom_jax.runner.runner import Runner, Stages
from atom_jax.runner.spec import RunnerSpec
from atom_jax.sampling.controls import blank_records


def rehearse(runner: Runner, weights: Weights) -> None:
    """Launch each program on padding alone, which changes no page."""
    spec = runner.spec
    for bucket in spec.buckets():
        runner.forward(weights, bucket, packing.blank_step(bucket))
    for top in (0, 1):
        runner.score(weights, 0, (), top)
    runner.write_table(packing.blank_table_writes())
    vocab = spec.config.vocab_size
    runner.set_history(0, np.zeros(vocab, np.int32), np.zeros(vocab, np.float32))
    for rows in spec.row_counts:
        index, records = np.zeros(rows, np.int32), blank_records(rows, spec.max_num_seqs)
        runner.sample(weights, index, records, Stages(True, True, True, False, logprobs=1))
        runner.sample(weights, index, records, Stages(False, False, False, True, logprobs=0))


class _Tracer(Runner):
    """A runner of shapes only. It collects the programs that a real one would call."""

    def __init__(self, spec: RunnerSpec, num_pages: int) -> None:
        self.traced: dict[Any, Any] = {}
        self._sharding = jax.device_put(0, spec.device).sharding
        super().__init__(spec, num_pages)

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

    def _call(self, program: Any, *arrays: Any, **static: Any) -> Any:
        traced = program.trace(*arrays, **static)
        self.traced.setdefault(traced.jaxpr, traced)
        return jax.tree.map(lambda out: self._zeros(out.shape, out.dtype), traced.out_info)


def compile_all(spec: RunnerSpec, num_pages: int, weights: Weights) -> None:
    """Call this while there is no pool: XLA needs device memory to tune its matmuls."""
    tracer = _Tracer(spec, num_pages)
    rehearse(tracer, weights)
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "atom_jax-compile")
    with progress_bar("Compiling", len(tracer.traced), unit="program") as bar:
        try:
            # Lowering holds the interpreter lock, so only compiling gains from threads.
            futures = []
            for traced in tracer.traced.values():
                futures.append(threads.submit(traced.lower().compile))
                futures[-1].add_done_callback(lambda _: bar.update())
            for future in futures:
                future.result()
        finally:
            threads.shutdown(cancel_futures=True)
