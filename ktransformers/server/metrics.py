"""The Prometheus metrics of /metrics. A choice is one sequence: a request with `n` > 1 has several."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ktransformers.engine.engine import Engine

_WAITS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)  # seconds; a long prompt on a huge model takes minutes


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        disable_created_metrics()
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        self.responses = self._counter("responses", "HTTP responses.", "status")
        self.choices = self._counter("choices", "Finished sequences, by finish reason.", "reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts of completed requests.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.first_token = Histogram(
            "ktransformers_first_token_seconds",
            "Time to first token (TTFT), from the request's arrival.",
            buckets=_WAITS,
            registry=self.registry,
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"ktransformers_{name}", meaning, labels, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """The scheduler's metrics, which are read only when they are scraped."""
        stats = self._engine.stats()
        for name, meaning, value in (
            ("running", "Running sequences.", stats.running),
            ("waiting", "Waiting sequences.", stats.waiting),
            ("cache_used_tokens", "KV cache that running sequences hold.", stats.tokens_in_use),
            ("cache_kept_tokens", "KV cache that only the prefix cache holds.", stats.tokens_cached),
            ("cache_capacity_tokens", "The size of the KV cache.", self._engine.limits.total_tokens),
        ):
            yield GaugeMetricFamily(f"ktransformers_{name}", meaning, value)
        counts = stats.draft_counts
        for name, meaning, value in (
            ("preemptions", "Sequences preempted to free cache.", stats.preemptions),
            ("spec_decode_num_drafts", "Drafts that the model has verified.", counts.drafts),
            ("spec_decode_num_draft_tokens", "Tokens in those drafts.", counts.drafted),
            ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", counts.accepted),
        ):
            yield CounterMetricFamily(f"ktransformers_{name}", meaning, value)
