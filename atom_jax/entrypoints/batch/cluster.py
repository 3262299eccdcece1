"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from atom_jax.checks import import_extra

# Ray's processes then bind to loopback, as they do by default on macOS and Windows.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def ray_cluster(address: str | None = None) -> Iterator[ModuleType]:
    """Connect to Ray for the length of a `with` block, and yield the `ray` module.

    The cluster is the one that this process has joined, or the one at `address` or `RAY_ADDRESS`.
    Failing those it is a new one, which listens only on loopback and contacts no other host.
    """
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        _start_local(ray)
    else:
        ray.init(address, logging_level=logging.WARNING)
    try:
        yield ray
    finally:
        ray.shutdown()


def _start_local(ray: ModuleType) -> None:
    """Ray has no options for these. If it renames what is patched, this raises before it starts."""
    with (
        mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        # This process read the variable when it imported Ray.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With no dashboard, the API server's one job is usage statistics. It asks the clouds'
        # metadata services where it runs, even when statistics are off.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # on finding one, Ray asks Google's metadata service about it
            logging_level=logging.WARNING,
        )
