"""Compiling every program that a runner can meet, side by side, before the first request."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
from jax.stages import Traced
from jax.typing import DTypeLike

from atom_jax.progress import progress_bar
from atom_jax.runner import inputs, store
from atom_jax.runner.buckets import Bucket
from atom_jax.runner.compile_workers import Workers
from atom_jax.runner.hooks import StepHooks
from atom_jax.runner.runner import Compiled, Runner, StageWeights, program_key
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.state import Stage
from atom_jax.sampling.metadata import blank_metadata
from atom_jax.sampling.penalties import blank_entries
from atom_jax.scheduler import PageCopy

logger = logging.getLogger("atom_jax")


def dummy_step(
    runner: Runner,
    weights: StageWeights,
    bucket: Bucket,
    rows: int = 1,
    *,
    adjusts_logits: bool = False,
    logprobs: int = -1,
) -> None:
    """Launch a step of padding alone, which changes no page."""
    spec = runner.spec
    metadata = blank_metadata(spec.buckets.sampled_rows(bucket, rows), spec.max_num_seqs)
    metadata["adjusts_logits"], metadata["logprobs"] = adjusts_logits, logprobs
    packed = inputs.blank_step(bucket, spec.cache.num_tables)
    if bucket.drafts:
        drafted = runner.run_drafts(weights, bucket, packed, metadata)
        runner.sampler.finish_drafted(drafted, metadata, None)
        return
    logits = runner.run_model(weights, bucket, packed, metadata, StepHooks())
    if bucket.steps == 1:
        runner.run_sampler(logits, metadata, None, StepHooks())


def dummy_steps(runner: Runner, weights: StageWeights, bucket: Bucket) -> None:
    """Launch a bucket's step, and the later stages of sampling that fall to this bucket."""
    dummy_step(runner, weights, bucket)
    for rows in _rows_for_sampling(runner.spec).get(bucket, ()):
        for top in (0, 1):
            dummy_step(runner, weights, bucket, rows, adjusts_logits=True, logprobs=top)


def _rows_for_sampling(spec: RunnerSpec) -> dict[Bucket, list[int]]:
    """Sampling has programs for each height of the logits. These steps meet each height once."""
    buckets, by_bucket = spec.buckets, dict[Bucket, list[int]]()
    by_height = {
        (buckets.sampled_rows(bucket, rows), bucket.drafts and bucket): (bucket, rows)
        for bucket in reversed(buckets.without_drafts + buckets.with_drafts)
        for rows in range(1, min(bucket.rows, spec.max_num_seqs) + 1)
        if bucket.steps == 1
    }
    for bucket, rows in by_height.values():
        by_bucket.setdefault(bucket, []).append(rows)
    return by_bucket


def dummy_others(runner: Runner, weights: StageWeights) -> None:
    """Launch the programs that belong to no bucket."""
    spec = runner.spec
    runner.write_page_tables(inputs.blank_large_write(fields=2))
    if count := spec.cache.state_pages:
        runner.copy_pages(PageCopy((0,) * count, (inputs.NOWHERE,) * count))
    for wide in (False, True):
        runner.score(weights, 0, (), wide)
    if runner.speculator is not None:
        runner.speculator.dummy_follow(weights[-1])
    runner.sampler.write_penalty_state(blank_entries(spec.max_num_seqs))


def dummy_run(runner: Runner, weights: StageWeights) -> None:
    """Launch every program that a request without hooks can need.

    The largest come first, since they take the longest to compile.
    """
    buckets = runner.spec.buckets
    for bucket in reversed(buckets.without_drafts + buckets.with_drafts):
        dummy_steps(runner, weights, bucket)
    dummy_others(runner, weights)


class Tracer(Runner):
    """A runner of shapes only. It hands over the programs that a real one would launch."""

    def __init__(
        self,
        spec: RunnerSpec,
        num_pages: int,
        replica: int,
        take: Callable[[Hashable, Traced], None],
    ) -> None:
        self._take = take
        super().__init__(spec, num_pages, replica)

    @staticmethod
    def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    @staticmethod
    def _hand_over(array: Any, target: Any) -> Any:
        return array.update(sharding=target)

    def _trace(self, program: Any, arrays: Any, static: dict[str, Any]) -> Traced:
        return program.trace(*arrays, **static)

    def _call(self, program: Any, *arrays: object, on: Stage | None = None, **static: Any) -> Any:
        static.pop("hooks", None)
        stage = on or self.stages[-1]
        key = program_key(program, stage, arrays, static)
        traced = self._trace(program, arrays, static)
        self._take(key if self.spec.fused else traced.jaxpr, traced)
        # Hidden states are split too, but they are handed over before they are used.
        drafters = stage.state.proposer.kv_cache if stage.state.proposer else []
        split = {pages.shape: pages.sharding for pages in stage.state.kv_cache + drafters}
        return jax.tree.map(
            lambda out: self._zeros(out.shape, out.dtype, split.get(out.shape, stage.whole)),
            traced.out_info,
        )


def code_text(spec: RunnerSpec, num_pages: int, weights: StageWeights) -> str | None:
    """The text of one traced step. It shows changes made at run time, which no file does.

    With it, programs can pass between processes. They may not if it is `None`: a user's own code
    can depend on what no text shows.
    """
    built_in = spec.kernels.built_in and spec.is_built_in
    if not (spec.fused and spec.layout.mesh is None and built_in):
        return None
    seen = [str(jax.tree.structure(weights))]  # NF4 and FP4 differ only in a constant
    tracer = Tracer(spec, num_pages, 0, lambda _, traced: seen.append(str(traced.jaxpr)))
    for bucket in [spec.buckets.for_tokens(1), *spec.buckets.with_drafts[:1]]:
        dummy_step(tracer, weights, bucket)
    return store.without_addresses("".join(seen))


def compile_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 1, "atom_jax-compile")


@contextlib.contextmanager
def compiling(
    spec: RunnerSpec, num_pages: int, weights: Sequence[StageWeights]
) -> Iterator[Callable[[], list[Compiled]]]:
    """Compile in the background. Gives a function that waits, and returns each replica's programs.

    A runner that is not fused gets none back: it finds them in JAX's own cache.
    """
    threads = compile_threads()
    futures: dict[tuple[int, Hashable], Future[Any]] = {}
    shares: list[Future[Compiled]] = []

    def take(replica: int, key: Hashable, traced: Traced) -> None:
        # Lowering holds the interpreter lock, so only compiling gains from more threads.
        if (replica, key) not in futures:
            futures[replica, key] = threads.submit(traced.lower().compile)

    def in_this_process() -> list[Compiled]:
        # How the results of a mesh's separate parts lie is known only once they are compiled.
        for replica, held in enumerate(weights) if spec.fused or spec.layout.mesh is None else ():
            dummy_run(Tracer(spec, num_pages, replica, functools.partial(take, replica)), held)
        compiled: list[dict[Any, Any]] = [{} for _ in weights]
        for (replica, key), future in futures.items():
            compiled[replica][key] = future.result()
        return [programs if spec.fused else {} for programs in compiled]

    def in_workers(code: str) -> list[Compiled] | None:
        workers = Workers(spec, num_pages, weights[0])
        at_the_end.callback(workers.close)
        shares.extend(workers.shares)
        try:
            return [workers.result(code)]
        except Exception as error:  # compiling here will succeed, or name the cause
            logger.debug("The programs are compiled without workers: %s", error)
            workers.close()
            return None

    def build() -> list[Compiled]:
        if (code := code_text(spec, num_pages, weights[0])) is None:
            return in_this_process()
        path = store.path_for(spec, num_pages, code)
        if path and (found := store.read(path, spec.device, threads)):
            return [found]
        compiled = in_workers(code) or in_this_process()
        if path:
            store.write(path, compiled[0])
        return compiled

    def finish() -> list[Compiled]:
        with progress_bar("Compiling", 0, unit="part") as bar:
            done = False
            while not done:
                done = bool(wait([built], timeout=0.1).done)
                started = list(futures.values()) or shares
                bar.total = len(started)
                bar.update(sum(future.done() for future in started) - bar.n)
        return built.result()

    with contextlib.ExitStack() as at_the_end:
        at_the_end.callback(threads.shutdown, wait=False, cancel_futures=True)
        built = threads.submit(build)
        yield finish
