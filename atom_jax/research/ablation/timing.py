"""Timing a compiled program, and the device's ceilings."""

import collections
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_REPEATS = 3
# A program that writes to a cache first copies all of it here. An engine donates it instead.
_NOT_KERNELS = "Memcpy", "Memset"


class Timing(NamedTuple):
    seconds: float
    by_kernel: dict[str, float]  # empty where the wall clock was used


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


def summary(name: str, readings: list[float]) -> dict[str, Any]:
    """A row's figure, which is the median, and the readings behind it."""
    rounded = [round(reading, 2) for reading in readings]
    return {name: round(statistics.median(readings), 2), "readings": rounded}


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def wall_clock(program: Any, *inputs: Any) -> Timing:
    jax.block_until_ready(program(*inputs))
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(program(*inputs))
        seconds.append(time.perf_counter() - started)
    return Timing(statistics.median(seconds), {})


def device_clock(program: Any, *inputs: Any) -> Timing:
    """On a GPU, the time for which kernels run, which leaves out the gaps between launches."""
    if not on_gpu():
        return wall_clock(program, *inputs)
    jax.block_until_ready(program(*inputs))
    profile = profile_of(lambda: [program(*inputs) for _ in range(_REPEATS)], with_host=False)
    return kernel_times(profile, _REPEATS)


def profile_of(work: Callable[[], Any], *, with_host: bool) -> jax.profiler.ProfileData:
    """A trace of `work`, until its results are ready. A CPU's ops are among the host's events."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    if not with_host:
        options.host_tracer_level = 0
    options.enable_hlo_proto = False  # or the file would hold every program of the process
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        (file,) = Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_file(str(file))


def kernel_times(profile: jax.profiler.ProfileData, runs: int) -> Timing:
    """The mean time of a profile's runs on the GPU.

    A Mosaic kernel may be launched early, and then waits for the one before. So each kernel counts
    only from the end of those that started before it.
    """
    kernels = sorted(
        (event.start_ns, event.end_ns, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if not event.name.startswith(_NOT_KERNELS)
    )
    if not kernels:
        raise RuntimeError(
            "The profiler saw no GPU kernel. Install CUPTI, and stop any other profiler."
        )
    by_kernel: dict[str, float] = collections.defaultdict(float)
    counted_until = kernels[0][0]
    for start, end, name in kernels:
        own_ns = max(end - max(start, counted_until), 0)
        by_kernel[name[:48]] += own_ns / 1e9 / runs
        counted_until = max(counted_until, end)
    return Timing(sum(by_kernel.values()), by_kernel)


def random_array(seed: int, shape: tuple[int, ...], size: float = 1.0) -> jax.Array:
    """Uniform bfloat16 with a standard deviation of `size`. Zeros would run faster than data."""
    limit = size * 3**0.5
    return jax.random.uniform(jax.random.key(seed), shape, jnp.bfloat16, -limit, limit)


def measure_ceilings() -> Ceilings:
    """Reading a large array, and multiplying two large matrices."""
    side = 8192 if on_gpu() else 256
    square = random_array(0, (side, side))
    tall = jnp.tile(square, (16, 1))
    read = device_clock(jax.jit(lambda x: x.reshape(side * 2, -1).max(1)), tall)
    multiply = device_clock(jax.jit(lambda x: x @ x.T), square)
    return Ceilings(tall.nbytes / read.seconds, 2 * side**3 / multiply.seconds)
