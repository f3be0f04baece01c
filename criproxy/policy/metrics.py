"""Metrics of the policies in force and their reloads."""

from criproxy.notices.metrics import Registry
from criproxy.policy.notices import PoliciesLoaded, PoliciesRejected


def register(registry: Registry) -> None:
    policies = registry.gauge("criproxy_policies", "Policies in force, by kind.", "kind")
    reloads = registry.counter(
        "criproxy_policy_reloads_total",
        "Attempts to load the policies, the one at start included, by result: success or failure.",
        "result",
    )
    successful = registry.gauge(
        "criproxy_policy_last_reload_successful",
        "1 if the newest policies are in force, 0 if they were refused and older ones are.",
    )
    info = registry.gauge(
        "criproxy_policy_info",
        "1, with the digest of the whole set of policies that the node has, as `policy check` prints it.",
        "digest",
    )
    successes, failures = reloads.labels("success"), reloads.labels("failure")

    def loaded(notice: PoliciesLoaded) -> None:
        for kind, count in notice.counts.items():
            policies.labels(kind).set(count)
        info.clear()
        info.labels(notice.digest).set(1)
        successes.inc()
        successful.set(notice.up_to_date)

    def rejected(_: PoliciesRejected) -> None:
        failures.inc()
        successful.set(0)

    registry.on(PoliciesLoaded, loaded)
    registry.on(PoliciesRejected, rejected)
