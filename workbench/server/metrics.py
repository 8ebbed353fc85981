"""What /metrics reports."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from workbench.engine.loop import Engine
from workbench.runtime.run import Run

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch"),
    "waiting": ("sequences_waiting", "Sequences waiting for a place in it"),
    "pages_held": ("kv_pages_held", "KV pages that live sequences hold"),
    "pages_allocated": ("kv_pages_allocated", "KV pages in the pool"),
    "pages_limit": ("kv_pages_limit", "KV pages that the pool may grow to"),
}
_COUNTERS = {
    "preemptions": "Sequences that gave up their pages",
    "tokens_computed": "Tokens that went through the decoder",
    "visuals_encoded": "Pictures and videos that went through the vision tower",
}


class Metrics:
    """Each server has a registry of its own, so that several can live in one process."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineStats(engine))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"workbench_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"workbench_{name}_seconds", text, labels, registry=registry, buckets=_SECONDS)

        self.in_flight = Gauge("workbench_requests_in_flight", "Requests being served", registry=registry)
        self.requests = counter("requests", "Completion requests by status; 499 is a hang-up", "status")
        self._choices = counter("choices", "Choices, by how they ended", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that the prefix cache supplied")
        self._answer_tokens = counter("generation_tokens", "Answer tokens")
        self._latency = seconds("request", "From a request's arrival to its last token")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token")
        self._stages = seconds("stage", "The stages of a request's first choice", "stage")

    def answered(self, runs: Sequence[Run], submitted_after: float, ended_after: float) -> None:
        """Times are in seconds from the request's arrival."""
        for run in runs:
            self._prompt_tokens.inc(len(run.prompt))
            self._cached_tokens.inc(run.completions[0].num_cached_tokens)
            for done in run.completions:
                self._choices.labels(done.finish_reason).inc()
                self._answer_tokens.inc(len(done.tokens))
        first = runs[0].completions[0]
        if first.finish_reason == "abort":
            return
        stages = {"prepare": submitted_after, **first.timings}
        for stage, spent in stages.items():
            self._stages.labels(stage).observe(spent)
        self._first_token.observe(sum(stages.values()) - stages["decode"])
        self._latency.observe(ended_after)


class _EngineStats(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"workbench_{name}", text, getattr(stats, field))
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"workbench_{name}", text, getattr(stats, name))
