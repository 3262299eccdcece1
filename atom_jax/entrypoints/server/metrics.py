"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from atom_jax.engine.background import EngineThread
from atom_jax.outputs import RequestOutput, SpeculationMetrics

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics(Collector):
    """The scheduler's state never changes in place, so a scrape reads it without a lock."""

    def __init__(self, thread: EngineThread, model: str) -> None:
        self.registry, self._engine, self._model = CollectorRegistry(), thread.engine, model
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def seconds(name: str, text: str) -> Histogram:
            full, labels = f"vllm:{name}_seconds", ["model_name"]
            return Histogram(full, text, labels, registry=self.registry, buckets=_SECONDS).labels(
                model
            )

        self._first = seconds("time_to_first_token", "From a request's arrival.")
        self._each = seconds("request_time_per_output_token", "A request's mean, after the first.")
        self._whole = seconds("e2e_request_latency", "From a request's arrival to its end.")
        labels = ["model_name", "finished_reason"]
        self._ended = Counter(
            "vllm:request_success", "Samples ended.", labels, registry=self.registry
        )
        thread.on_first_token, thread.on_finish = self._on_first_token, self._on_finish

    def _on_first_token(self, output: RequestOutput) -> None:
        if output.metrics.time_to_first_token is not None:
            self._first.observe(output.metrics.time_to_first_token)

    def _on_finish(self, output: RequestOutput) -> None:
        if output.metrics.time_per_token is not None:
            self._each.observe(output.metrics.time_per_token)
        self._whole.observe(output.metrics.latency or 0)
        for sample in output.outputs:
            self._ended.labels(self._model, sample.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        states = [replica.state for replica in self._engine.scheduler.replicas]
        totals = self._engine.outputs.totals
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        running, waiting = sum(s.num_running for s in states), sum(s.num_waiting for s in states)
        used = 1 - sum(state.pool.available / state.pool.size for state in states) / len(states)
        for kind, name, text, value in [
            (gauge, "num_requests_running", "Samples that hold pages.", running),
            (gauge, "num_requests_waiting", "Samples in the queue.", waiting),
            (gauge, "kv_cache_usage_perc", "Share of the pages in use, from 0 to 1.", used),
            (counter, "prompt_tokens", "Prompt tokens admitted.", totals["prompt"]),
            (counter, "generation_tokens", "Tokens generated.", totals["generated"]),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", totals["prompt"]),
            (counter, "prefix_cache_hits", "Prompt tokens found.", totals["cached"]),
            (counter, "num_preemptions", "Samples put back in the queue.", totals["preempted"]),
        ]:
            family = kind(f"vllm:{name}", text, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        if self._engine.options.speculative_config is not None:
            yield from self._speculation()

    def _speculation(self) -> Iterator[Metric]:
        drafts = SpeculationMetrics.of(self._engine.outputs.drafts.copy())
        for name, text, value in [
            ("num_drafts", "Times that a sample had drafts verified.", drafts.num_drafts),
            ("num_draft_tokens", "Draft tokens verified.", drafts.num_draft_tokens),
            ("num_accepted_tokens", "Draft tokens accepted.", drafts.num_accepted_tokens),
        ]:
            family = CounterMetricFamily(f"vllm:spec_decode_{name}", text, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        name, text = (
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted, by place in a draft.",
        )
        family = CounterMetricFamily(name, text, labels=["model_name", "position"])
        for position, value in enumerate(drafts.num_accepted_tokens_per_pos):
            family.add_metric([self._model, str(position)], value)
        yield family
