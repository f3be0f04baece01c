"""Metrics of container events and their subscribers."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from criproxy.features.events.notices import (
    EventPublished,
    QueuesMeasured,
    Relisted,
    SourceChosen,
    SourceFailed,
    SourceInterrupted,
    SourceStopped,
    SubscriberDropped,
)
from criproxy.notices.bus import Notices


def register(registry: CollectorRegistry, notices: Notices) -> None:
    _register_source(registry, notices)
    _register_queues(registry, notices)


def _register_source(registry: CollectorRegistry, notices: Notices) -> None:
    events = Counter(
        "criproxy_events_total",
        "Container events, by type and by origin: runtime or synthetic.",
        ["origin", "type"],
        registry=registry,
    )
    source = Gauge(
        "criproxy_event_source",
        "1 for where events come from now: runtime or synthetic. Both are 0 while nobody subscribes.",
        ["source"],
        registry=registry,
    )
    interruptions = Counter(
        "criproxy_event_interruptions_total",
        "Times that the runtime went away while someone subscribed.",
        registry=registry,
    )
    failures = Counter(
        "criproxy_event_source_failures_total",
        "Times that every stream was ended because events couldn't be had.",
        registry=registry,
    )
    relists = Histogram(
        "criproxy_event_relist_duration_seconds",
        "Time to list the runtime's sandboxes and containers for comparison.",
        buckets=(0.005, 0.025, 0.1, 0.5, 2.5),
        registry=registry,
    )

    def choose(chosen: str | None) -> None:
        for name in ("runtime", "synthetic"):
            source.labels(name).set(name == chosen)

    choose(None)
    counter_of = cache(events.labels)
    notices.subscribe(EventPublished, lambda notice: counter_of(notice.origin, notice.type).inc())
    notices.subscribe(SourceChosen, lambda notice: choose(notice.source))
    notices.subscribe(SourceStopped, lambda _: choose(None))
    notices.subscribe(SourceInterrupted, lambda _: interruptions.inc())
    notices.subscribe(SourceFailed, lambda _: failures.inc())
    notices.subscribe(Relisted, lambda notice: relists.observe(notice.seconds))


def _register_queues(registry: CollectorRegistry, notices: Notices) -> None:
    subscribers = Gauge(
        "criproxy_event_subscribers", "Open event streams, by API: cri or admin.", ["api"], registry=registry
    )
    dropped = Counter(
        "criproxy_event_subscribers_dropped_total",
        "CRI subscribers that were ended for falling too far behind.",
        registry=registry,
    )
    events_behind = Gauge(
        "criproxy_event_lag_events", "Events that wait for the slowest CRI subscriber.", registry=registry
    )
    bytes_behind = Gauge(
        "criproxy_event_lag_bytes", "Bytes that wait for the slowest CRI subscriber.", registry=registry
    )
    backlog = Gauge(
        "criproxy_event_backlog_events", "Events kept for the next CRI subscriber.", registry=registry
    )
    cri, admin = subscribers.labels("cri"), subscribers.labels("admin")

    def measured(notice: QueuesMeasured) -> None:
        cri.set(notice.subscribers)
        admin.set(notice.watchers)
        events_behind.set(notice.events_behind)
        bytes_behind.set(notice.bytes_behind)
        backlog.set(notice.backlog)

    notices.subscribe(QueuesMeasured, measured)
    notices.subscribe(SubscriberDropped, lambda _: dropped.inc())
