"""Timing a compiled program, and the device's ceilings."""

import collections
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_REPEATS = 3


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
    """On a GPU, the sum of the kernels' own times, which leaves out the gaps between launches."""
    if not on_gpu():
        return wall_clock(program, *inputs)
    from jax.experimental.mosaic.gpu.profiler import Cupti

    measure = Cupti(finalize=False).measure(program, aggregate=False, iterations=_REPEATS)
    runs = sorted(measure(*inputs)[1], key=lambda kernels: sum(ms for _, ms in kernels))
    by_kernel: dict[str, float] = collections.defaultdict(float)
    for name, milliseconds in runs[_REPEATS // 2]:
        by_kernel[name[:48]] += milliseconds / 1e3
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
