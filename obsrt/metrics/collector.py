"""Turns a snapshot into Prometheus metric families."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from obsrt.metrics.catalogue import CATALOGUE, Metric, Series
from obsrt.snapshot import Snapshot


class SnapshotCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def describe(self) -> Iterator[Family]:
        return (_family(metric, {}) for metric in CATALOGUE)

    def collect(self) -> Iterator[Family]:
        snapshot = self._snapshot()
        return (_family(metric, metric.read(snapshot)) for metric in CATALOGUE)


def render(snapshot: Snapshot) -> bytes:
    """The snapshot in Prometheus's text format."""
    return generate_latest(SnapshotCollector(lambda: snapshot))


def _family(metric: Metric, series: Series) -> Family:
    if metric.kind == "histogram":
        histograms = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for labels, histogram in sorted(series.items()):
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            histograms.add_metric(labels, buckets, histogram.seconds)
        return histograms
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(metric.name, metric.help, labels=metric.labels)
    for labels, value in sorted(series.items()):
        family.add_metric(labels, value)
    return family
