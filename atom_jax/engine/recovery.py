"""Rebuilding an engine's KV pool and scheduler from its sequences.

Each sequence's tokens are the engine's record; all else can be made again from them. So an engine
survives a call that was interrupted anywhere, even after the pool was donated to a step. And an
idle one can lend its memory to another, or start afresh when its model has been edited.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from atom_jax.checks import check_choice
from atom_jax.engine.masks import GrammarMasks

if TYPE_CHECKING:
    from atom_jax.engine.core import Engine

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def track(engine: Engine) -> None:
    """Let `reclaim_idle_pools` find this engine, for as long as it lives."""
    _engines.add(engine)


def reclaim_idle_pools() -> None:
    """Have every engine with nothing to do give up its pool. It builds another when next used."""
    for engine in list(_engines):
        if engine.lock.acquire(blocking=False):
            try:
                if not engine.busy and not engine.executor.spans_hosts:
                    engine.executor.free()
            finally:
                engine.lock.release()


@contextlib.contextmanager
def transaction(engine: Engine) -> Iterator[None]:
    """A change to an engine. If it is cut short, the next one first rebuilds the engine's state."""
    with engine.executor.in_lockstep():
        make_ready(engine)
        engine.interrupted = True
        yield
        engine.interrupted = False


def is_ready(engine: Engine) -> bool:
    """Whether the engine has a pool, and a scheduler that can be trusted."""
    return bool(engine.executor.runners) and not engine.interrupted


def make_ready(engine: Engine) -> None:
    """Rebuild the pool and the scheduler if need be, and queue the unfinished sequences again."""
    with engine.lock:
        if is_ready(engine):
            return
        engine.interrupted = True
        engine.executor.allocate(make_room=reclaim_idle_pools)
        engine.scheduler.restart(engine.executor.scheduler_config(engine.policy))
        engine.in_flight, engine.masks = [], GrammarMasks(engine.executor.spec.config.vocab_size)
        for sequence in engine.outputs.roll_back():
            engine.scheduler.add(sequence.request, sequence.token_ids)
        engine.interrupted = False


def refresh(engine: Engine) -> None:
    """Make an engine ready for new requests. An idle one takes up any edit to its model's code."""
    with engine.lock:
        if not engine.busy:
            engine.executor.reload_model()
        make_ready(engine)


def wakes_the_pool(tags: Sequence[str] | None) -> bool:
    """Whether vLLM's `wake_up(tags)` asks for the pool. The weights never sleep."""
    for tag in tags or ():
        check_choice("A tag", tag, ("weights", "kv_cache"))
    return tags is None or "kv_cache" in tags
