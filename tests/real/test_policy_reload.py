"""Policies in a ConfigMap volume, which the real kubelet updates through the proxy that reads it."""

from tests.policy.samples import loaded, pull, resize
from tests.waiting import wait_for


def test_the_proxy_follows_a_configmap_volume_and_outlives_a_bad_one(node):
    proxy = node.start_proxy()
    node.start_kubelet(proxy.endpoint, config={"syncFrequency": "1s"})

    def publish(files):
        node.api.patch("/api/v1/namespaces/default/configmaps/policies", {"data": files})

    def in_force(text):
        return proxy.logs("policies.loaded")[-1]["digest"] == loaded(text).digest

    node.api.create(
        "/api/v1/namespaces/default/configmaps",
        {"metadata": {"name": "policies"}, "data": {"a.yaml": pull()}},
    )
    pod = node.run_pod(
        "holder",
        containers=[{"volumeMounts": [{"name": "policies", "mountPath": "/policies"}]}],
        spec={"volumes": [{"name": "policies", "configMap": {"name": "policies"}}]},
    )
    proxy.policies_dir.rmdir()
    proxy.policies_dir.symlink_to(
        f"/var/lib/kubelet/pods/{pod['metadata']['uid']}/volumes/kubernetes.io~configmap/policies"
    )
    wait_for(lambda: in_force(pull()), "the volume's policies")

    publish({"a.yaml": None, "b.yaml": resize()})
    wait_for(lambda: in_force(resize()), "the swapped volume's policies")

    publish({"b.yaml": pull("largeAbove: 4GB")})
    wait_for(lambda: any("write 4Gi" in line["error"] for line in proxy.logs("policies.rejected")))
    proxy.restart()
    node.run_pod("after")
    wait_for(lambda: proxy.logs("policies.last_good_used"), "the last good policies")
    assert in_force(resize())
