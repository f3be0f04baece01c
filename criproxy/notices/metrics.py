"""The registry in which each part of the daemon derives its metrics from its notices."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from criproxy.notices.bus import Notices


class Registry(CollectorRegistry):
    """A bug in one collector costs only its own metrics."""

    def __init__(self, notices: Notices) -> None:
        super().__init__()
        self.collectors: list[Collector] = []
        self.on = notices.subscribe
        self._notices = notices

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, registry=self)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, registry=self)

    def histogram(self, name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(name, text, labels, buckets=buckets, registry=self)

    def register(self, collector: Collector) -> None:
        super().register(collector)
        self.collectors.append(collector)

    def collect(self) -> Iterator[Metric]:
        for collector in self.collectors:
            with self._notices.guard("metrics", "a scrape"):
                yield from collector.collect()
