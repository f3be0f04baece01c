"""Signs that a pod has changed: lifecycle calls, and containerd's own events. Both are only hints."""

import asyncio

from criproxy.cri.client import RuntimeClient, decode
from criproxy.cri.containerd.v1 import events_pb2 as containerd
from criproxy.cri.subjects import id_in
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.events.confirmer import Confirmer
from criproxy.events.ledger import Ledger
from criproxy.events.life import Exit
from criproxy.events.relister import Relister
from criproxy.events.values import Stage
from criproxy.relay.call import Call, Forward, Reply

CREATING = frozenset({"RunPodSandbox", "CreateContainer"})
REMOVING = frozenset({"RemovePodSandbox", "RemoveContainer"})
LIFECYCLE = CREATING | REMOVING | {"StartContainer", "StopContainer", "StopPodSandbox"}

_SUBSCRIBE = "/containerd.services.events.v1.Events/Subscribe"
_TOPICS = {
    "/containers/create": Stage.CREATED,
    "/tasks/start": Stage.STARTED,
    "/tasks/exit": Stage.STOPPED,
    "/containers/delete": Stage.DELETED,
}
#: containerd's events run ahead of its CRI state. These are the pauses between looks, until it follows.
_CHASE_SECONDS = (0.02, 0.02, 0.04, 0.08, 0.16)


class Triggers:
    def __init__(self, ledger: Ledger, confirmer: Confirmer, relister: Relister) -> None:
        self._ledger = ledger
        self._confirmer = confirmer
        self._relister = relister
        self._creating = 0

    async def before(self, call: Call) -> None:
        """A removal takes the exit status with it, so read first what hasn't been told as stopped."""
        if call.method.name not in REMOVING or not (any_id := id_in(call)):
            return
        if not self._ledger.find(any_id) and not self._ledger.was_deleted(any_id):
            await self._relister.hurry().wait()
        if life := self._ledger.find(any_id):
            lives = [life, *self._ledger.containers_of(any_id)]
            if any(each.told < Stage.STOPPED for each in lives):
                await self._confirmer.check(life.sandbox_id).wait()

    async def around(self, call: Call, forward: Forward) -> Reply:
        reply = None
        self._creating += call.method.name in CREATING
        try:
            reply = await forward(call)
            return reply
        finally:
            # A call that failed or was cancelled may have changed something too.
            self._creating -= call.method.name in CREATING
            self._look_at(self._learn(call, reply))

    async def follow_containerd(self, runtime: RuntimeClient) -> None:
        filters = [f'namespace=="k8s.io",topic=="{topic}"' for topic in _TOPICS]
        await runtime.follow(_SUBSCRIBE, containerd.SubscribeRequest(filters=filters), self._on_envelope)

    def _learn(self, call: Call, reply: Reply | None) -> str:
        """Note what a successful call proves, and return the ID that it was about."""
        if call.method.name not in CREATING:
            any_id = id_in(call) or ""
            if reply is not None and call.method.name == "StartContainer":
                self._ledger.add_start(any_id)
            return any_id
        if reply is None or (created := decode(cri.IdRequest, reply.body)) is None:
            return ""
        if call.method.name == "RunPodSandbox":
            if run := decode(cri.RunPodSandboxRequest, call.request):
                self._ledger.add_sandbox(created.id, run.config)
        elif create := decode(cri.CreateContainerRequest, call.request):
            self._ledger.add_container(created.id, create.pod_sandbox_id, create.config)
        return created.id

    def _look_at(self, any_id: str) -> None:
        if life := self._ledger.find(any_id):
            self._relister.stir()
            self._confirmer.check(life.sandbox_id)
        elif not self._ledger.was_deleted(any_id):
            self._relister.hurry()

    def _on_envelope(self, data: bytes) -> None:
        envelope = decode(containerd.Envelope, data)
        if envelope is None or (stage := _TOPICS.get(envelope.topic)) is None:
            return
        if (event := decode(containerd.ContainerEvent, envelope.event.value)) is None:
            return
        if stage is Stage.STARTED:
            self._ledger.add_start(event.container_id)
        elif stage is Stage.STOPPED:
            ended = decode(containerd.TaskExit, envelope.event.value)
            if ended is None or ended.id != ended.container_id:
                return  # an exec has ended, as each exec probe does
            if life := self._ledger.find(event.container_id):
                life.exit = Exit(ended.exit_status, envelope.timestamp.ToNanoseconds())
        self._chase(event.container_id, stage, 0)

    def _chase(self, any_id: str, stage: Stage, looks: int) -> None:
        life = self._ledger.find(any_id)
        if self._ledger.was_deleted(any_id) or (life and life.told >= stage):
            return
        if life is None and self._creating:
            self._relister.stir()  # most likely a call that is under way will name it
        else:
            self._look_at(any_id)
        if looks < len(_CHASE_SECONDS):
            asyncio.get_running_loop().call_later(
                _CHASE_SECONDS[looks], self._chase, any_id, stage, looks + 1
            )
