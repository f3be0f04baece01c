"""Whatever the kubelet and the runtime say to each other, it arrives as it was said and nothing crashes."""

import asyncio
import threading
from collections import Counter

import grpc
import pytest

from criproxy.cri.containerd.v1 import content_pb2, events_pb2, leases_pb2
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.options import CHANNEL_OPTIONS
from criproxy.testing import FakeKubelet
from tests.scraping import get, metric
from tests.security.garbage import Garbage
from tests.security.rig import all_features, scripted_runtime
from tests.security.surfaces import admin_replies
from tests.waiting import wait_for

EVENTS = METHODS["GetContainerEvents"].path
#: The calls that features take apart come up more often.
MIX = [
    *(name for name in METHODS if name != "GetContainerEvents"),
    *["RunPodSandbox", "CreateContainer", "StartContainer", "PullImage", "UpdatePodSandboxResources"] * 2,
    *["UpdateContainerResources"] * 6,
]
ROUNDS = 6


def kind_of(path, suffix):
    name = path.rpartition("/")[2]
    if path == EVENTS:
        return cri.ContainerEventResponse
    if name == "Subscribe":
        return events_pb2.Envelope
    modules = (content_pb2, leases_pb2) if path.startswith("/containerd.") else (cri,)
    name = {"Read": "ReadContent"}.get(name, name) + suffix
    return next((getattr(module, name) for module in modules if hasattr(module, name)), cri.IdRequest)


class Babbler:
    """A runtime that answers garbage, to the proxy's own questions too."""

    def __init__(self, seed, has_events):
        #: The request and the reply, by the `case` header.
        self.cases = {}
        self.events = []
        self.talkative = threading.Event()
        self._garbage, self._has_events = Garbage(seed), has_events

    async def __call__(self, path, request, context):
        kind = kind_of(path, "Response")
        if path == EVENTS and not self._has_events:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no events here")
        while path == EVENTS or path.endswith("/Subscribe"):
            if self.talkative.is_set():
                self.events.append(event := self._garbage.message(kind))
                await context.write(event)
            await asyncio.sleep(0.01)
        reply = self._garbage.message(kind)
        if case := dict(tuple(context.invocation_metadata())).get("case"):
            self.cases[case] = request, reply
        await context.write(reply)


def listen(channel, heard):
    """Subscribe again whenever the stream ends, until the channel is closed."""
    while True:
        try:
            for message in channel.unary_stream(EVENTS)(b""):
                heard.append(message)
        except grpc.RpcError:
            continue
        except ValueError:
            return


@pytest.mark.parametrize(("seed", "mode", "has_events"), [(1, "Audit", True), (3, "Enforce", False)])
def test_garbage_passes_both_ways_unchanged(folder, start_daemon, seed, mode, has_events):
    garbage, babbler, heard = Garbage(f"kubelet {seed}"), Babbler(seed, has_events), []
    with scripted_runtime(folder / "runtime.sock", babbler) as runtime:
        daemon = start_daemon(
            runtime.path, "--enable-faults", "--log-level=debug", policies=all_features(mode)
        )
        with grpc.insecure_channel(daemon.endpoint, CHANNEL_OPTIONS) as channel:
            threading.Thread(target=listen, args=(channel, heard), daemon=True).start()
            wait_for(lambda: metric(daemon, "criproxy_event_subscribers", api="cri"), "the subscriber")
            babbler.talkative.set()
            for case, name in enumerate(garbage.sample(MIX * ROUNDS, len(MIX) * ROUNDS)):
                path = METHODS[name].path
                request = garbage.message(kind_of(path, "Request"))
                try:
                    (reply,) = channel.unary_stream(path)(request, metadata=[("case", str(case))], timeout=60)
                except grpc.RpcError as error:
                    is_verdict = mode == "Enforce" and name.startswith("Update")
                    if not (is_verdict and error.details().startswith("ResizePolicy")):
                        raise
                    assert str(case) not in babbler.cases
                else:
                    assert babbler.cases[str(case)] == (request, reply), name
            babbler.talkative.clear()
            if has_events:
                wait_for(lambda: not Counter(babbler.events) - Counter(heard), "every event, as it was sent")
        assert all(fault.hits for fault in daemon.client.faults.list() if fault.name != "streams")
        assert daemon.client.resizes.list()
        assert admin_replies(daemon)
        assert get(daemon, "/metrics")[0] == 200
        assert daemon.stop() == 0
        daemon.start()
        assert not list(daemon.state_dir.glob("*.unreadable")), "what it stored must load again"
        assert daemon.stop() == 0  # or its log would grow between the two readings below
    assert_only_notices(daemon)


def assert_only_notices(daemon):
    assert len(daemon.logs()) == len(daemon.log_path.read_text().splitlines())
    assert daemon.logs("library.message") == []


@pytest.mark.parametrize("target", ["Leases/ListResources", "Content/ListStatuses", "Content/Read", "any"])
def test_pulls_succeed_whatever_containerd_says_of_them(runtime, meddler, start_daemon, target):
    garbage, altered = Garbage(target), threading.Event()

    def alter(path, reply):
        if not path.startswith("/containerd.") or garbage.random() < 0.4:
            return reply
        if not (path.endswith(target) or (target == "any" and not path.endswith("/Create"))):
            return reply
        altered.set()
        if path.endswith("/Read") and (data := content_pb2.ReadContentResponse.FromString(reply).data):
            data = garbage.json(data) if data.startswith(b"{") else garbage.mangle(data)
            return content_pb2.ReadContentResponse(data=data).SerializeToString()
        return garbage.choice((garbage.mangle(reply), garbage.message(kind_of(path, "Response"))))

    meddler.alter = alter
    runtime.set_link_rate(0)
    daemon = start_daemon(meddler.path, "--enable-faults", policies=all_features())
    images = [f"registry.example/app:{number}" for number in range(24)]
    for number, image in enumerate(images):
        runtime.define_image(image, [2**19, 2**19], multi_arch=number % 2 == 0)
    with FakeKubelet(daemon.endpoint) as kubelet:
        pulls = [kubelet.start_pull(image) for image in images]
        wait_for(altered.is_set, "a look at a pull")
        runtime.set_link_rate(24 * 2**20)
        assert all(pull.result(120).image_ref for pull in pulls)
    assert admin_replies(daemon)
    wait_for(lambda: not runtime.leases, "the leases to go")
    assert daemon.stop() == 0
    assert_only_notices(daemon)
