"""`atom-jax bench`: the same workloads through atom_jax and its peers."""

from atom_jax.entrypoints.bench.command import configure

__all__ = ["configure"]
