"""The controller on a cluster of real nodes, with the chart's rights. One node fetches at a time."""

import json
import signal

import pytest

from criproxy.controller.seen import CHOICE, TAINT
from criproxy.core.staging import ANNOTATION, CONDITION
from tests.fleet.helm import rendered
from tests.real.controller import (
    ACCOUNT,
    NAME,
    NAMESPACE,
    RECORD,
    grant_rights,
    logs,
    metrics,
    start_controller,
)
from tests.real.harness import PRIVATE_REGISTRY
from tests.real.harness.link import OTHER_REGISTRY
from tests.real.harness.workloads import workload_path
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("only containerd prefetches")

ON_DELETE = {"updateStrategy": {"type": "OnDelete"}}


@pytest.fixture(scope="module")
def cluster(make_cluster):
    with make_cluster() as cluster:
        cluster.account = grant_rights(cluster)
        start(cluster)
        yield cluster
        assert logs(cluster.controller, "controller.request_failed") == []


@pytest.fixture(autouse=True)
def fair_weather(cluster):
    yield
    for node in cluster.nodes:
        node.link.reset()


def start(cluster, *flags):
    cluster.controller = start_controller(cluster, cluster.account, "--nodes-per-registry=1", *flags)


def create(cluster, kind, name, *, registry=None, **options):
    """Returns its next two images."""
    where = {"registry": registry} if registry else {}
    first, *later = (cluster.push_image(f"{name}:{n}", [1] * (n > 1), **where) for n in (1, 2, 3))
    cluster.create_workload(kind, name, first, **options)
    return later


def asked(cluster, name, namespace="default"):
    """By the pod's name: its annotation, and the reason of the condition that answers it."""
    found = {}
    for pod in cluster.api.get(f"/api/v1/namespaces/{namespace}/pods?labelSelector=app={name}")["items"]:
        if images := pod["metadata"].get("annotations", {}).get(ANNOTATION):
            answers = (each for each in pod["status"]["conditions"] if each["type"] == CONDITION)
            reason = next((each["reason"] for each in answers if each["message"].startswith(images)), None)
            found[pod["metadata"]["name"]] = images, reason
    return found


def wait_asked(cluster, name, *expected, namespace="default"):
    wanted = sorted((str(image), reason) for image, reason in expected)
    wait_for(lambda: sorted(asked(cluster, name, namespace).values(), key=str) == wanted, f"{name}: {wanted}")
    return asked(cluster, name, namespace)


def events(cluster, kind, name, namespace="default"):
    selector = f"involvedObject.kind={kind},involvedObject.name={name},source=criproxy"
    found = cluster.api.get(f"/api/v1/namespaces/{namespace}/events?fieldSelector={selector}")["items"]
    return [each["message"] for each in found]


def sent(cluster, image):
    return [node.link.bytes_sent(digest=image.layers[-1].digest) for node in cluster.nodes]


def test_a_daemon_sets_second_node_has_a_private_image_before_its_turn(cluster):
    secret = cluster.create_pull_secret()
    new, _ = create(cluster, "DaemonSet", "agent", registry=PRIVATE_REGISTRY, pod_spec=secret)
    gate = {"spec": {"readinessGates": [{"conditionType": "example.com/open"}]}}
    gate["spec"]["containers"] = [{"name": "app", "image": str(new)}]
    cluster.patch_workload("DaemonSet", "agent", {"spec": {"template": gate}})
    # The first new pod isn't Ready until we say so, and the rollout waits for it.
    wait_asked(cluster, "agent", (new, "Fetched"))

    def open_gates():
        for pod in cluster.pods_of("DaemonSet", "agent"):
            status = {"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}
            if "readinessGates" in pod["spec"]:
                cluster.api.patch(f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}/status", status)
        return cluster.get_workload("DaemonSet", "agent")["status"]["updatedNumberScheduled"] == 2

    wait_for(lambda: min(sent(cluster, new)), "both nodes' downloads")
    wait_for(lambda: open_gates() and open_gates())
    cluster.wait_rolled_out("DaemonSet", "agent")
    assert sent(cluster, new) == [new.layers[-1].size] * 2
    wait_asked(cluster, "agent")
    wait_for(lambda: not cluster.api.get(RECORD), "the record to go")
    wait_for(lambda: next(iter(events(cluster, "DaemonSet", "agent")), "").startswith(f"fetched {new} on "))
    assert cluster.kubectl("describe", "daemonset", "agent").count(f"fetched {new} on ") == 1
    assert len(cluster.api.get("/apis/apps/v1/controllerrevisions?labelSelector=app=agent")["items"]) == 2
    assert metrics(cluster, cluster.controller)['criproxy_controller_prefetches_total{reason="Fetched"}'] >= 1


def test_a_stateful_set_takes_turns_from_the_top_and_follows_its_partition_and_each_edit(cluster):
    spread = {"containers": [{"name": "app", "ports": [{"containerPort": 81, "hostPort": 81}]}]}
    spread["containers"][0]["image"] = str(first := cluster.push_image("db:1"))
    spread["readinessGates"] = [{"conditionType": "example.com/never"}]  # so that no pod is ever replaced
    spec = {"podManagementPolicy": "OrderedReady", "updateStrategy": {"rollingUpdate": {"partition": 1}}}
    second, third = create(cluster, "StatefulSet", "db", spec=spec, pod_spec=spread, wait=False)
    wait_for(lambda: cluster.get_pod("db-0"))
    status = {"status": {"conditions": [{"type": "example.com/never", "status": "True"}]}}
    cluster.api.patch("/api/v1/namespaces/default/pods/db-0/status", status)
    wait_for(lambda: cluster.get_pod("db-1") and cluster.container_status("db-1").get("started"))
    cluster.set_image("StatefulSet", "db", second)
    assert wait_asked(cluster, "db", (second, "Fetched")).keys() == {"db-1"}

    for node in cluster.nodes:
        node.link.held = {"db"}
    cluster.set_image("StatefulSet", "db", third)
    wait_asked(cluster, "db", (third, "Fetching"))
    cluster.patch_workload(
        "StatefulSet", "db", {"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}}
    )
    cluster.controller.stop()
    start(cluster)
    turns = f'criproxy_controller_fetching_nodes{{registry="{str(third).partition("/")[0]}"}}'
    wait_for(lambda: metrics(cluster, cluster.controller).get(turns) == 1)
    assert asked(cluster, "db") == {"db-1": (str(third), "Fetching")}
    for node in cluster.nodes:
        node.link.held = set()
    wait_asked(cluster, "db", (third, "Fetched"), (third, "Fetched"))
    wait_for(lambda: f"fetched {third} on 2 of 2 nodes" in events(cluster, "StatefulSet", "db"))
    assert len(events(cluster, "StatefulSet", "db")) == 2
    cluster.set_image("StatefulSet", "db", first)
    wait_asked(cluster, "db")


def test_a_deployment_is_served_on_evidence_or_when_it_asks(cluster):
    apart = {"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 1}
    pod = {"topologySpreadConstraints": [apart | {"labelSelector": {"matchLabels": {"app": "web"}}}]}
    second, third = create(cluster, "Deployment", "web", pod_spec=pod)
    cluster.patch_workload(
        "Deployment", "web", {"metadata": {"annotations": {CHOICE: "true"}}, "spec": {"paused": True}}
    )
    cluster.set_image("Deployment", "web", second)
    wait_asked(cluster, "web", (second, "Fetched"), (second, "Fetched"))
    cluster.patch_workload("Deployment", "web", {"metadata": {"annotations": {CHOICE: "false"}}})
    wait_asked(cluster, "web")

    cluster.set_image("Deployment", "web", third)
    resumed = {"metadata": {"annotations": {CHOICE: None}}, "spec": {"paused": False, "minReadySeconds": 0}}
    resumed["spec"]["template"] = {"spec": {"readinessGates": [{"conditionType": "example.com/never"}]}}
    cluster.patch_workload("Deployment", "web", resumed)
    wait_asked(cluster, "web", (third, "Fetched"))
    wait_for(lambda: sent(cluster, third) == [third.layers[-1].size] * 2)
    cluster.delete_workload("Deployment", "web")


def test_a_typo_stops_only_its_own_workload_and_a_rate_limit_its_registry(cluster):
    options = {"spec": ON_DELETE, "registry": OTHER_REGISTRY}
    typo, _ = create(cluster, "DaemonSet", "typo", namespace="shop", wait=False, **options)
    second, third = create(cluster, "DaemonSet", "fine", **options)
    cluster.wait_rolled_out("DaemonSet", "typo", namespace="shop")
    cluster.set_image("DaemonSet", "typo", f"{typo}x", namespace="shop")
    wait_asked(cluster, "typo", (f"{typo}x", "NotFound"), namespace="shop")
    cluster.set_image("DaemonSet", "fine", second)
    wait_asked(cluster, "fine", (second, "Fetched"), (second, "Fetched"))
    assert len(asked(cluster, "typo", "shop")) == 1

    for node in cluster.nodes:
        node.link.rate_limited = {OTHER_REGISTRY}
    cluster.set_image("DaemonSet", "fine", third)
    wait_asked(cluster, "fine", (third, "RateLimited"))
    wait_for(lambda: "RateLimited on 1; stopped" in str(events(cluster, "DaemonSet", "fine")))
    cluster.set_image("DaemonSet", "typo", typo, namespace="shop")
    wait_asked(cluster, "typo", namespace="shop")
    assert len(asked(cluster, "fine")) == 1
    cluster.api.delete(workload_path("DaemonSet", "typo", "shop"))
    cluster.api.delete(workload_path("DaemonSet", "fine"))


def test_it_outlives_its_token_and_a_rollback_while_it_is_down_leaves_only_a_persons_annotation(cluster):
    second, third = create(cluster, "DaemonSet", "log", spec=ON_DELETE)
    cluster.set_image("DaemonSet", "log", second)
    wait_asked(cluster, "log", (second, "Fetched"), (second, "Fetched"))
    watches = len(logs(cluster.controller, "kube.watch_up"))
    cluster.account.touch()  # as when its token is renewed
    wait_for(lambda: len(logs(cluster.controller, "kube.watch_up")) > watches, "the new credentials")
    cluster.set_image("DaemonSet", "log", third)
    wait_asked(cluster, "log", (third, "Fetched"), (third, "Fetched"))
    cluster.set_image("DaemonSet", "log", second)
    staged, _ = wait_asked(cluster, "log", (second, "Fetched"), (second, "Fetched"))
    cluster.controller.stop(signal.SIGKILL)
    cluster.kubectl("annotate", "--overwrite", "pod", staged, f"{ANNOTATION}={third}")
    cluster.kubectl("rollout", "undo", "daemonset/log", "--to-revision=1")
    cluster.wait_rolled_out("DaemonSet", "log")
    start(cluster)
    assert wait_asked(cluster, "log", (third, "Fetched")).keys() == {staged}
    wait_for(lambda: not cluster.api.get(RECORD), "the record to go")


def test_the_admission_policy_holds_it_to_its_annotation_and_its_taint(cluster):
    def refusal(path, change):
        """As a dry run of the administrator, who acts as the account."""
        connection = cluster.api._connection()
        headers = {"Content-Type": "application/strategic-merge-patch+json", "Impersonate-User": ACCOUNT}
        try:
            connection.request("PATCH", f"{path}?dryRun=All", json.dumps(change), headers)
            return json.loads(connection.getresponse().read()).get("message", "")
        finally:
            connection.close()

    taints = [{"key": "team", "effect": "NoSchedule"}]
    cluster.api.create("/api/v1/nodes", {"metadata": {"name": "made-up"}, "spec": {"taints": taints}})
    cluster.create_pod(
        "bare", labels={"a": "b"}, annotations={"a": "b"}, spec={"nodeSelector": {"no": "node"}}
    )
    pod, node = "/api/v1/namespaces/default/pods/bare", "/api/v1/nodes/made-up"
    assert refusal(pod, {"metadata": {"annotations": {ANNOTATION: "web:2"}}}) == ""
    owner = {"apiVersion": "v1", "kind": "Node", "name": "node-1", "uid": "u"}
    for path, change in [
        (pod, {"metadata": {"annotations": {"a": None}}}),
        (pod, {"metadata": {"annotations": {"c": "d"}}}),
        (pod, {"metadata": {"labels": None}}),
        (pod, {"metadata": {"finalizers": ["example.com/hold"]}}),
        (pod, {"metadata": {"ownerReferences": [owner]}}),
        (pod, {"spec": {"containers": [{"name": "app", "image": "other"}]}}),
        (pod, {"spec": {"activeDeadlineSeconds": 1}}),
        (node, {"metadata": {"annotations": {ANNOTATION: "web:2"}}}),
        (node, {"metadata": {"labels": {"a": "b"}}}),
        (node, {"spec": {"unschedulable": True}}),
        (node, {"spec": {"taints": None}}),
        ("/api/v1/nodes/node-1", {"spec": {"taints": [{"key": TAINT, "effect": "NoExecute"}]}}),
    ]:
        assert "criproxy's controller may change no" in refusal(path, change), change
        cluster.api.patch(f"{path}?dryRun=All", change)
    assert "forbidden" in refusal(f"{pod}/status", {"status": {"phase": "Failed"}})
    assert "forbidden" in refusal(workload_path("DaemonSet", "log"), {"spec": {"minReadySeconds": 1}})
    assert not any(cluster.may(ACCOUNT, "get", each, NAMESPACE) for each in ("secrets", "configmaps"))
    cluster.api.delete(node)


def test_a_new_node_loses_its_taint_when_it_serves_or_is_unsupported_or_in_time(cluster):
    def has_taint(name):
        keys = {taint["key"] for taint in cluster.api.get(f"/api/v1/nodes/{name}")["spec"]["taints"]}
        assert "team" in keys
        return TAINT in keys

    taints = [{"key": key, "effect": "NoSchedule"} for key in (TAINT, "team")]
    for name in ("unsupported", "silent"):
        cluster.api.create("/api/v1/nodes", {"metadata": {"name": name}, "spec": {"taints": taints}})
    late = cluster.add_node(taints=[f"{TAINT}:NoSchedule", "team:NoSchedule"], proxy=False)
    assert has_taint(late.node_name)
    late.start_proxy()
    wait_for(lambda: not has_taint(late.node_name))
    verdict = {"type": "criproxy/Serving", "status": "False", "reason": "Unsupported"}
    cluster.api.patch("/api/v1/nodes/unsupported/status", {"status": {"conditions": [verdict]}})
    wait_for(lambda: not has_taint("unsupported"))
    assert has_taint("silent")
    cluster.remove_node(late)
    cluster.controller.stop()
    start(cluster, "--taint-timeout=1s")
    wait_for(lambda: not has_taint("silent"))


def test_turned_off_it_takes_its_annotations_and_the_taints_with_it(cluster):
    own = rendered(f"--namespace={NAMESPACE}", controller={"nodeSelector": {"no": "node"}})[
        "Deployment", NAME
    ]
    cluster.api.create(workload_path("Deployment", "", NAMESPACE), own)
    second, _ = create(cluster, "DaemonSet", "last", spec=ON_DELETE)
    cluster.controller.stop()
    start(cluster)
    cluster.set_image("DaemonSet", "last", second)
    wait_asked(cluster, "last", (second, "Fetched"), (second, "Fetched"))
    node = {"metadata": {"name": "waiting"}, "spec": {"taints": [{"key": TAINT, "effect": "NoSchedule"}]}}
    cluster.api.create("/api/v1/nodes", node)

    def left():
        return len(asked(cluster, "last")), TAINT in str(cluster.api.get("/api/v1/nodes/waiting")["spec"])

    assert (cluster.controller.stop(), left()) == (0, (2, True))
    start(cluster)
    cluster.api.delete(workload_path("Deployment", NAME, NAMESPACE))
    assert (cluster.controller.stop(), left(), cluster.api.get(RECORD)) == (0, (0, False), None)
