"""Metrics of the API-server link. Without the link, the labelled ones have no series."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from criproxy.kube import notices as kube
from criproxy.notices.bus import Notices


def register(registry: CollectorRegistry, notices: Notices) -> None:
    up = Gauge(
        "criproxy_kube_watch_up",
        "1 while the watch of a resource (pods, nodes, configmaps) is open at the API server.",
        ["resource"],
        registry=registry,
    )
    pods = Gauge("criproxy_kube_pods", "Pods that the API server has on this node.", registry=registry)
    writes = Counter(
        "criproxy_kube_writes",
        "Events and pod conditions, by what became of them: queued, coalesced into a waiting one, sent, "
        "failed (to be retried), refused, obsolete (the pod is gone) or dropped from a full queue.",
        ["kind", "result"],
        registry=registry,
    )
    queued = Gauge(
        "criproxy_kube_writes_queued", "Events and pod conditions not yet sent.", ["kind"], registry=registry
    )
    missing = Gauge(
        "criproxy_kube_configmap_missing", "1 while the policy ConfigMap doesn't exist.", registry=registry
    )

    def starting(notice: kube.WatchStarting) -> None:
        up.labels(notice.resource).set(0)
        for kind in get_args(kube.WriteKind):
            queued.labels(kind)
            for result in get_args(kube.WriteResult):
                writes.labels(kind, result)

    def counted(notice: kube.WriteCounted) -> None:
        writes.labels(notice.kind, notice.result).inc()
        queued.labels(notice.kind).set(notice.queue_length)

    notices.subscribe(kube.WatchStarting, starting)
    notices.subscribe(kube.WatchUp, lambda notice: up.labels(notice.resource).set(1))
    notices.subscribe(kube.WatchDown, lambda notice: up.labels(notice.resource).set(0))
    notices.subscribe(kube.PodsCounted, lambda notice: pods.set(notice.count))
    notices.subscribe(kube.WriteCounted, counted)
    notices.subscribe(kube.ConfigMapRead, lambda _: missing.set(0))
    notices.subscribe(kube.ConfigMapMissing, lambda _: missing.set(1))
