"""Our conditions on the Node: the newest of each type lands."""

import time
from functools import partial
from urllib.parse import quote

from criproxy.kube.api import Api, Json, timestamp
from criproxy.kube.events import bounded
from criproxy.kube.outbox import Landed, Outbox
from criproxy.notices.bus import Notices
from criproxy.notices.cluster import NodeCondition


class NodeConditions:
    def __init__(self, node_name: str, notices: Notices) -> None:
        self.outbox = Outbox[str, Json]("condition", notices, retry_refused=True)
        self._path = f"/api/v1/nodes/{quote(node_name, safe='')}/status"
        #: By type: the status, and since when.
        self._since: dict[str, tuple[bool | None, str]] = {}

    def hear(self, notice: NodeCondition) -> None:
        now = timestamp(time.time())
        status, since = self._since.get(notice.type, (None, now))
        self._since[notice.type] = notice.status, (since := since if status == notice.status else now)
        fields = {
            "status": str(notice.status),
            "reason": notice.reason,
            "message": bounded(notice.message),
            "lastHeartbeatTime": now,
            "lastTransitionTime": since,
        }
        change = {"$patch": "delete"} if notice.status is None else fields
        self.outbox.put(notice.type, {"type": notice.type, **change})

    async def run(self, api: Api) -> None:
        await self.outbox.run(partial(self._send, api))

    async def _send(self, api: Api, kind: str, condition: Json) -> Landed:
        await api.patch(self._path, {"status": {"conditions": [condition]}})
        return "sent"
