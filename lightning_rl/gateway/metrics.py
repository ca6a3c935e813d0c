"""The figures at /metrics. Counters begin again with the gateway, and gauges are read from the store."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from lightning_rl.gateway.engines import Engines
from lightning_rl.records import Call
from lightning_rl.store import Store

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """One gateway's registry, and the collector of its gauges."""

    def __init__(self, store: Store, engines: Engines) -> None:
        self._store, self._engines, self._registry = store, engines, CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "lightning_rl", "registry": self._registry}
        self._calls = Counter("calls", "Recorded requests, as trainable or by the reason why not", ["outcome"], **ours)
        self._seconds = Histogram("call_seconds", "From a request to the end of its reply", buckets=_SECONDS, **ours)
        self.rewards = Counter("rewards", "Rewards that were posted and stored", **ours)
        self._registry.register(self)

    def observe(self, call: Call) -> None:
        self._calls.labels(call.skipped or "trainable").inc()
        self._seconds.observe(call.ended - call.started)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        store = self._store
        serving, step = store.state.serving, dict[str, Any](store.state.steps.latest() or {})
        gauges = {
            "calls_in_flight": (self._engines.in_flight, "Calls at the engines"),
            "engines_ready": (len(serving.replicas), "Replicas that can answer"),
            "served_version": (serving.version, "The version that new episodes get"),
            "candidate_version": (serving.candidate, "The version on trial"),
            "episodes_due": (store.count_awaiting_step(), "Awaiting a step"),
            "learning_failures": (store.state.learning_failures, "Times that learning failed and began again"),
            "steps": (step.get("step", 0), "Finished steps"),
            "step_timestamp_seconds": (step.get("time"), "When the last step finished"),
            "step_reward": (step.get("reward"), "Mean reward in the last step"),
            "logprob_gap": (step.get("logprob_gap"), "Between engine and learner, in the last step"),
        }
        for name, (value, meaning) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"lightning_rl_{name}", meaning, value)

    def text(self) -> bytes:
        return generate_latest(self._registry)
