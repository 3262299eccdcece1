"""`get_metrics`: an engine's totals, under vLLM's types and names."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from atom_jax.engine.request_state import RequestState
from atom_jax.outputs import SpeculationMetrics

if TYPE_CHECKING:
    from atom_jax.engine.core import Engine

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [float(f"{digit}e{power}") for power in range(7) for digit in (1, 2, 5)]
# Each histogram of times, and the field of `RequestMetrics` that it counts.
_TIMES = {
    "time_to_first_token_seconds": "time_to_first_token",
    "request_time_per_output_token_seconds": "time_per_token",
    "e2e_request_latency_seconds": "latency",
    "request_queue_time_seconds": "queued_time",
    "request_prefill_time_seconds": "prefill_time",
    "request_decode_time_seconds": "decode_time",
}
_LENGTHS = "request_prompt_tokens", "request_generation_tokens", "request_max_num_generation_tokens"


@dataclasses.dataclass
class Metric:
    """A name, such as `vllm:prompt_tokens`, and its labels."""

    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class Counter(Metric):
    """A total since the engine started."""

    value: int


@dataclasses.dataclass
class Vector(Metric):
    """A total for each place in a draft."""

    values: list[int]


@dataclasses.dataclass
class Gauge(Metric):
    """A value now."""

    value: float


@dataclasses.dataclass
class Histogram(Metric):
    """`buckets` has how many values were at most each bound, the last of which is `+Inf`."""

    count: int
    sum: float
    buckets: dict[str, int]


class _Tally:
    """A histogram that is being filled."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def histogram(self, name: str, labels: dict[str, str]) -> Histogram:
        bounds, counts = [*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts)
        buckets = dict(zip(bounds, counts, strict=True))
        return Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


class FinishedRequests:
    """The times, lengths and endings of the requests that an engine has finished."""

    def __init__(self) -> None:
        self.tallies = {name: _Tally(_SECONDS) for name in _TIMES}
        self.tallies |= {name: _Tally(_TOKENS) for name in _LENGTHS}
        self.reasons = dict.fromkeys(("stop", "length", "abort", "error"), 0)

    def add(self, request: RequestState) -> None:
        times, tallies = request.metrics(), self.tallies
        for name, field in _TIMES.items():
            if (seconds := getattr(times, field)) is not None:
                tallies[name].add(seconds)
        lengths = [len(sequence.token_ids) for sequence in request.sequences]
        tallies["request_prompt_tokens"].add(len(request.prompt.token_ids))
        tallies["request_max_num_generation_tokens"].add(max(lengths))
        for sequence in request.sequences:
            tallies["request_generation_tokens"].add(len(sequence.token_ids))
            self.reasons[str(sequence.finish_reason)] += 1


def snapshot(engine: "Engine", model_name: str) -> list[Metric]:
    """The engine's metrics now. Without its lock, they may be of two neighbouring steps."""
    states = [replica.state for replica in engine.scheduler.replicas]
    totals, finished = engine.outputs.totals, engine.outputs.finished
    free = sum(state.pool.available / state.pool.size for state in states) / len(states)
    gauges = {
        "num_requests_running": sum(state.num_running for state in states),
        "num_requests_waiting": sum(state.num_waiting for state in states),
        "kv_cache_usage_perc": 1 - free,
    }
    counters = {
        "prompt_tokens": totals["prompt"],
        "generation_tokens": totals["generated"],
        "prefix_cache_queries": totals["prompt"],
        "prefix_cache_hits": totals["cached"],
        "num_preemptions": totals["preempted"],
    }
    labels, found = {"model_name": model_name, "engine": "0"}, list[Metric]()
    if engine.options.speculative_config is not None:
        drafts = dataclasses.asdict(SpeculationMetrics.of(engine.outputs.drafts.copy()))
        by_place = list(drafts.pop("num_accepted_tokens_per_pos"))
        found.append(Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, by_place))
        counters |= {f"spec_decode_{name}": value for name, value in drafts.items()}
    found += [Gauge(f"vllm:{name}", labels, value) for name, value in gauges.items()]
    found += [Counter(f"vllm:{name}", labels, value) for name, value in counters.items()]
    for reason, count in finished.reasons.items():
        found.append(Counter("vllm:request_success", labels | {"finished_reason": reason}, count))
    return found + [each.histogram(f"vllm:{n}", labels) for n, each in finished.tallies.items()]
