"""All metrics in one registry."""

from prometheus_client import CollectorRegistry, disable_created_metrics

from criproxy.notices.bus import Notices
from criproxy.telemetry.metrics import events, faults, kube, policy, pulls, resize


def feature_registry(notices: Notices) -> CollectorRegistry:
    """The metrics that derive from the features' notices."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    for source in (policy, pulls, resize, events, faults, kube):
        source.register(registry, notices)
    return registry
