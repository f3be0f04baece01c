"""Metrics from the resize notices."""

import re
from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from criproxy.features.resize.notices import (
    ContainerRescued,
    ResizeJudged,
    ResizePoliciesChanged,
    RestartedAtDeclinedSize,
)
from criproxy.notices.metrics import Registry

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


def _label(verdict: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", verdict).lower()


class _Verdicts(Collector):
    """Has series only for the policies in force, which bounds them."""

    def __init__(self) -> None:
        self._counts: dict[str, Tally[str]] = {}

    def follow(self, notice: ResizePoliciesChanged) -> None:
        self._counts = {
            name: self._counts.get(name) or Tally(Accepted=0, Declined=0) for name in notice.policies
        }

    def count(self, notice: ResizeJudged) -> None:
        for name, verdict in notice.policies:
            if name in self._counts:
                self._counts[name][verdict] += 1

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "criproxy_resize_verdicts_total",
            "What each policy said, retries included: accepted, declined, would_decline, failed or ignored.",
            labels=["policy", "verdict"],
        )
        for name, counts in self._counts.items():
            for verdict, count in list(counts.items()):
                family.add_metric([name, _label(verdict)], count)
        yield family


def register(registry: Registry) -> None:
    verdicts = _Verdicts()
    registry.register(verdicts)
    resizes = registry.counter(
        "criproxy_resizes_total",
        "Calls that a policy matched, retries included, by verdict: accepted, declined or would_decline.",
        "scope",
        "verdict",
    )
    ways = registry.counter(
        "criproxy_resize_judged_total",
        "Calls that a policy matched, by how they were judged: with their whole patch, or as a call alone.",
        "judged_as",
    )
    duration = registry.histogram(
        "criproxy_resize_decision_duration_seconds",
        "Time taken to reach a verdict, look-ups and plugins included.",
        _SECONDS,
    )
    rescues = registry.counter(
        "criproxy_resize_rescues_total",
        "Containers created with their CPU quota held to what the pod's cgroup allows.",
    )
    bypasses = registry.counter(
        "criproxy_resize_bypasses_total", "Containers that restarted at a declined size."
    )

    def judged(notice: ResizeJudged) -> None:
        verdicts.count(notice)
        resizes.labels(notice.scope.lower(), _label(notice.verdict)).inc()
        ways.labels(notice.judged_as.lower()).inc()
        duration.observe(notice.seconds)

    registry.on(ResizePoliciesChanged, verdicts.follow)
    registry.on(ResizeJudged, judged)
    registry.on(ContainerRescued, lambda _: rescues.inc())
    registry.on(RestartedAtDeclinedSize, lambda _: bypasses.inc())
