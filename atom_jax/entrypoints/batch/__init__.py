"""Batch jobs: a table goes in, and comes out with answers. docs/batch.md is the manual."""

from atom_jax.entrypoints.batch.actors import BatchActor
from atom_jax.entrypoints.batch.cluster import ray_cluster
from atom_jax.entrypoints.batch.journal import BatchSummary
from atom_jax.entrypoints.batch.run import run_batch

__all__ = ["BatchActor", "BatchSummary", "ray_cluster", "run_batch"]
