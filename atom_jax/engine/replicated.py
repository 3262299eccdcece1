"""An engine of several replicas, none of which waits for another's long prefill."""

import collections

from atom_jax.distributed import ReplicatedScheduler
from atom_jax.engine.core import Engine
from atom_jax.runner import LaunchedStep
from atom_jax.runner.buckets import MEMORY_BOUND_TOKENS


class ReplicatedEngine(Engine):
    """Steps all replicas together, but passes over one for as long as its long prefill runs.

    Replicas with steps of similar length stay in step. The host then launches each one's next step
    before the last has ended, which is worth more than the little that they wait for each other.
    """

    scheduler: ReplicatedScheduler

    def _take_previous(self) -> list[LaunchedStep]:
        behind = self.scheduler.passed_over = self._in_long_prefills()
        previous = [step for step in self.in_flight if step.plan.replica not in behind]
        self.in_flight = [step for step in self.in_flight if step.plan.replica in behind]
        return previous

    def _in_long_prefills(self) -> set[int]:
        """The replicas that are still on a prefill of over twice another's tokens."""
        tokens = collections.Counter[int]()
        for step in self.in_flight:
            tokens[step.plan.replica] += step.plan.num_tokens
        replicas = enumerate(self.scheduler.replicas)
        fewest = min(
            (tokens[index] for index, each in replicas if not each.state.idle), default=None
        )
        if fewest is None:
            return set()
        # Up to this size, steps all take about as long.
        small = min(MEMORY_BOUND_TOKENS, self.executor.spec.max_num_batched_tokens // 8)
        return {
            step.plan.replica
            for step in self.in_flight
            if step.plan.chunks
            and tokens[step.plan.replica] > 2 * max(fewest, small)
            and not self.executor.has_ended(step)
        }
