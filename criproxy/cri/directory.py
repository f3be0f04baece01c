"""Who a sandbox or container ID is. Learnt from the calls that pass, or else asked of the runtime."""

from contextlib import suppress
from dataclasses import replace

from criproxy.core.pods import PodWatch
from criproxy.core.recent import Recent
from criproxy.core.subject import NOBODY, Subject
from criproxy.cri.client import LookupFailed, RuntimeClient, decode
from criproxy.cri.subjects import SANDBOX_ID_METHODS, id_in, images_of, pod_of, subject_in
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.call import Call, Code, Forward, Interceptor, Method, Reply

#: Past this the oldest are forgotten, and looked up again if needed.
MAX_KNOWN = 5000
#: Entries above this size share a budget, so that a pod with thousands of labels pushes out only its like.
LARGE_BYTES = 4096
MAX_LARGE_BYTES = 8 * 2**20
_BYTES_PER_LABEL = 150

_CREATING = ("RunPodSandbox", "RestorePod", "CreateContainer")
_REMOVING = ("RemovePodSandbox", "RemoveContainer")


class Directory(Interceptor):
    name = "directory"

    def __init__(self, runtime: RuntimeClient, pods: PodWatch) -> None:
        self._runtime = runtime
        self._pods = pods
        self._known = Recent[str, Subject](MAX_KNOWN)
        #: The sizes of the large entries, oldest first.
        self._large: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._known)

    def wants(self, method: Method) -> bool:
        return method.name in _CREATING + _REMOVING

    async def unary(self, call: Call, forward: Forward) -> Reply:
        reply = await forward(call)
        if call.method.name in _REMOVING:
            self._forget(id_in(call) or "")
        elif (created := decode(cri.IdRequest, reply.body)) and (subject := subject_in(call)).pod:
            self._learn(created.id, subject)
        return reply

    def known(self, any_id: str) -> Subject:
        """Without I/O, and with the labels that the sandbox was created with."""
        return self._known.get(any_id, NOBODY)

    async def subject(self, call: Call) -> Subject:
        """Whom any call is about, with current labels. What can't be found out is left empty."""
        subject = subject_in(call)
        with suppress(LookupFailed):
            if any_id := id_in(call):
                find = self.sandbox if call.method.name in SANDBOX_ID_METHODS else self.container
                return await find(any_id)
            if call.method.name == "CreateContainer" and subject.pod is None:
                request = decode(cri.IdRequest, call.request)
                if request is not None and request.id:
                    subject = replace(subject, pod=(await self.sandbox(request.id)).pod)
        return self._current(subject)

    async def sandbox(self, sandbox_id: str) -> Subject:
        """With current labels. Raises LookupFailed."""
        if (subject := self._known.get(sandbox_id)) is None:
            subject = Subject(pod_of(await self._runtime.sandbox_status(sandbox_id)))
            self._learn(sandbox_id, subject)
        return self._current(subject)

    async def container(self, container_id: str) -> Subject:
        """With current labels. Raises LookupFailed."""
        if (subject := self._known.get(container_id)) is None:
            # Only the list names the sandbox, and on containerd 1.6 only the status names the image.
            listed = await self._runtime.containers(cri.ContainerFilter(id=container_id))
            found = next((item for item in listed if item.id.startswith(container_id)), None)
            if found is None:
                raise LookupFailed(Code.NOT_FOUND, "the runtime has no such container")
            status = await self._runtime.container_status(container_id)
            pod = (await self.sandbox(found.pod_sandbox_id)).pod
            name = found.metadata.name or status.metadata.name
            subject = Subject(pod, name or None, images_of(found.image, status.image))
            self._learn(container_id, subject)
        return self._current(subject)

    async def survey(self) -> dict[str, Subject]:
        """The pod and name of everything at the runtime, from two lists. Raises LookupFailed."""
        everyone = {item.id: Subject(pod_of(item, labels=False)) for item in await self._runtime.sandboxes()}
        for item in await self._runtime.containers():
            everyone[item.id] = Subject(everyone.get(item.pod_sandbox_id, NOBODY).pod, item.metadata.name)
        return everyone

    def _learn(self, any_id: str, subject: Subject) -> None:
        self._known[any_id] = subject
        labels = subject.pod.labels if subject.pod else {}
        texts = (*labels, *labels.values(), *subject.images, str(subject.pod), subject.container or "")
        if (size := sum(map(len, texts)) + _BYTES_PER_LABEL * len(labels)) > LARGE_BYTES:
            self._large[any_id] = size
            while len(self._large) > 1 and sum(self._large.values()) > MAX_LARGE_BYTES:
                self._forget(next(iter(self._large)))

    def _forget(self, any_id: str) -> None:
        self._known.pop(any_id, None)
        self._large.pop(any_id, None)

    def _current(self, subject: Subject) -> Subject:
        return replace(subject, pod=self._pods.refreshed(subject.pod)) if subject.pod else subject
