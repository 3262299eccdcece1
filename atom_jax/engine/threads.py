"""Preparing a request on another thread, so that it holds up neither the engine nor the others."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from atom_jax.text.grammar.trial import caller_left

T = TypeVar("T")

# Started as needed. asyncio's own pool has so few that some slow grammars would take them all.
_threads = concurrent.futures.ThreadPoolExecutor(1024, "atom_jax-prepare")


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`. Cancelling it also drops the grammar that `work` is compiling."""
    context, left = contextvars.copy_context(), threading.Event()
    context.run(caller_left.set, left)
    try:
        return await asyncio.wrap_future(_threads.submit(context.run, work, *arguments))
    finally:
        left.set()
