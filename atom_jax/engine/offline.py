"""Running a batch of requests to their end, under a progress bar."""

import bisect
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from atom_jax import scheduler
from atom_jax.engine import setup
from atom_jax.engine.core import Engine
from atom_jax.engine.request_state import RequestState
from atom_jax.outputs import RequestOutput, RequestOutputs
from atom_jax.progress import progress_bar

_REDRAW_SECONDS = 0.1

Step = Callable[[], list[RequestState]]  # `Engine.step`, or a caller's wrapper of it


def in_starting_order(engine: Engine, requests: Sequence[RequestState]) -> list[RequestState]:
    """A batch in the order in which to add it."""
    if not setup.reorders(engine.options):
        return list(requests)
    firsts = {each: each.sequences[0].request for each in requests}
    # If the adapters are more than the slots, as many as fit take their turn together.
    adapters = sorted({request.adapter_id for request in firsts.values()} - {0})
    turns = {number: index // engine.options.max_loras for index, number in enumerate(adapters)}

    def rank(each: RequestState) -> tuple[int, Any]:
        return turns.get(firsts[each].adapter_id, 0), scheduler.longest_first(firsts[each])

    return sorted(requests, key=rank)


def run_to_completion(
    engine: Engine, requests: list[RequestState], step: Step, use_tqdm: bool
) -> list[RequestOutput]:
    """The requests' results. However this call ends, none of them stays in the engine."""
    ordered, reorderable = in_starting_order(engine, requests), setup.reorders(engine.options)
    first = _num_for_first_step(engine, ordered)
    # Redraw while no prompt finishes, and show the mean rate, since they finish in bursts.
    style = {"unit": "prompt", "miniters": 0, "smoothing": 0}
    with progress_bar("Generating", len(requests), show=use_tqdm, **style) as bar:
        progress = _Progress(bar, requests, engine.executor.spec.backends["attention"])
        engine.executor.on_compile = progress.show_compiling
        try:
            engine.add(ordered[:first], reorderable=reorderable)
            if ordered[first:]:  # hashing their prompts overlaps the first step
                progress.show(step())
                engine.add(ordered[first:], reorderable=reorderable)
            for request in requests:
                while not request.finished:  # perhaps by another thread's steps
                    changed = step()
                    if use_tqdm:
                        progress.show(changed)
            progress.show(requests)
        except BaseException:
            engine.abort(requests)
            raise
        finally:
            engine.executor.on_compile = None
    with engine.lock:  # another thread's step may not be done with them
        return RequestOutputs(request.output() for request in requests)


def _num_for_first_step(engine: Engine, requests: list[RequestState]) -> int:
    """How many requests fill a GPU's step. A policy that ranks them must see them all."""
    spec = engine.executor.spec
    if not spec.fused or engine.policy is not scheduler.first_come:
        return len(requests)
    totals = list(itertools.accumulate(len(request.prompt.token_ids) for request in requests))
    return bisect.bisect_left(totals, spec.max_num_batched_tokens) + 1


class _Progress:
    """The finished prompts and the rate of tokens, on a bar."""

    def __init__(self, bar: tqdm, requests: list[RequestState], backend: str) -> None:
        self._bar, self._backend = bar, backend
        self._unfinished = set(requests)
        self._tokens: dict[RequestState, int] = {}
        self._started = self._shown_at = time.perf_counter()

    def show_compiling(self) -> None:
        self._bar.set_postfix_str("compiling")

    def show(self, changed: list[RequestState]) -> None:
        ours = [request for request in changed if request in self._unfinished]
        for request in ours:
            self._tokens[request] = sum(len(sequence.token_ids) for sequence in request.sequences)
        done = [request for request in ours if request.finished]
        self._unfinished.difference_update(done)
        now = time.perf_counter()
        if now - self._shown_at > _REDRAW_SECONDS or not self._unfinished:
            rate, self._shown_at = sum(self._tokens.values()) / (now - self._started), now
            self._bar.set_postfix_str(
                f"{rate:,.0f} tokens/s, {self._backend} attention", refresh=False
            )
        self._bar.update(len(done))
