"""The engine's metrics for Prometheus, under vLLM's names so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from atom_jax.engine import metrics
from atom_jax.engine.core import Engine

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 2) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_TYPES = {metrics.Gauge: "gauge", metrics.Histogram: "histogram"}


def _add_samples(family: Metric, metric: metrics.Metric) -> None:
    name, labels = metric.name, metric.labels
    match metric:
        case metrics.Gauge():
            family.add_sample(name, labels, metric.value)
        case metrics.Counter():
            family.add_sample(f"{name}_total", labels, metric.value)
        case metrics.Vector():
            for position, value in enumerate(metric.values):
                family.add_sample(f"{name}_total", labels | {"position": str(position)}, value)
        case metrics.Histogram():
            for bound, count in metric.buckets.items():
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{name}_count", labels, metric.count)
            family.add_sample(f"{name}_sum", labels, metric.sum)


class Metrics(Collector):
    """Collects the engine's metrics. A scrape takes no lock, so it never waits for a step."""

    def __init__(self, engine: Engine, model: str) -> None:
        self.registry, self._engine, self._model = CollectorRegistry(), engine, model
        ProcessCollector(registry=self.registry)
        reports = not engine.options.disable_log_stats
        if reports:
            self.registry.register(self)
        self.inter_token_latency = Histogram(
            "vllm:inter_token_latency_seconds",
            "Between two results of a streamed request.",
            ["model_name", "engine"],
            registry=self.registry if reports else None,
            buckets=_SECONDS,
        ).labels(model, "0")

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for metric in metrics.snapshot(self._engine, self._model):
            name, kind = metric.name, _TYPES.get(type(metric), "counter")
            text = name.removeprefix("vllm:").replace("_", " ")
            _add_samples(families.setdefault(name, Metric(name, text, kind)), metric)
        yield from families.values()
