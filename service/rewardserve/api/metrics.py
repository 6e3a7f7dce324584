"""Prometheus metrics. Every label's values come from the server, never from a request."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
    values,
)
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from rewardserve.engine.protocol import EngineStatus
from rewardserve.errors import ItemError
from rewardserve.rewards.protocol import Score, Scores

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_TOKENS = tuple(4**power for power in range(9))
# Wide enough for raw logits, and fine enough between 0 and 1 for probabilities.
# Before 0.27, prometheus-client leaves out the sum of a histogram that has negative buckets.
_SCORES = (-32, -16, -8, -4, -2, -1, -0.5, 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, 2, 4, 8, 16, 32)
_ENGINE_FACTS = {
    "alive": "0 if its worker is dead or stuck.",
    "queued_tokens": "Tokens of the requests that wait or run.",
    "queue_tokens": "The most tokens that may wait.",
    "cached_tokens": "Tokens in the prefix cache.",
    "cache_tokens": "The most tokens that the prefix cache keeps.",
    "device_memory_bytes": "What the engine's process holds on its GPUs, or on a CPU its resident memory.",
}


class Metrics:
    def __init__(self, folder: Path | None = None, engine_pid: int | None = None) -> None:
        """With a `folder`, each process counts in files there, and a scrape sums them. A dead one's counts stay."""
        if folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
            pid = os.getpid()  # The library would ask the kernel at each update.
            values.ValueClass = values.MultiProcessValue(lambda: pid)
        self._folder, self._registry = folder, CollectorRegistry()
        self._process = ProcessCollector(pid=lambda: engine_pid or "self", registry=None)
        disable_created_metrics()
        counter, histogram = partial(self._series, Counter), partial(self._series, Histogram)

        self._requests = counter("requests", "Requests answered.", ["route", "status"])
        self._seconds = histogram("request_seconds", "Time to answer a request.", ["route"], buckets=_SECONDS)
        self._scores = histogram("score", "Scores that a reward gave.", ["model"], buckets=_SCORES)
        self._items = counter("items", "Items in answered requests, by outcome.", ["model", "outcome"])
        self._route_items = counter("route_items", "A route reward's items.", ["model", "route", "outcome"])
        self._route_scores = histogram("route_score", "A route reward's scores.", ["model", "route"], buckets=_SCORES)
        self._errors = counter("errors", "Requests that failed, by the error's type.", ["type"])
        self._stages = histogram(
            "stage_seconds", "A request's time before its model ran.", ["model", "stage"], buckets=_SECONDS
        )
        self._input_tokens = counter("input_tokens", "Tokens of the items scored.", ["model"])
        self._computed_tokens = counter("computed_tokens", "Tokens that ran through the backbone.", ["model"])
        self._batch_tokens = histogram("batch_tokens", "Tokens in a batch.", ["backbone"], buckets=_TOKENS)
        self._batch_seconds = histogram("batch_seconds", "Time that a batch took.", ["backbone"], buckets=_SECONDS)

    def as_text(self, backbones: Mapping[str, EngineStatus]) -> bytes:
        families = [*self._process.collect(), *self._counted()]
        for fact, meaning in _ENGINE_FACTS.items():
            gauge = GaugeMetricFamily(f"rewardserve_{fact}", meaning, labels=["backbone"])
            for name, status in backbones.items():
                gauge.add_metric([name], float(getattr(status, fact)))
            families.append(gauge)
        return exposition(families)

    def _counted(self) -> Iterable[Metric]:
        if not self._folder:
            return self._registry.collect()
        # A file is empty for a moment when it is made, and the library cannot read it then.
        files = [str(file) for file in self._folder.glob("*.db") if file.stat().st_size]
        return list(MultiProcessCollector.merge(files))

    def _series(self, kind: Any, *definition: Any, **options: Any) -> Callable[..., Any]:
        """Gives a metric's series by its labels' values. The library's own look-up is slower than the update."""
        return cache(kind(*definition, namespace="rewardserve", registry=self._registry, **options).labels)

    def request(self, route: str, status: int, seconds: float, error: str | None) -> None:
        if error:
            self._errors(error).inc()
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def scored(self, model: str, results: Scores) -> None:
        """Tokens are counted under the model that ran them, and not again under a combination."""
        for name, part in results.parts:
            self.scored(name, part)
        if not results.parts:
            self._input_tokens(model).inc(results.input_tokens)
            self._computed_tokens(model).inc(results.computed_tokens)
        for stage, seconds in results.seconds.items():
            self._stages(model, stage).observe(seconds)
        for item in results.items:
            self._items(model, _outcome(item)).inc()
            if isinstance(item, Score):
                self._scores(model).observe(item.value)
        for route, item in zip(results.routes, results.items, strict=False):
            if route is not None:
                self._route_items(model, route, _outcome(item)).inc()
                if isinstance(item, Score):
                    self._route_scores(model, route).observe(item.value)

    def batch(self, backbone: str, tokens: int, seconds: float) -> None:
        self._batch_tokens(backbone).observe(tokens)
        self._batch_seconds(backbone).observe(seconds)


def _outcome(item: Score | ItemError) -> str:
    if isinstance(item, ItemError):
        return item.type
    return item.flag or ("truncated" if item.truncated else "scored")


def exposition(families: Iterable[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
