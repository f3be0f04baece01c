"""What we show on the Node: a label with our version, and conditions. The newest of each lands, and stays."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

from criproxy import __version__
from criproxy.kube.api import Api, Json, timestamp
from criproxy.kube.events import bounded
from criproxy.kube.outbox import Landed, Outbox
from criproxy.notices.bus import Notices
from criproxy.notices.cluster import SERVING, VERSION_LABEL, NodeCondition
from criproxy.policy.load import PolicySet

#: Before what another has changed is put right, so that two daemons with one name can't flood the server.
MEND_SECONDS = 2.0
_VERSION = __version__.replace("+", "_")


@dataclass(frozen=True, slots=True)
class SeenNode:
    labels: Mapping[str, str] = field(default_factory=dict)
    #: The status, reason and message, by type.
    conditions: Mapping[str, tuple[str, str, str]] = field(default_factory=dict)


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


def serving(policies: PolicySet, *, is_stale: bool) -> NodeCondition:
    names = ", ".join(f"{each.kind}/{each.name}" for each in policies) or "no policy"
    reason = "PoliciesRejected" if is_stale else "Serving"
    return NodeCondition(type=SERVING, status=True, reason=reason, message=f"{policies.digest}: {names}")


def condition_patch(notice: NodeCondition, since: str | None = None) -> Json:
    now = timestamp(time.time())
    fields = {
        "status": str(notice.status),
        "reason": notice.reason,
        "message": bounded(notice.message),
        "lastHeartbeatTime": now,
        "lastTransitionTime": since or now,
    }
    change = {"$patch": "delete"} if notice.status is None else fields
    return {"status": {"conditions": [{"type": notice.type, **change}]}}


class NodeMarks:
    """Nothing is written until the Node has been seen, and then only what differs."""

    def __init__(self, node_name: str, notices: Notices) -> None:
        self.outbox = Outbox[str, Json]("condition", notices, retry_refused=True)
        self._path = node_path(node_name)
        self._seen: SeenNode | None = None
        #: By type, with the time since which it has had that status.
        self._wanted: dict[str, tuple[NodeCondition, str]] = {}

    def hear(self, notice: NodeCondition) -> None:
        last, since = self._wanted.get(notice.type, (None, ""))
        since = since if last and last.status == notice.status else timestamp(time.time())
        self._wanted[notice.type] = notice, since
        if self._seen and notice != last:
            self.outbox.put(notice.type, condition_patch(notice, since))

    def see(self, node: SeenNode | None) -> None:
        delay_seconds, self._seen = MEND_SECONDS if self._seen else 0, node
        if node is None:
            return
        if node.labels.get(VERSION_LABEL) != _VERSION:
            self.outbox.put(VERSION_LABEL, {"metadata": {"labels": {VERSION_LABEL: _VERSION}}}, delay_seconds)
        for kind, (notice, since) in self._wanted.items():
            shown = str(notice.status), notice.reason, bounded(notice.message)
            if node.conditions.get(kind) != (None if notice.status is None else shown):
                self.outbox.put(kind, condition_patch(notice, since), delay_seconds)

    async def run(self, api: Api) -> None:
        await self.outbox.run(partial(self._send, api))

    async def _send(self, api: Api, key: str, patch: Json) -> Landed:
        await api.patch(self._path + "/status" * ("status" in patch), patch)
        return "sent"
