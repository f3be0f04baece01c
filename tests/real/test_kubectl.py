"""The jobs of docs/cluster.md, typed as it has them, on a cluster of real nodes."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.real.harness import REGISTRY
from tests.waiting import wait_for

MANUAL = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
WEB = {"kind": "Deployment", "name": "web", "namespace": "shop"}


@pytest.fixture(scope="module")
def cluster(make_cluster):
    """On it, shop/web has rolled out slowly, with a replica on each node."""
    with make_cluster(proxy_flags=["--slow-start=3s"]) as cluster:
        cluster.start_agents()
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
        spread |= {"labelSelector": {"matchLabels": {"app": "web"}}, "matchLabelKeys": ["pod-template-hash"]}
        for node in cluster.nodes:
            node.link.rate = 2
        image = cluster.push_image("web:2", [12])
        cluster.create_workload(**WEB, image=image, pod_spec={"topologySpreadConstraints": [spread]})
        for node in cluster.nodes:
            node.link.rate = None
        yield cluster


def typed(cluster, beginning, *more, kubeconfig=None, **options):
    """Run the manual's command that begins so."""
    line = re.search(rf"^kubectl criproxy {beginning}.*", MANUAL, re.M)[0].replace(
        "registry.example", REGISTRY
    )
    result = cluster.run(
        [*shlex.split(line, comments=True), *more], env=cluster.environment(kubeconfig), **options
    )
    print(f"$ {line}\n{result.stderr}{result.stdout}")
    return result


def test_find_why_a_deployment_rolled_out_slowly(cluster):
    cause = rf"On average over 2 replicas, \S+ of \S+ went on downloading {REGISTRY}/web:2\.\n$"
    shown = typed(cluster, "explain deploy").stdout
    assert re.search(cause, shown)
    assert all(f"\n{node.node_name} " in shown for node in cluster.nodes)
    team = cluster.namespace_kubeconfig("shop")
    wait_for(lambda: re.search(cause, typed(cluster, "explain deploy", kubeconfig=team).stdout))


def test_rank_the_weeks_images(cluster):
    first = json.loads(typed(cluster, "explain --by", "-ojson").stdout)["items"][0]
    assert (first["name"], first["starts"]) == (f"{REGISTRY}/web:2", 2)
    own = typed(cluster, "explain --by", kubeconfig=cluster.namespace_kubeconfig("shop"))
    assert own.stdout.splitlines()[1].startswith(f"{REGISTRY}/web:2 ")
    assert "create pods/exec" in own.stderr


def test_stage_a_release_with_only_a_namespaces_rights(cluster):
    team, new = cluster.namespace_kubeconfig("shop"), cluster.push_image("web:3", [5])
    assert "2 of 2 nodes have the layers" in typed(cluster, "prefetch", kubeconfig=team).stderr
    assert all(node.link.bytes_sent(digest=new.layers[-1].digest) for node in cluster.nodes)
    listing = cluster.run(["kubectl", "criproxy", "pulls", "--all"], env=cluster.environment(team)).stdout
    assert (listing.count("web:2"), listing.count("web:3")) == (2, 2), listing


def test_ask_as_another_user(cluster):
    command = ["kubectl", "criproxy", "status", "--as=nobody", "--as-group=first", "--as-group=second"]
    assert 'User "nobody" cannot' in cluster.run(command, env=cluster.environment(), check=False).stderr
    allowed = [*command, "--as-group=system:masters", "--as-group=last"]
    shown = cluster.run(allowed, env=cluster.environment()).stdout
    assert all(node.node_name in shown for node in cluster.nodes)


def test_staging_again_finds_an_image_that_was_pushed_late(cluster):
    command = ["kubectl", "criproxy", "prefetch", "deploy/web", f"{REGISTRY}/web:4", "-n=shop", "--wait"]
    assert "NotFound" in cluster.run(command, env=cluster.environment(), check=False).stderr
    cluster.push_image("web:4", [1])
    assert "2 of 2 nodes have the layers" in cluster.run(command, env=cluster.environment()).stderr


def test_a_killed_plugin_leaves_nothing_on_the_nodes(cluster):
    def connections():
        search = ["sh", "-c", "grep -ls 'dial-stdi[o]' /proc/[0-9]*/cmdline"]
        return [len(host.run(search, check=False).stdout.split()) for host in (cluster, *cluster.nodes)]

    plugin = cluster.spawn("plugin", ["kubectl", "criproxy", "events", "-A"], cluster.environment())
    wait_for(lambda: "NODE" in plugin.log_path.read_text(), "the header")
    wait_for(lambda: connections() == [2, 1, 1], "its connections, and no earlier command's")
    plugin.kill()
    wait_for(lambda: connections() == [0, 0, 0], "the end of input, well before a silence would do", 20)
