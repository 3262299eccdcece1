"""Engine options that suit a single job."""

from collections.abc import Mapping
from typing import Any

import jax


def for_one_job(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, made eager on a CPU. A GPU's programs compile side by side at start-up."""
    # Several hosts must join before JAX starts, so they cannot ask it.
    undecided = all(options.get(name) is None for name in ("enforce_eager", "level", "nnodes"))
    eager = undecided and jax.default_backend() == "cpu"
    return {**options, "enforce_eager": True} if eager else dict(options)
