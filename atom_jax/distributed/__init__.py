"""Replicas and hosts. They sit behind the scheduler's and the executor's local interfaces."""

from atom_jax.distributed.executor import MultiHostExecutor
from atom_jax.distributed.hosts import join
from atom_jax.distributed.replicas import ReplicatedScheduler
from atom_jax.distributed.transport import HostLostError

__all__ = ["HostLostError", "MultiHostExecutor", "ReplicatedScheduler", "join"]
