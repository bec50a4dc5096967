"""Turns a snapshot into Prometheus metric families."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from obsrt.metrics.catalogue import CATALOGUE, Metric
from obsrt.snapshot import Snapshot

_KINDS: dict[str, Any] = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
    "histogram": HistogramMetricFamily,
}


class SnapshotCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def describe(self) -> Iterator[Family]:
        return (_KINDS[metric.kind](metric.name, metric.help) for metric in CATALOGUE)

    def collect(self) -> Iterator[Family]:
        snapshot = self._snapshot()
        return (_family(metric, snapshot) for metric in CATALOGUE)


def render(snapshot: Snapshot) -> bytes:
    """The snapshot in Prometheus's text format."""
    return generate_latest(SnapshotCollector(lambda: snapshot))


def _family(metric: Metric, snapshot: Snapshot) -> Family:
    own = dict(snapshot.labels)
    family = _KINDS[metric.kind](metric.name, metric.help, labels=[*own, *metric.labels, "rank"])
    parts = snapshot.ranks if snapshot.ranks and metric.by_rank else {"": snapshot}
    for rank, part in sorted(parts.items(), key=lambda item: (len(item[0]), item[0])):
        for key, value in sorted(metric.read(part).items()):
            labels = [*own.values(), *key, *filter(None, [rank])]  # one short, if it has no rank
            if metric.kind != "histogram":
                family.add_metric(labels, value)
                continue
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts), strict=True))
            family.add_metric(labels, buckets, value.seconds)
    return cast(Family, family)
