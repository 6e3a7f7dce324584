"""Prometheus metrics. Every label's values come from the server, never from a request."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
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

from rewardserve.api.monitoring.score_metrics import ScoreMetrics, with_raw_series_derived
from rewardserve.data.sample import Sample
from rewardserve.engine.protocol import EngineStatus
from rewardserve.rewards.protocol import ItemScore, Reward, ScoreBatch, outcome_of

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_TOKENS = tuple(4**power for power in range(9))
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
        self._folder = folder
        self._registry = CollectorRegistry()
        self._process = ProcessCollector(pid=lambda: engine_pid or "self", registry=None)
        disable_created_metrics()
        counter = partial(self._series, Counter)
        histogram = partial(self._series, Histogram)

        self._requests = counter("requests", "Requests answered.", ["route", "status"])
        self._seconds = histogram("request_seconds", "Time to answer a request.", ["route"], buckets=_SECONDS)
        self._scores = ScoreMetrics(self._series)
        self._items = counter("items", "Items in answered requests, by outcome.", ["model", "outcome"])
        self._route_items = counter("route_items", "A route reward's items.", ["model", "route", "outcome"])
        self._recorded = counter("recorded", "Rollouts for --record, written or dropped.", ["outcome"])
        self._errors = counter("errors", "Requests that failed, by the error's type.", ["type"])
        self._stages = histogram(
            "stage_seconds", "A request's time before its model ran.", ["model", "stage"], buckets=_SECONDS
        )
        self._input_tokens = counter("input_tokens", "Tokens of the items scored.", ["model"])
        self._computed_tokens = counter("computed_tokens", "Tokens that ran through the backbone.", ["model"])
        self._batch_tokens = histogram("batch_tokens", "Tokens in a batch.", ["backbone"], buckets=_TOKENS)
        self._batch_seconds = histogram("batch_seconds", "Time that a batch took.", ["backbone"], buckets=_SECONDS)

    def as_text(self, backbones: Mapping[str, EngineStatus], rewards: Iterable[Reward]) -> bytes:
        self._scores.publish()
        info = GaugeMetricFamily("rewardserve_reward_info", "What is served.", labels=["model", "kind", "fingerprint"])
        for reward in rewards:
            info.add_metric([reward.name, reward.kind, reward.fingerprint], 1)
        families = [*self._process.collect(), *with_raw_series_derived(self._counted()), info]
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
        files = []
        for file in self._folder.glob("*.db"):
            with suppress(FileNotFoundError):  # A dead front's recent sums are deleted.
                if file.stat().st_size:
                    files.append(str(file))
        return list(MultiProcessCollector.merge(files))

    def _series(self, kind: Any, *definition: Any, **options: Any) -> Callable[..., Any]:
        """Gives a metric's series by its labels' values. The library's own look-up is slower than the update."""
        metric = kind(*definition, namespace="rewardserve", registry=self._registry, **options)
        return cache(metric.labels)

    def request(self, route: str, status: int, seconds: float, error: str | None) -> None:
        if error:
            self._errors(error).inc()
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def scored(self, model: str, samples: Sequence[Sample], results: ScoreBatch) -> None:
        """Tokens are counted under the model that ran them, and not again under a combination."""
        for part in results.parts:
            self.scored(part.name, [samples[row] for row in part.rows], part.scores)
        if not results.parts:
            self._input_tokens(model).inc(results.input_tokens)
            self._computed_tokens(model).inc(results.computed_tokens)
        for stage, seconds in results.seconds.items():
            self._stages(model, stage).observe(seconds)
        for item in results.items:
            self._items(model, outcome_of(item)).inc()
        self._scores.add(model, samples, results.items)
        for route, item in zip(results.routes, results.items, strict=False):
            if route is not None:
                self._route_items(model, route, outcome_of(item)).inc()
                if isinstance(item, ItemScore):
                    self._scores.add_scores(model, route, [item.value])

    def recorded(self, outcome: str, rollouts: int) -> None:
        self._recorded(outcome).inc(rollouts)

    def batch(self, backbone: str, tokens: int, seconds: float) -> None:
        self._batch_tokens(backbone).observe(tokens)
        self._batch_seconds(backbone).observe(seconds)


def exposition(families: Iterable[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
