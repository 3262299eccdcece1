"""What happened in a run, simulated or real, and the bookkeeping that finds it out."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from atom_jax import display
from atom_jax.requests import Request
from atom_jax.research import run_plots
from atom_jax.scheduler import Events, Plan, State

_PERCENTILES = 50, 90, 99
_LATENCIES = {
    "queue": "Wait for admission",
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "e2e": "Whole request",
}
_STEP_COLUMNS = (
    "time steps decodes prefill_tokens running waiting preempted used_tokens cached_tokens"
)


@dataclasses.dataclass(slots=True)
class _RequestRow:
    """A row of `Run.requests`. A moment that never came is NaN."""

    id: int
    priority: int
    prompt_tokens: int
    arrival: float
    admitted: float = math.nan
    first_token: float = math.nan
    finished: float = math.nan
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    aborted: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What happened in a simulated or recorded run.

    `requests` and `steps` are NumPy record arrays, which `pandas.DataFrame` takes.
    """

    requests: np.recarray
    steps: np.recarray
    kv_cache_tokens: int | None  # the pool's size; `None` for one without limit
    refused: Mapping[int, str]  # the reason, by place in the trace

    @property
    def seconds(self) -> float:
        """The run's length, from the first arrival to the last thing that happened."""
        requests = self.requests
        moments = np.concatenate(
            [requests.arrival, requests.first_token, requests.finished, self.steps.time]
        )
        return float(np.nanmax(moments) - np.nanmin(moments)) if len(moments) else 0.0

    @property
    def tokens_per_second(self) -> float:
        """Generated tokens a second."""
        return int(self.requests.output_tokens.sum()) / (self.seconds or math.nan)

    @property
    def preemptions(self) -> int:
        """How many times a sequence was preempted."""
        return int(self.steps.preempted.sum())

    @property
    def prefix_hit_rate(self) -> float:
        """The share of prompt tokens that were cached when their request was first admitted."""
        requests = self.requests[~np.isnan(self.requests.admitted)]
        return int(requests.cached_tokens.sum()) / max(int(requests.prompt_tokens.sum()), 1)

    def latencies(self, kind: str) -> Float[np.ndarray, " requests"]:
        """Each request's "queue", "ttft", "tpot" or "e2e" time in seconds; NaN if it has none."""
        if kind not in _LATENCIES:
            raise ValueError(f"There is no latency {kind!r}. Choose from {', '.join(_LATENCIES)}.")
        requests = self.requests
        finished = np.where(requests.aborted, np.nan, requests.finished)
        if kind == "tpot":
            gaps = np.where(requests.output_tokens > 1, requests.output_tokens - 1, np.nan)
            return (finished - requests.first_token) / gaps
        ends = {"queue": requests.admitted, "ttft": requests.first_token, "e2e": finished}
        return ends[kind] - requests.arrival

    def percentile(self, kind: str, percent: float) -> float:
        """A percentile of `latencies(kind)`, as in `run.percentile("ttft", 99)`."""
        known = (values := self.latencies(kind))[~np.isnan(values)]
        return float(np.percentile(known, percent)) if len(known) else math.nan

    def summary(self) -> dict[str, float]:
        """The run's figures as a flat dict, so that several make a table."""
        names = "seconds", "tokens_per_second", "preemptions", "prefix_hit_rate"
        return (
            {"requests": len(self.requests), "refused": len(self.refused)}
            | {name: getattr(self, name) for name in names}
            | {f"{k}_p{p}": self.percentile(k, p) for k in _LATENCIES for p in _PERCENTILES}
        )

    def plot_timeline(self, ax: Any = None) -> Any:
        """A line for each request: waiting, prefill and decoding. Returns the Matplotlib axes."""
        return run_plots.timeline(self.requests, ax)

    def plot_kv(self, ax: Any = None) -> Any:
        """The pool's tokens in use and cached, over time. Returns the Matplotlib axes."""
        return run_plots.occupancy(self.steps, self.kv_cache_tokens, ax)

    def _report(self) -> tuple[str, list[str], list[list[str]]]:
        refused = f" and {len(self.refused):,} refused" * bool(self.refused)
        caption = (
            f"{len(self.requests):,} requests{refused} in {self.seconds:,.2f} s: "
            f"{self.tokens_per_second:,.0f} output tokens/s, {self.preemptions:,} preemptions, "
            f"{self.prefix_hit_rate:.1%} prefix hits"
        )
        rows = [
            [name, *(f"{self.percentile(kind, p) * 1e3:,.1f}" for p in _PERCENTILES)]
            for kind, name in _LATENCIES.items()
        ]
        return caption, ["Milliseconds", *(f"p{p}" for p in _PERCENTILES)], rows

    def __repr__(self) -> str:
        caption, header, rows = self._report()
        return f"{caption}\n{display.text_table(header, rows, 1)}"

    def _repr_html_(self) -> str:
        return display.table(*self._report())


class Tally:
    """Builds a `Run` from a scheduler's transitions. Requests that came earlier are left out."""

    def __init__(self) -> None:
        self._requests: dict[int, _RequestRow] = {}
        self._steps: list[tuple[float, ...]] = []
        self._generated: collections.Counter[int] = collections.Counter()
        self._silent: set[int] = set()  # admitted, and without a token yet

    def arrive(self, request: Request, now: float, name: int) -> None:
        """Note a request, once: an engine that rebuilds its pool queues its requests again."""
        self._requests.setdefault(
            request.id, _RequestRow(name, request.priority, len(request.prompt), now)
        )

    def plan(self, after: State, plan: Plan, now: float) -> None:
        for admission in plan.admitted:
            row = self._requests.get(admission.request.id)
            if row and math.isnan(row.admitted):
                row.admitted, row.cached_tokens = now, admission.num_cached_tokens
                self._silent.add(admission.request.id)
        for row in filter(None, map(self._requests.get, plan.preempted)):
            row.preemptions += 1
        prefill = sum(len(chunk.tokens) for chunk in plan.chunks)
        self._note(after, now, plan.steps, plan.num_decodes, prefill, len(plan.preempted))

    def fast_forward(self, after: State, steps: int, now: float) -> None:
        """Note that many uneventful steps, the last of which began at `now`."""
        lengths = after.lengths
        running = lengths.request_id[lengths.ticket > 0].tolist()
        self._generated.update(dict.fromkeys(running, steps))
        self._note(after, now, steps, len(running), 0, 0)

    def rest(self, idle: State, now: float) -> None:
        """A row of no steps, so that the pool is seen to empty."""
        if self._steps:
            self._note(idle, now, 0, 0, 0, 0)

    def _note(
        self, state: State, now: float, steps: int, decodes: int, prefill: int, preempted: int
    ) -> None:
        pool, config = state.pool, state.config
        pages = pool.size - pool.available, pool.evictable
        tokens = (count * config.page_size // len(config.windows) for count in pages)
        queues = state.num_running, state.num_waiting
        self._steps.append((now, steps, decodes, prefill, *queues, preempted, *tokens))

    def commit(self, events: Events, now: float) -> None:
        for number, tokens in zip(events.request_ids, events.tokens, strict=True):
            self._generated[number] += len(tokens)
        for number in self._silent.intersection(events.request_ids) if self._silent else ():
            self._silent.remove(number)
            self._requests[number].first_token = now
        for number, reason in events.finished.items():
            self._silent.discard(number)
            if row := self._requests.get(number):
                row.finished, row.aborted = now, reason in ("abort", "error")

    def run(self, kv_cache_tokens: int | None, refused: Mapping[int, str]) -> Run:
        for number, row in self._requests.items():
            row.output_tokens = self._generated[number]
        columns = [(field.name, field.type) for field in dataclasses.fields(_RequestRow)]
        requests = [
            tuple(getattr(row, name) for name, _ in columns) for row in self._requests.values()
        ]
        steps = [(name, float if name == "time" else int) for name in _STEP_COLUMNS.split()]
        tables = _records(sorted(requests), columns), _records(self._steps, steps)
        return Run(*tables, kv_cache_tokens, refused)


def _records(rows: Sequence[tuple[Any, ...]], columns: Any) -> np.recarray:
    return np.array(rows, np.dtype(columns)).view(np.recarray)
