"""Metrics of the policies in force and their reloads."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from criproxy.notices.bus import Notices
from criproxy.policy.notices import PoliciesLoaded, PoliciesRejected


def register(registry: CollectorRegistry, notices: Notices) -> None:
    policies = Gauge("criproxy_policies", "Policies in force, by kind.", ["kind"], registry=registry)
    reloads = Counter(
        "criproxy_policy_reloads_total",
        "Attempts to load the policies, the one at start included, by result: success or failure.",
        ["result"],
        registry=registry,
    )
    successful = Gauge(
        "criproxy_policy_last_reload_successful",
        "1 if the newest policies are in force, 0 if they were refused and older ones are.",
        registry=registry,
    )
    successes, failures = reloads.labels("success"), reloads.labels("failure")

    def loaded(notice: PoliciesLoaded) -> None:
        for kind, count in notice.counts.items():
            policies.labels(kind).set(count)
        successes.inc()
        successful.set(notice.up_to_date)

    def rejected(_: PoliciesRejected) -> None:
        failures.inc()
        successful.set(0)

    notices.subscribe(PoliciesLoaded, loaded)
    notices.subscribe(PoliciesRejected, rejected)
