"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sparse_kv.engine.engine import Engine
from sparse_kv.server.generation import Generation

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800)


class Metrics:
    """The engine's present state, and totals over the requests that have ended."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        for name, meaning, read in (
            ("requests_running", "Requests in the engine's batch.", lambda: len(engine.scheduler.running)),
            ("requests_waiting", "Requests in the engine's queue.", lambda: len(engine.scheduler.waiting)),
            ("cache_capacity_tokens", "Tokens that the cache can hold.", lambda: engine.plan.host_tokens),
            ("cache_bytes", "Memory that the cache uses.", engine.cache_bytes),
            ("disk_bytes", "Size of the saved prefixes.", engine.disk_bytes),
        ):
            Gauge(f"sparse_kv_{name}", meaning, registry=registry).set_function(read)
        self._requests = Counter("sparse_kv_requests", "Requests, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("sparse_kv_tokens", "Tokens cached, read and generated.", ["kind"], registry=registry)
        self._first_token, self._next_token = (
            Histogram(f"sparse_kv_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                ("time_to_first_token", "Time from joining the queue to the first token."),
                ("time_per_output_token", "A request's mean time between tokens."),
            )
        )

    def record(self, generation: Generation) -> None:
        self._requests.labels(generation.outcome).inc()
        self._tokens.labels("cached").inc(generation.cached_tokens)
        self._tokens.labels("read").inc(generation.read_tokens)
        self._tokens.labels("generated").inc(generation.output_tokens)
        if generation.output_tokens:
            self._first_token.observe(generation.read_at - generation.queued_at)
        if generation.output_tokens > 1:
            self._next_token.observe((generation.updated_at - generation.read_at) / (generation.output_tokens - 1))
