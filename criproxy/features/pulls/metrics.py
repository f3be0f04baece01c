"""Metrics of image pulls."""

import re

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from criproxy.features.pulls import notices as pulls
from criproxy.notices.bus import Notices

#: Pods choose their registries, so only so many get a label. The rest are `other`.
MAX_REGISTRIES = 32
BUCKETS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)

_HOST = re.compile(r"[\w.:\[\]-]{1,100}", re.ASCII)


class _RegistryLabels:
    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, registry: str, *, worked: bool) -> str:
        # Half the places are kept for registries that have delivered, so typing errors can't take them all.
        if len(self._known) < (MAX_REGISTRIES if worked else MAX_REGISTRIES // 2) and _HOST.fullmatch(
            registry
        ):
            self._known.add(registry)
        return registry if registry in self._known else "other"


def register(registry: CollectorRegistry, notices: Notices) -> None:
    def counter(name: str, text: str, *labels: str) -> Counter:
        return Counter(f"criproxy_{name}_total", text, labels, registry=registry)

    def gauge(name: str, text: str) -> Gauge:
        return Gauge(f"criproxy_{name}", text, registry=registry)

    def histogram(name: str, text: str) -> Histogram:
        return Histogram(f"criproxy_{name}_seconds", text, buckets=BUCKETS, registry=registry)

    label = _RegistryLabels()
    results = counter(
        "pulls", f"Pulls that ended, by registry and result: {', '.join(pulls.Result)}.", "registry", "result"
    )
    fetched = counter(
        "pull_bytes", "Layer bytes that pulls downloaded, by registry, where the runtime tells.", "registry"
    )
    merged = counter("pulls_merged", "Calls that joined an identical pull instead of making their own.")
    pauses = counter("pull_pauses", "Times that a pull was paused.")
    in_flight = gauge("pulls_in_flight", "Pulls at the runtime.")
    queued = gauge("pulls_queued", "Pulls that wait for their first turn.")
    paused = gauge("pulls_paused", "Pulls that wait to resume.")
    queue_time = histogram("pull_queue", "Time that each pull spent queued or paused.")
    pull_time = histogram("pull_duration", "Time that each successful pull spent at the runtime.")

    def finished(notice: pulls.PullFinished) -> None:
        worked = notice.result is pulls.Result.SUCCESS
        results.labels(label(notice.registry, worked=worked), notice.result).inc()
        queue_time.observe(notice.queue_seconds)
        if worked:
            pull_time.observe(notice.pull_seconds)

    def counted(notice: pulls.PullsCounted) -> None:
        in_flight.set(notice.in_flight)
        queued.set(notice.queued)
        paused.set(notice.paused)

    notices.subscribe(pulls.PullFinished, finished)
    notices.subscribe(pulls.PullsCounted, counted)
    notices.subscribe(
        pulls.PullRefused, lambda n: results.labels(label(n.registry, worked=False), n.result).inc()
    )
    notices.subscribe(
        pulls.BytesFetched, lambda n: fetched.labels(label(n.registry, worked=True)).inc(n.count)
    )
    notices.subscribe(pulls.PullMerged, lambda _: merged.inc())
    notices.subscribe(pulls.PullPaused, lambda _: pauses.inc())
