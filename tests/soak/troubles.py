"""What goes wrong around the pods. Each method is a lane's turn."""

import signal
from contextlib import suppress

from criproxy.client import AdminError
from tests.real.harness import NODE_NAME, OTHER_REGISTRY
from tests.soak import policies
from tests.soak.workload import API_AWAY

LINK_MIB_PER_SECOND = 3


class Troubles:
    def __init__(self, node, proxy, client):
        self._node, self._proxy, self._client = node, proxy, client
        #: The exit status after each SIGTERM.
        self.exit_statuses = []
        node.link.rate = LINK_MIB_PER_SECOND
        for number in range(len(policies.KEPT)):
            node.push_image(f"kept-{number}", [4])

    def end_proxy(self, turn):
        signum = turn.deal(signal.SIGKILL, signal.SIGTERM)
        turn.note(f"proxy {signum.name}")
        if signum is signal.SIGKILL:
            self._proxy.kill()
        else:
            self.exit_statuses.append(self._proxy.stop())
        turn.linger(0, 2)
        self._proxy.start()

    def end_containerd(self, turn):
        signum = turn.deal(signal.SIGKILL, signal.SIGTERM)
        turn.note(f"containerd {signum.name}")
        self._node.stop_runtime(signum)
        turn.linger(0, 4)
        self._node.start_runtime()

    def end_apiserver(self, turn):
        turn.note("API server outages")
        self._node.stop_apiserver()
        turn.linger(2, 15)
        self._node.start_apiserver()

    def rewrite_policies(self, turn):
        good = turn.deal(True, True, False)
        texts = policies.GOOD if good else policies.BROKEN
        name = turn.deal(*texts)
        turn.note("good policies" if good else "broken policies", name)
        self._proxy.write_policy(texts[name])

    def change_pool(self, turn):
        with suppress(*API_AWAY):
            self._node.api.patch(
                f"/api/v1/nodes/{NODE_NAME}", {"metadata": {"labels": {"pool": turn.deal(*"ab")}}}
            )
            turn.note("changes of pool")

    def remove_kept_image(self, turn):
        """So that a Prepull has work again."""
        if (image := turn.choice(policies.KEPT)) in self._node.ctr("images", "remove", image, check=False):
            turn.note("prepulled images removed")

    def freeze_registry(self, turn):
        turn.note("registry freezes")
        self._node.link.rate = 0
        turn.linger(2, 12)
        self._node.link.rate = LINK_MIB_PER_SECOND

    def limit_rate(self, turn):
        turn.note("registry 429s")
        self._node.link.rate_limited = {OTHER_REGISTRY}
        turn.linger(1, 4)
        self._node.link.rate_limited = set()

    def inject_fault(self, turn):
        name = turn.deal(*policies.FAULTS)
        with _unless_away():
            self._client.faults.apply(policies.FAULTS[name])
            turn.note("faults", name)
            turn.linger(2, 8)
            self._client.faults.reset()

    def cancel_pull(self, turn):
        share = turn.random()
        with _unless_away():
            if pulls := self._client.pulls.list():
                pull = self._client.pulls.cancel(pulls[int(share * len(pulls))].id)
                turn.note("pulls cancelled", pull.image)


def _unless_away():
    """Another lane may have ended the proxy, and a pull may have ended by itself."""
    return suppress(AdminError)
