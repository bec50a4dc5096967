"""Turns a snapshot into Prometheus metric families."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from obsrt.record.snapshot import Snapshot
from obsrt.views.metrics.catalogue import CATALOGUE, Metric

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
    family = _KINDS[metric.kind](metric.name, metric.help)
    parts = snapshot.by_rank if metric.by_rank else {"": snapshot}
    for rank, part in parts.items():
        place = {"rank": rank, "run": part.run} if rank else {}
        for key, value in sorted(metric.read(part).items()):
            # The user's own labels come last, and so win.
            labels = {
                **dict(zip(metric.labels, key, strict=True)),
                **place,
                **dict(snapshot.labels),
            }
            if metric.kind != "histogram":
                family.add_sample(metric.name, labels, value)
                continue
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            for bound, count in zip(bounds, accumulate(value.counts), strict=True):
                family.add_sample(f"{metric.name}_bucket", {**labels, "le": bound}, count)
            family.add_sample(f"{metric.name}_count", labels, value.count)
            family.add_sample(f"{metric.name}_sum", labels, value.seconds)
    return cast(Family, family)
