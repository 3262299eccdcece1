"""Data parallelism: a scheduler for each replica, behind the interface of one."""

from collections.abc import Iterable

from numpy.typing import ArrayLike

from atom_jax.distributed.routing import Router
from atom_jax.outputs import FinishReason
from atom_jax.requests import Request
from atom_jax.scheduler import Events, Plan, Scheduler, SchedulerConfig
from atom_jax.scheduler.plan import Column


class ReplicatedScheduler:
    """Routes each request to a replica, and plans a step for every replica that has work."""

    def __init__(self, replicas: list[Scheduler]) -> None:
        self.replicas, self._router = replicas, Router(len(replicas))
        self.passed_over: set[int] = set()  # the replicas that get no step, for now

    def add(self, request: Request, generated: Iterable[int] = ()) -> None:
        index = self._router.assign(request, [replica.state for replica in self.replicas])
        self.replicas[index].add(request, generated)

    def schedule(self) -> list[Plan]:
        return [
            plan._replace(replica=index)
            for index, replica in enumerate(self.replicas)
            if index not in self.passed_over
            for plan in replica.schedule()
        ]

    def commit(self, plan: Plan, tokens: ArrayLike, counts: Column) -> Events:
        events = self.replicas[plan.replica].commit(plan, tokens, counts)
        for request_id in events.finished:
            self._router.release(request_id)
        return events

    def finish(self, request_id: int, reason: FinishReason) -> None:
        if (index := self._router.release(request_id)) is not None:
            self.replicas[index].finish(request_id, reason)

    def new_epoch(self, recompute: bool) -> None:
        for replica in self.replicas:
            replica.new_epoch(recompute)

    def restart(self, config: SchedulerConfig) -> None:
        self._router = Router(len(self.replicas))
        for replica in self.replicas:
            replica.restart(config)
