"""The metrics that show what a reward favours. Each process counts raw series, and a scrape derives these."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from rewardserve.api.monitoring.buckets import Buckets, cumulative
from rewardserve.api.monitoring.correlation import RunningSums, Sums
from rewardserve.data.sample import Sample, prompt_key
from rewardserve.errors import ItemError
from rewardserve.rewards.protocol import ItemScore

_CHARACTERS = tuple(2**power for power in range(4, 19))
_PUBLISH_SECONDS = 0.5


class ScoreMetrics:
    def __init__(self, series: Callable[..., Any]) -> None:
        """`series` defines a metric, and gives the function that finds its series by their labels."""
        self._counts = series(Counter, "raw_counts", "", ["model", "route", "edge"])
        self._totals = series(Gauge, "raw_totals", "", ["model", "route"], multiprocess_mode="sum")
        self._sums = series(Gauge, "raw_sums", "", ["model", "among", "field"], multiprocess_mode="livesum")
        self._clipped = series(Counter, "clipped", "Scores that were moved to an end of `clip`.", ["model"])
        self._lengths = series(
            Histogram, "completion_characters", "The length of what was scored.", ["model"], buckets=_CHARACTERS
        )
        self._buckets: defaultdict[tuple[str, str], Buckets] = defaultdict(Buckets)
        self._running: defaultdict[tuple[str, str], RunningSums] = defaultdict(RunningSums)
        self._publishing: asyncio.TimerHandle | None = None

    def add(self, model: str, samples: Sequence[Sample], items: Sequence[ItemScore | ItemError]) -> None:
        scored = [(sample, item) for sample, item in zip(samples, items, strict=True) if isinstance(item, ItemScore)]
        self.add_scores(model, "", [item.value for _, item in scored])
        self._clipped(model).inc(sum(item.clipped for _, item in scored))
        by_prompt = defaultdict(list)
        previous = prompt_hash = None
        for sample, item in scored:
            objects = id(sample.prompt), id(sample.tools)  # The completions of one prompt share them.
            if objects != previous:
                previous = objects
                prompt_hash = _prompt_hash(sample)
            length = sample.length
            if length is not None:
                self._lengths(model).observe(length)
            by_prompt[prompt_hash].append((item.value, length or 0))
        for prompt_hash, scores_and_lengths in by_prompt.items():
            self._running[model, "all"].add(None, scores_and_lengths)
            if prompt_hash is not None:
                self._running[model, "prompt"].add(prompt_hash, scores_and_lengths)
        # Publishing takes longer than all of the above, so it is done later, for many requests at once.
        if not self._publishing:
            self._publishing = asyncio.get_running_loop().call_later(_PUBLISH_SECONDS, self.publish)

    def add_scores(self, model: str, route: str, scores: list[float]) -> None:
        """Counts them in the histogram, and in no other metric."""
        buckets = self._buckets[model, route]
        for score in scores:
            self._counts(model, route, buckets.edge_for(score)).inc()
        self._totals(model, route).inc(sum(scores))

    def publish(self) -> None:
        self._publishing = None
        for labels, running in self._running.items():
            for field, value in running.sums._asdict().items():
                self._sums(*labels, field).set(value)


def with_raw_series_derived(families: Iterable[Metric]) -> list[Metric]:
    by_name = {family.name: family for family in families}
    counts = by_name.pop("rewardserve_raw_counts", None)
    totals = by_name.pop("rewardserve_raw_totals", None)
    sums = by_name.pop("rewardserve_raw_sums", None)
    return [*by_name.values(), *_histograms(counts, totals), *_gauges(sums)]


def _prompt_hash(sample: Sample) -> int | None:
    """None for a text that the caller has rendered, whose prompt is not known."""
    if sample.verbatim:
        return None
    return hash(prompt_key(sample))


def _table(family: Metric | None, first: str, second: str, third: str = "") -> dict[tuple[str, str], dict[str, float]]:
    """Its values by the first two labels, and then by the third."""
    table: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    if family is None:
        return table
    for sample in family.samples:
        row = table[sample.labels[first], sample.labels[second]]
        row[sample.labels.get(third, "")] = sample.value
    return table


def _histograms(counts: Metric | None, totals: Metric | None) -> Iterator[Metric]:
    of_rewards = Metric("rewardserve_score", "Scores that a reward gave.", "histogram")
    of_routes = Metric("rewardserve_route_score", "A route reward's scores.", "histogram")
    total_of = _table(totals, "model", "route")
    for (model, route), by_edge in _table(counts, "model", "route", "edge").items():
        family = of_rewards
        labels = {"model": model}
        if route:
            family = of_routes
            labels["route"] = route
        buckets = cumulative({float(edge): count for edge, count in by_edge.items()})
        for edge, count in buckets:
            family.add_sample(f"{family.name}_bucket", labels | {"le": repr(edge)}, count)
        _, total_count = buckets[-1]
        family.add_sample(f"{family.name}_bucket", labels | {"le": "+Inf"}, total_count)
        family.add_sample(f"{family.name}_count", labels, total_count)
        family.add_sample(f"{family.name}_sum", labels, total_of[model, route].get("", 0))
    yield from (of_rewards, of_routes)


def _gauges(sums: Metric | None) -> Iterator[Metric]:
    labels = ["model", "among"]
    spread = GaugeMetricFamily("rewardserve_score_spread", "The standard deviation of recent scores.", labels=labels)
    correlation = GaugeMetricFamily("rewardserve_length_correlation", "Of recent scores with length.", labels=labels)
    for label_values, fields in _table(sums, "model", "among", "field").items():
        recent = Sums(**fields)
        spread.add_metric(label_values, recent.spread)
        correlation.add_metric(label_values, recent.correlation)
    yield from (spread, correlation)
