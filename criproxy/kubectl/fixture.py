"""What the `criproxy` fixture yields with `--criproxy-cluster`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from criproxy.core.errors import UserError
from criproxy.core.patterns import Patterns, as_list
from criproxy.features.faults.client import require_enabled
from criproxy.kubectl.cluster import SINCE_CONNECTING, ClusterClient, Nodes
from criproxy.kubectl.fanout import connected
from criproxy.kubectl.nodes import find_nodes
from criproxy.kubectl.program import Kubectl
from criproxy.testing.proxy import Proxy


class ClusterProxy(Proxy):
    def __init__(self, nodes: Nodes) -> None:
        nodes.ask_all(lambda client: require_enabled(client.first_status))
        self.client = ClusterClient(nodes)
        self._daemon = self._runtime = None
        self._faults = []
        self._last_earlier_call = SINCE_CONNECTING

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("kubelet", "endpoint", "admin_socket"):
                raise UserError(f"`{name}` is a socket on one node; in a cluster, make pods with kubectl")
            return super().__getattr__(name)


@contextmanager
def attach(nodes: Patterns = (), kubeconfig: str = "", context: str = "") -> Iterator[Proxy]:
    names, namespace = set(as_list(nodes)) or None, os.environ.get("CRIPROXY_NAMESPACE", "")
    kubectl = Kubectl([("kubeconfig", kubeconfig), ("context", context)])
    with connected(find_nodes(kubectl, names, namespace)) as clients:
        proxy = ClusterProxy(Nodes(clients))
        try:
            yield proxy
        finally:
            proxy._disarm()
