"""What an operator sees of verdicts, from the real daemon."""

import json

from prometheus_client.parser import text_string_to_metric_families

from criproxy.testing import FakeKubelet
from tests.features.resize.rig import START, declined
from tests.features.resize.samples import GI, MI, NEVER_SHRINK, policy
from tests.scraping import get
from tests.waiting import wait_for

AUDIT = policy("new.memoryLimit <= quantity('512Mi')", name="10-small", message="over 512Mi", mode="Audit")
CEILING = policy(
    "new.memoryLimit <= quantity('1Gi') || pod.annotations.token == ''", name="20-ceiling", message="over 1Gi"
)


def verdict_counts(daemon):
    families = text_string_to_metric_families(get(daemon, "/metrics")[1])
    return {
        (sample.labels["policy"], sample.labels["verdict"]): sample.value
        for family in families
        for sample in family.samples
        if sample.name == "criproxy_resize_verdicts_total" and sample.value
    }


def test_verdicts_are_listed_logged_and_counted(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint, policies=AUDIT + CEILING)
    with FakeKubelet(daemon.endpoint) as kubelet:
        web = kubelet.run_pod("web", resources=START, annotations={"token": "hunter2"}).container_id
        db = kubelet.run_pod("db", namespace="prod").container_id
        kubelet.resize(db, memory_limit=256 * MI)
        kubelet.resize(web, memory_limit=GI)
        for _ in range(3):
            declined(kubelet.resize, web, memory_limit=2 * GI)

    rows = [" ".join(line.split()) for line in cli("resizes", daemon=daemon).stdout.splitlines()]
    assert [row.partition(" ")[2] for row in rows[:4]] == [
        "POD CONTAINER CHANGE VERDICT COUNT POLICY REASON",
        "prod/db app memory limit unlimited -> 256Mi Accepted 1 - -",
        "default/web app memory limit 128Mi -> 1Gi WouldDecline 1 10-small over 512Mi",
        "default/web app memory limit 1Gi -> 2Gi Declined 3 20-ceiling over 1Gi",
    ]
    assert rows[4:] == ["WouldDecline 10-small over 512Mi"]
    (listed,) = json.loads(cli("resizes", "-n", "prod", "-o", "json", daemon=daemon).stdout)
    assert listed["new"] == {"cpuRequest": 0, "cpuLimit": None, "memoryLimit": 256 * MI}
    assert [each.count for each in daemon.client.resizes.list(declined=True)] == [1, 3]
    assert [each.pod for each in daemon.client.resizes.list(limit=1)] == ["web"]

    (line,) = wait_for(lambda: daemon.logs("resize.declined"))
    assert (line["pod"], line["policy"], line["level"]) == ("default/web", "20-ceiling", "warning")
    assert "hunter2" not in daemon.log_path.read_text()

    by_ceiling = {("20-ceiling", "accepted"): 2, ("20-ceiling", "declined"): 3}
    assert verdict_counts(daemon) == by_ceiling | {
        ("10-small", "accepted"): 1,
        ("10-small", "would_decline"): 4,
    }
    daemon.write_policy(CEILING)
    daemon.client.reload()
    assert verdict_counts(daemon) == by_ceiling


def test_five_hundred_policies_are_all_asked(rig):
    rig.enforce(
        *(policy(NEVER_SHRINK, name=f"p{number:03}") for number in range(499)), policy("false", name="z")
    )
    assert "ResizePolicy z " in declined(rig.kubelet.resize, rig.run_pod().container_id, memory_limit=GI)
    assert len(rig.runtime.calls("ContainerStatus")) == 1
