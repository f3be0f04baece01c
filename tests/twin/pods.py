"""What has become of each pod, from watches on pods and Events. A look costs no request."""

import re
import threading
from collections import defaultdict

NAMESPACE = "/api/v1/namespaces/default"
CONTAINER = re.compile(r"spec\.containers\{(.+)\}")
#: Events that mean a container didn't start. Its status may tell only ten seconds later.
FAILURES = ("Failed", "ErrImageNeverPull", "InspectFailed")
NO_ROOM = "kept out: no room"
REFUSED_BY_GUARD = "criproxy: no room for this image"
CAUSES = {
    f"no space left|{REFUSED_BY_GUARD}": NO_ROOM,
    "429 Too Many|toomanyrequests": "kept out: over quota",
    "401 Unauthorized|authorization failed|access denied": "kept out: not authorized",
    "pull policy of Never": "kept out: absent, and never pulled",
}


class PodWatch:
    def __init__(self, api):
        self.statuses = {}
        self.gone = set()
        self.pulling = defaultdict(set)  # by pod, the containers whose image the kubelet has asked for
        self.errors = defaultdict(dict)  # by pod and container, the first
        self.unmounted = set()
        for kind, note in (("pods", self._note_pod), ("events", self._note_event)):
            threading.Thread(target=self._follow, args=(api, kind, note), daemon=True).start()

    def _follow(self, api, kind, note):
        for change, value in api.watch(f"{NAMESPACE}/{kind}"):
            note(change, value)

    def _note_pod(self, change, pod):
        self.statuses[pod["metadata"]["name"]] = pod["status"]
        if change == "DELETED":
            self.gone.add(pod["metadata"]["name"])

    def _note_event(self, _, event):
        subject, reason = event["involvedObject"], event.get("reason")
        if reason == "FailedMount" and '"missing" not found' in event["message"]:
            self.unmounted.add(subject["name"])
        elif container := CONTAINER.fullmatch(subject.get("fieldPath", "")):
            if reason == "Pulling":
                self.pulling[subject["name"]].add(container[1])
            elif reason in FAILURES:
                self.errors[subject["name"]].setdefault(container[1], event["message"])

    def end(self, name):
        """Why the kubelet ended the pod, such as Evicted, or None."""
        return self.statuses.get(name, {}).get("reason")

    def is_in_init(self, name):
        statuses = self.statuses.get(name, {}).get("initContainerStatuses", [])
        return any("running" in each["state"] for each in statuses)

    def has_finished(self, name):
        return self.statuses.get(name, {}).get("phase") in ("Succeeded", "Failed")

    def started(self, name):
        """The image of each container that is ready or has run, as REPOSITORY@DIGEST."""
        return {
            each["name"]: each["imageID"]
            for each in self.statuses.get(name, {}).get("containerStatuses", [])
            if each["ready"] or each["state"].get("terminated", {}).get("reason") == "Completed"
        }

    def failure(self, name, container):
        if (message := self.errors[name].get(container)) is None:
            return None
        return next((cause for words, cause in CAUSES.items() if re.search(words, message)), "failed")
