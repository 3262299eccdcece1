"""Settings of JAX's GPU allocator, and of Python's garbage collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

_RARELY = 10_000, 10, 100  # the first is above what a step of streamed results allocates
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_OUR_FRACTION = "0.9600"  # spelt so that it is known as ours, also in a process that inherits it


def take_over_memory_management() -> None:
    """Let JAX grow on demand to nearly the whole GPU. It reads this when its backend starts."""
    if not any(name in os.environ for name in (_PREALLOCATE, _FRACTION, _DEPRECATED_FRACTION)):
        os.environ[_PREALLOCATE] = "false"
        os.environ[_FRACTION] = _OUR_FRACTION
    yield_memory_fraction()


def yield_memory_fraction() -> None:
    """JAX refuses a fraction under both its names, so ours gives way to one that was set later."""
    if os.environ.get(_DEPRECATED_FRACTION) and os.environ.get(_FRACTION) == _OUR_FRACTION:
        del os.environ[_FRACTION]


@contextlib.contextmanager
def quick_garbage_collection() -> Iterator[None]:
    """Make collections rare, full ones above all. One pass over the objects of JAX and transformers
    takes as long as dozens of steps, and the device would wait for it."""
    before = gc.get_threshold()
    if before == _RARELY or not before[0]:  # another thread's call restores it; or it is off
        yield
        return
    try:
        gc.set_threshold(*_RARELY)
        yield
    finally:
        gc.set_threshold(*before)
