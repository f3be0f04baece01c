"""A prefetch: fetches an image's layers as a pod's own pull would, and keeps them while they are wanted.

It leaves no image, so the kubelet still makes its own pull, with the pod's credentials and the tag's value.
"""

import asyncio
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from criproxy.core.errors import UserError
from criproxy.core.staging import Reason
from criproxy.core.text import safe
from criproxy.cri.images import registry_of, stored_name
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.faults.notices import ArmedMethods
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.ahead.access import Access
from criproxy.features.pulls.ahead.fetch import fetch
from criproxy.features.pulls.gate import Gate
from criproxy.features.pulls.limits import KubeletLimits
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.room import Room
from criproxy.features.pulls.transfer import LAYERS_ONLY, image_id
from criproxy.inventory.facts import PodNeeds
from criproxy.relay.call import CallError, Forward
from criproxy.runtimes.base import is_rate_limit

#: Layers that are still wanted are claimed anew this often.
KEEP_SECONDS = 60.0

#: A registry answers alike for an image that it lacks and for one that it hides.
_NOT_FOUND = re.compile(
    r"(?<!platform in manifest): not found$|401 Unauthorized|403 Forbidden"
    r"|pull access denied|no basic auth credentials"
)


class Outcome(NamedTuple):
    reason: Reason
    #: Safe to show on the pod.
    detail: str = ""


FETCHING = Outcome(Reason.FETCHING)
FETCHED = Outcome(Reason.FETCHED)
GAVE_WAY = Outcome(Reason.FAILED, "it gave way to a pod's pull; the kubelet will fetch the rest")
CANCELLED = Outcome(Reason.FAILED, verdicts.cancelled_by_operator().message)
RATE_LIMITED = Outcome(Reason.RATE_LIMITED, "its registry has rate-limited this node within the last hour")
_CANNOT_KEEP = Outcome(Reason.UNSUPPORTED, "this node's runtime can't keep layers without their image")


class Layers:
    def __init__(
        self,
        context: Context,
        access: Access,
        room: Room,
        limits: KubeletLimits,
        gate: Gate,
        forward: Forward,
    ) -> None:
        #: Each gives the images whose layers it wants kept.
        self.claimants: list[Callable[[], Iterable[str]]] = []
        #: Each hears when `obstacle` has changed.
        self.listeners: list[Callable[[], None]] = []
        #: Why the node's operator allows no prefetch just now.
        self.obstacle = ""
        self._context = context
        self._access = access
        self._room = room
        self._limits = limits
        self._gate = gate
        self._forward = forward
        self._is_on = True
        self._has_fault = False
        context.notices.subscribe(ArmedMethods, self._faults_changed)

    def switch(self, *, on: bool) -> None:
        self._is_on = on
        self._find_obstacle()

    def _faults_changed(self, armed: ArmedMethods) -> None:
        """A test that makes pulls fail or wait would never see one, if the image were there already."""
        self._has_fault = "PullImage" in armed.methods
        self._find_obstacle()

    def _find_obstacle(self) -> None:
        before, self.obstacle = self.obstacle, ""
        if not self._is_on:
            self.obstacle = "this node's PullPolicy has prefetch: false"
        elif self._has_fault:
            self.obstacle = "a Fault for pulls is armed on this node"
        for listener in self.listeners if self.obstacle != before else ():
            listener()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(KEEP_SECONDS)
            for image in self._claimed() if self._is_on else ():
                self._context.runtimes.last.keep_layers(image)

    def _claimed(self) -> set[str]:
        return {stored_name(image) for claimant in self.claimants for image in claimant()}

    async def give_back(self, image: str) -> None:
        """Its room, unless something else wants the layers."""
        await image_id(self._context, image)  # by then an earlier daemon's layers are ours
        runtime = await self._context.runtimes.current()
        if ending := [pull.task for pull in self._pulls_of(image) if pull.is_ending]:
            await asyncio.wait(ending)
        if stored_name(image) not in {*self._claimed(), *map(stored_name, self._room.prepulled)}:
            runtime.keep_layers(image, longer=False)

    def is_pulled_for_pod(self, image: str) -> bool:
        return any(not pull.ticket.need for pull in self._pulls_of(image))

    def waits_in_line(self, image: str) -> bool:
        return any(pull.ticket.need and pull.ticket.held_for for pull in self._pulls_of(image))

    def _pulls_of(self, image: str) -> list[Pull]:
        name = stored_name(image)
        return [pull for pull in self._gate.pulls.values() if stored_name(pull.request.image) == name]

    def is_rate_limited(self, image: str) -> bool:
        record = self._gate.scheduler.registries.records.get(registry_of(image).lower())
        return record is not None and time.monotonic() < record.spared_until

    async def hindrance(self) -> Outcome | None:
        """Why no prefetch can begin. It costs the registry nothing to find out."""
        if self.obstacle:
            return Outcome(Reason.UNSUPPORTED, self.obstacle)
        if not (await self._context.runtimes.current()).resumes_pulls:
            return _CANNOT_KEEP
        if (await self._limits.read()).goes_past:
            return Outcome(Reason.UNSUPPORTED, verdicts.kubelet_goes_past().message)
        if not await self._room.allows_prefetch():
            return Outcome(Reason.NO_ROOM, "the disk has no room to spare before the kubelet collects images")
        return None

    async def fetch(
        self, needs: PodNeeds, image: str, is_wanted: Callable[[], bool] = lambda: True
    ) -> Outcome:
        """One try. `is_wanted` is asked last, since credentials may be slow to come."""
        try:
            handler = needs.runtime_class and await self._context.cluster.runtime_handler(needs.runtime_class)
        except UserError as error:
            return Outcome(Reason.FAILED, safe(f"can't read the pod's RuntimeClass: {error}"))
        secrets = [(needs.pod.namespace, name) for name in needs.pull_secrets]
        credentials = await self._access.credentials(image, secrets)
        # With other credentials than the kubelet's, another account would pay for the pull.
        if not credentials.is_complete:
            return Outcome(Reason.FAILED, "; ".join(credentials.problems))
        if not is_wanted():
            return GAVE_WAY
        failure = await fetch(
            _request(needs, image, handler), credentials, self._forward, {LAYERS_ONLY: "true"}
        )
        return _outcome(failure, image) if failure else FETCHED


def _outcome(error: CallError, image: str) -> Outcome:
    if error.message == verdicts.taken_over().message:
        return GAVE_WAY
    if error.message == verdicts.cannot_be_taken_over().message:
        return _CANNOT_KEEP
    if error.message.startswith(verdicts.NO_ROOM_FOR_BACKGROUND):
        return Outcome(Reason.NO_ROOM, error.message)
    if is_rate_limit(error.message, image):
        return RATE_LIMITED
    return Outcome(Reason.NOT_FOUND if _NOT_FOUND.search(error.message) else Reason.FAILED, error.message)


def _request(needs: PodNeeds, image: str, handler: str) -> cri.PullImageRequest:
    pod, annotations = needs.pod, needs.annotations
    return cri.PullImageRequest(
        image=cri.ImageSpec(image=image, runtime_handler=handler, annotations=annotations),
        sandbox_config=cri.PodSandboxConfig(
            metadata=cri.PodSandboxMetadata(name=pod.name, namespace=pod.namespace, uid=pod.uid),
            annotations=annotations,
        ),
    )
