"""A job's rows through Ray Data. Only the driver's machine reads the input and keeps progress."""

import itertools
import math
import os
import pickle
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_jax.checks import check_counts
from atom_jax.config import parse_options
from atom_jax.entrypoints.batch.actors import JobActor
from atom_jax.entrypoints.batch.cluster import ray_cluster
from atom_jax.entrypoints.batch.feeding import rows_in
from atom_jax.entrypoints.batch.journal import Answer
from atom_jax.entrypoints.batch.tables import Table
from atom_jax.entrypoints.batch.tasks import Task

_GROUP_ROWS = 16  # a row is saved when its group is done, so groups are small
_QUEUED_BYTES = 64 << 20


def _pool(cluster: Mapping[str, float], devices: int, workers: int | None) -> tuple[int, str]:
    """How many actors, and what each holds: GPUs if the cluster has any."""
    kind, each = ("GPU", devices) if cluster.get("GPU") else ("CPU", 1)
    most = int(cluster.get(kind, 0)) // each
    if (workers or 1) > most:
        raise ValueError(
            f"The Ray cluster has {cluster.get(kind, 0):g} {kind}s, and an engine takes {each}. "
            "Lower --ray-workers or the parallel sizes, or add nodes."
        )
    return workers or (most if kind == "GPU" else 1), kind


def answer(
    model: Any,
    options: Mapping[str, Any],
    task: Task,
    table: Table,
    missing: Sequence[range],
    address: str | None,
    workers: int | None,
) -> Generator[list[Answer], None, None]:
    """Ray starts a lost worker again, and gives its rows out again."""
    check_counts(ray_workers=workers)
    _, parallel, hosts, running = parse_options(options)
    if not isinstance(model, str | os.PathLike) or hosts.nnodes or parallel.mesh:
        raise ValueError(
            "On Ray, each worker loads the model on one node. Pass a Hub id or a folder, and "
            "parallel sizes in place of mesh or nnodes."
        )
    model = Path(model).absolute() if Path(model).exists() else model
    devices = math.prod(parallel.sizes)
    groups = math.ceil(2 * (running.max_num_seqs or 256) * parallel.sizes[0] / _GROUP_ROWS)

    def read(_: Any) -> Iterator[dict[str, list[bytes]]]:
        rows = rows_in(table, task.columns, missing)
        while group := list(itertools.islice(rows, _GROUP_ROWS)):
            yield {"rows": [pickle.dumps(group)]}

    with ray_cluster(address) as ray:
        workers, kind = _pool(ray.cluster_resources(), devices, workers)
        start = ray.data.from_items([0])
        context = start.context
        context.target_max_block_size = 1  # so that each group moves on by itself
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=_QUEUED_BYTES
        )
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        answered = start.map_batches(read, num_cpus=0, label_selector=here).map_batches(
            JobActor,
            fn_constructor_args=(model, options, task),
            compute=ray.data.ActorPoolStrategy(
                size=workers,
                max_concurrent_calls_per_actor=groups,
                max_tasks_in_flight_per_actor=groups + 1,
            ),
            **{"num_gpus": devices} if kind == "GPU" else {"num_cpus": 1},
        )
        try:
            for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
                yield [answer for group in batch["answers"] for answer in pickle.loads(group)]
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise OSError(f"A Ray worker failed: {cause}") from error
