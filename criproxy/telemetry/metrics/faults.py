"""Metrics from the faults notices."""

from prometheus_client import CollectorRegistry

from criproxy.notices.bus import Notices


def register(registry: CollectorRegistry, notices: Notices) -> None:
    pass
