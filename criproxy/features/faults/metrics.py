"""Metrics from the faults notices."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from criproxy.cri.methods import METHODS
from criproxy.features.faults.notices import FaultArmed, FaultEnded, FaultHit, FaultRemoved, WaitingChanged
from criproxy.notices.bus import Notices
from criproxy.telemetry.journal import OTHER_METHOD


def register(registry: CollectorRegistry, notices: Notices) -> None:
    names: set[str] = set()
    armed = Gauge("criproxy_faults_armed", "Faults that can still hit a call.", registry=registry)
    armed.set_function(lambda: len(names))
    waiting = Gauge(
        "criproxy_faults_waiting", "Calls and messages that faults delay or hold now.", registry=registry
    )
    injected = Counter(
        "criproxy_faults_injected_total", "Hits of all faults, by method.", ["method"], registry=registry
    )
    hits = Counter(
        "criproxy_fault_hits_total",
        "Hits of each fault since it was armed. The series goes when the fault is deleted.",
        ["fault"],
        registry=registry,
    )

    def on_armed(notice: FaultArmed) -> None:
        names.add(notice.fault)
        hits.labels(notice.fault)

    def on_hit(notice: FaultHit) -> None:
        hits.labels(notice.fault).inc()
        injected.labels(notice.method if notice.method in METHODS else OTHER_METHOD).inc()

    def on_removed(notice: FaultRemoved) -> None:
        names.discard(notice.fault)
        hits.remove(notice.fault)

    notices.subscribe(FaultArmed, on_armed)
    notices.subscribe(FaultHit, on_hit)
    notices.subscribe(FaultEnded, lambda notice: names.discard(notice.fault))
    notices.subscribe(FaultRemoved, on_removed)
    notices.subscribe(WaitingChanged, lambda notice: waiting.set(notice.count))
