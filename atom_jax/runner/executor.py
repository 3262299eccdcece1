"""The executor: an engine's devices. It holds the weights and the KV pool, and runs plans."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from atom_jax.config import EngineOptions
from atom_jax.models import placing
from atom_jax.models.graph import Weights, graph_of
from atom_jax.runner import memory, sizing, warmup
from atom_jax.runner.outputs import LaunchedStep, StepOutput
from atom_jax.runner.runner import Compiled, Compiler, PendingStep, Runner
from atom_jax.runner.sampler import Masks
from atom_jax.runner.spec import RunnerSpec
from atom_jax.scheduler import Plan, Policy, SchedulerConfig
from atom_jax.startup import enable_compile_cache, quick_garbage_collection

logger = logging.getLogger("atom_jax")

T = TypeVar("T")


class WeightsDonatedError(RuntimeError):
    """The weights that an engine shares with its caller were donated or deleted.

    The engine goes on once `update_params` has given it others.
    """


class Executor:
    """Runs plans on this process's devices. `distributed.MultiHostExecutor` spans several."""

    spans_hosts = False
    follows = False  # whether another host takes the requests

    def __init__(
        self,
        spec: RunnerSpec,
        options: EngineOptions,
        weights: Weights,
        drafter_weights: Any = None,
    ) -> None:
        enable_compile_cache()
        self.drafter_weights = drafter_weights  # they take effect when `weights` is next set
        self.spec, self.options, self.weights = spec, options, weights
        self.lock = threading.RLock()
        self.runners: list[Runner] = []  # one a replica; none while there is no pool
        self.on_compile: Callable[[], object] | None = None  # for a progress bar
        self.compile_missing: Compiler | None = None
        self._compiled: dict[int, list[Compiled]] = {}  # by the pool's size, which is in each shape
        self._resize()

    @property
    def weights(self) -> Weights:
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        config, layout = self.spec.config, self.spec.layout
        self._weights = weights
        self.replica_weights = [
            placing.stage_weights(weights, config, layout, replica)
            for replica in range(layout.replicas)
        ]
        for replica, stages in enumerate(self.replica_weights):
            if self.drafter_weights is not None:
                drafter = placing.replica_part(self.drafter_weights, layout, replica)
                stages[-1] = stages[-1] | {"drafter": drafter}

    # A step

    def forward(self, plan: Plan) -> PendingStep:
        """Launch a plan's forward pass."""
        runner = self.runners[plan.replica]
        runner.on_new_bucket, runner.compile_missing = self.on_compile, self.compile_missing
        try:
            return runner.forward(self.replica_weights[plan.replica], plan)
        except (RuntimeError, ValueError) as error:
            self._check_not_donated(error)
            raise

    def sample(self, step: PendingStep, masks: Masks | None) -> LaunchedStep:
        """Launch the rest of that step. `masks` has a row for each row of `step.metadata`."""
        return self.runners[step.plan.replica].sample(step, masks)

    def wait(self, step: LaunchedStep) -> StepOutput:
        """A step's results, once the device has them."""
        return step.wait()

    def has_ended(self, step: LaunchedStep) -> bool:
        """Whether the device has finished a step, so that `wait` would not block."""
        return step.tokens.is_ready()  # type: ignore[attr-defined]

    def _check_not_donated(self, cause: Exception) -> None:
        for path, leaf in jax.tree.leaves_with_path(self.weights):
            if leaf.is_deleted():
                raise WeightsDonatedError(
                    f"The engine shares its weights with the Params that it was given, and "
                    f"weights{jax.tree_util.keystr(path)} has since been donated or deleted. "
                    "Call update_params with the new ones: with copy=True, if they too will be."
                ) from cause

    # The KV pool

    def scheduler_config(self, policy: Policy) -> SchedulerConfig:
        """The config of a scheduler for the pool at its present size."""
        caching = self.options.enable_prefix_caching
        return self.spec.scheduler_config(self.num_pages, prefix_caching=caching, policy=policy)

    def budget(self) -> memory.Budget | None:
        """The room for pages on the device that has the least; `None` on a CPU."""
        return sizing.local_budget(self.spec, self.options, self.weights)

    def allocate(self, make_room: Callable[[], object] = lambda: None) -> None:
        """Build an empty pool. It keeps its size if it can, since another means compiling again."""
        self.free()
        if not self._fits():
            make_room()
        if not self._fits():
            self._resize()
        while not self._try_to_allocate():
            logger.warning("Free memory is too fragmented for the KV pool; trying a smaller one.")
            self._resize(at_most=self.num_pages * 4 // 5)

    def _fits(self) -> bool:
        room = self.budget()
        return room is None or room.pages >= self.num_pages

    def _resize(self, at_most: int | None = None) -> None:
        sizes = sizing.size_pool(self.spec, self.options, self.budget(), at_most)
        self.num_pages, self.max_model_len = sizes

    def _try_to_allocate(self) -> bool:
        spec, pages = self.spec, self.num_pages
        try:
            for device, stage in sizing.local_stages(spec):
                memory.claim_in_one_piece(device, pages * memory.page_bytes(spec, stage))
            runners = [Runner(spec, pages, replica) for replica in range(spec.layout.replicas)]
        except jax.errors.JaxRuntimeError as error:
            size_is_fixed = self.options.num_gpu_blocks_override or self.spans_hosts
            if "RESOURCE_EXHAUSTED" not in str(error) or size_is_fixed:
                raise
            return False
        for runner, compiled in zip(runners, self._compiled.get(pages, ()), strict=False):
            runner.compiled = compiled
        self.runners = runners
        return True

    def free(self) -> None:
        """Give up the pool."""
        runners, self.runners = self.runners, []
        for runner in runners:
            runner.free()

    def close(self) -> None:
        """Give up the pool for good."""
        self.free()

    # Compiling

    @quick_garbage_collection()
    def warm_up(
        self, load_weights: Callable[[], Weights] | None, make_room: Callable[[], object]
    ) -> None:
        """Compile every program, and build the pool.

        `load_weights` runs while they compile, and its result replaces the weights' shapes.
        """
        while not self.runners or self.num_pages not in self._compiled:  # the pool may shrink
            pages = self.num_pages
            with warmup.compiling(self.spec, pages, self.replica_weights) as finish:
                if load_weights is not None:
                    self.weights, load_weights = load_weights(), None
                if not self.runners:
                    self.allocate(make_room)
                self._compiled = {pages: finish()}
        for runner, compiled in zip(self.runners, self._compiled[self.num_pages], strict=True):
            runner.compiled = compiled
            warmup.dummy_run(runner, self.replica_weights[runner.replica])  # loads each program

    def reload_model(self) -> None:
        """If the model's code has been edited, drop the old code's pool and programs."""
        if (graph := graph_of(self.spec.config)) is not self.spec.graph:
            self.free()
            self.spec, self._compiled = dataclasses.replace(self.spec, graph=graph), {}
            self._resize()

    # What several hosts do differently

    def together(self, work: Callable[[], T]) -> T:
        """The result of a call that runs steps. Every host gets it."""
        return work()

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Guards a change that every host must see whole."""
        return contextlib.nullcontext()

    def on_host_lost(self, callback: Callable[[], object]) -> None:
        """Have `callback` called, on any thread, if another host is lost. Here there is none."""
