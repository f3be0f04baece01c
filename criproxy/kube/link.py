"""The API-server link as the daemon sees it."""

from criproxy.core.pods import PodWatch
from criproxy.core.settings import Settings
from criproxy.core.state import StateFolder
from criproxy.feature import Feature
from criproxy.notices.bus import Notices
from criproxy.policy.store import PolicyStore


class KubeLink(Feature):
    name = "kube"

    def __init__(
        self, settings: Settings, notices: Notices, state: StateFolder, policies: PolicyStore
    ) -> None:
        self.pods = PodWatch()
