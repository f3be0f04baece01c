"""The simulator is only worth testing against while it answers as containerd does.

Each script notes what it sees, once on containerd and once on the simulator, and the notes must agree.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import pytest

from criproxy.cri.containerd.v1 import events_pb2, leases_pb2
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.testing import FakeKubelet, SimulatedRuntime
from criproxy.testing.kubelet import FakePod
from tests.real.harness import BUSYBOX, NEWEST_CONTAINERD, REGISTRY
from tests.testing.containerd_api import Containerd, code_of
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("test_crio.py has its contract")

MIB = 2**20
NOBODY = "f" * 64
MISSING_IMAGE = f"{REGISTRY}/missing:1"
OLD = {"list_streams": False, "sandbox_resize": False}
#: Any other is like the newest.
LIKE = {
    "1.6": {**OLD, "events": "none"},
    "1.7": {**OLD, "events": "steal"},
    "2.1": {**OLD, "max_downloads": 3},
    "2.3": {"list_streams": False, "max_downloads": 3},
}
NEWEST = {"max_downloads": 3}
TAKEN_NAMES = {"run again": "UNKNOWN", "create app": "UNKNOWN"}
#: Where an older containerd differs from the newest, which the simulator follows.
OLD_WAYS = {
    "1.6": {**TAKEN_NAMES, "StopContainer": "NOT_FOUND", "StopPodSandbox": "NOT_FOUND"},
    "1.7": TAKEN_NAMES,
}


@dataclass
class Side:
    kubelet: FakeKubelet
    api: Containerd
    #: Takes a name, and gives the reference of a multi-arch image whose top layer has 16 MiB.
    offer: Callable[[str], str]
    #: In MiB a second, or None for no limit.
    set_rate: Callable[[float | None], None]
    #: Stands for the end of a process, which only the simulator has to be told of.
    will_exit: Callable[[str, int], None]


@pytest.fixture
def compare(each_node, folder):
    node, version = each_node, each_node.runtime
    simulator = SimulatedRuntime(folder / "runtime.sock", **LIKE.get(version, NEWEST))
    simulator.define_image(MISSING_IMAGE, error="not found")

    def define(name):
        simulator.define_image(f"{REGISTRY}/{name}", [16 * MIB], multi_arch=True)
        return f"{REGISTRY}/{name}"

    def observe(script, endpoint, **controls):
        with FakeKubelet(endpoint) as kubelet, contextlib.closing(Containerd(endpoint)) as api:
            return dict(script(Side(kubelet, api, **controls)))

    def compare(script):
        real = observe(
            script,
            node.runtime_endpoint,
            offer=lambda name: node.push_image(name, [16], multi_arch=True).reference,
            set_rate=lambda rate: setattr(node.link, "rate", rate),
            will_exit=lambda container, code: None,
        )
        simulated = observe(
            script,
            simulator.endpoint,
            offer=define,
            set_rate=lambda rate: simulator.set_link_rate(math.inf if rate is None else rate * MIB),
            will_exit=simulator.exit_container,
        )
        assert (
            simulated | {key: old for key, old in OLD_WAYS.get(version, {}).items() if key in simulated}
            == real
        )
        return real

    with simulator:
        yield compare
    node.link.reset()


def look(kubelet, container):
    status = kubelet.container_status(container)
    times = [bool(time) for time in (status.created_at, status.started_at, status.finished_at)]
    return pb.ContainerState.Name(status.state), status.exit_code, status.reason, times


def size_of(kubelet, container):
    size = kubelet.container_status(container).resources.linux
    return size.cpu_shares, size.cpu_quota, size.cpu_period, size.memory_limit_in_bytes


def listed(kubelet, **wanted):
    request = pb.ListContainersRequest(filter=pb.ContainerFilter(**wanted))
    return sorted(container.metadata.name for container in kubelet.call("ListContainers", request).containers)


def has_stats(kubelet, container):
    stats = kubelet.call("ContainerStats", pb.IdRequest(id=container)).stats
    return stats.memory.working_set_bytes.value > 0, stats.HasField("cpu"), stats.attributes.metadata.name


def a_pods_life(side):
    kubelet = side.kubelet
    yield "name", kubelet.call("Version").runtime_name
    pod = kubelet.run_sandbox(FakePod.named("life", labels={"tier": "web"}, cgroup_parent="/life"))
    sandbox = pb.IdRequest(id=pod.sandbox_id)
    yield "run again", code_of(kubelet.run_sandbox, FakePod(pod.config))
    by_label = pb.ListPodSandboxRequest(filter=pb.PodSandboxFilter(label_selector={"tier": "web"}))
    yield (
        "pods",
        [(item.metadata.name, item.state) for item in kubelet.call("ListPodSandbox", by_label).items],
    )

    size = {"cpu_request": 0.1, "cpu_limit": 0.2, "memory_limit": 64 * MIB}
    app = kubelet.create_container(pod, image=BUSYBOX, resources=size)
    yield "created", (look(kubelet, app), size_of(kubelet, app), kubelet.container_status(app).image.image)
    yield "stats before start", code_of(has_stats, kubelet, app)
    yield "stop before start", (code_of(kubelet.stop_container, app), look(kubelet, app))
    for name, image in (("app", BUSYBOX), ("other", MISSING_IMAGE)):
        config = pb.ContainerConfig(metadata=pb.ContainerMetadata(name=name), image=pb.ImageSpec(image=image))
        request = pb.CreateContainerRequest(
            pod_sandbox_id=pod.sandbox_id, config=config, sandbox_config=pod.config
        )
        yield f"create {name}", code_of(kubelet.call, "CreateContainer", request)
    kubelet.start_container(app)
    yield "running, by prefix", look(kubelet, app[:12])
    yield "start again", code_of(kubelet.start_container, app)
    yield "stats", has_stats(kubelet, app)
    yield "pod stats", len(kubelet.call("PodSandboxStats", sandbox).stats.linux.containers)
    for change in (
        {"memory_limit": 128 * MIB},
        {"cpu_request": 0.3, "cpu_limit": 0.5},
        {"cpu_limit": math.inf},
    ):
        kubelet.resize(app, **change)
        yield f"resized {change}", size_of(kubelet, app)
    yield "resize pod", code_of(kubelet.resize_pod, pod, cpu_limit=1)

    crash = kubelet.create_container(pod, "crash", image=BUSYBOX, command=["sh", "-c", "exit 3"])
    side.will_exit(crash, 3)
    kubelet.start_container(crash)
    wait_for(lambda: kubelet.container_status(crash).state == pb.CONTAINER_EXITED)
    yield "crashed", look(kubelet, crash)
    yield "after exit", [code_of(kubelet.start_container, crash), code_of(kubelet.resize, crash, cpu_limit=1)]
    yield "stats after exit", code_of(has_stats, kubelet, crash)
    late = kubelet.create_container(pod, "late", image=BUSYBOX)
    running = pb.ContainerStateValue(state=pb.CONTAINER_RUNNING)
    yield "lists", [listed(kubelet, pod_sandbox_id=pod.sandbox_id), listed(kubelet, state=running)]
    every = kubelet.call("ListContainerStats").stats
    yield "all stats", sorted((stats.attributes.metadata.name, stats.HasField("memory")) for stats in every)
    yield "lists of nobody", [listed(kubelet, id=NOBODY), listed(kubelet, pod_sandbox_id=NOBODY)]

    yield "stop twice", [code_of(kubelet.stop_pod, pod) for _ in range(2)]
    yield "stopped", (kubelet.call("PodSandboxStatus", sandbox).status.state, look(kubelet, app))
    yield "start in a stopped pod", (code_of(kubelet.start_container, late), look(kubelet, late))
    yield "remove twice", [code_of(kubelet.call, "RemovePodSandbox", sandbox) for _ in range(2)]
    yield "gone", (code_of(kubelet.container_status, app), listed(kubelet))


def what_does_not_exist(side):
    methods = """PodSandboxStatus PodSandboxStats StopPodSandbox RemovePodSandbox StartContainer StopContainer
        RemoveContainer ContainerStatus ContainerStats UpdateContainerResources"""
    for method in methods.split():
        yield method, code_of(side.kubelet.call, method, pb.IdRequest(id=NOBODY))
    yield (
        "CreateContainer",
        code_of(side.kubelet.create_container, FakePod(FakePod.named("no").config, NOBODY), image=BUSYBOX),
    )
    image = pb.ImageStatusRequest(image=pb.ImageSpec(image=MISSING_IMAGE))
    yield "ImageStatus", side.kubelet.call("ImageStatus", image).HasField("image")
    yield "RemoveImage", code_of(side.kubelet.call, "RemoveImage", image)
    yield "PullImage", code_of(side.kubelet.pull, MISSING_IMAGE)
    yield "lease", [code_of(side.api.delete_lease, "no"), code_of(side.api.resources, "no", "content")]
    yield "content", [code_of(read, f"sha256:{NOBODY}") for read in (side.api.size, side.api.read)]
    yield "namespace", code_of(side.api.call, "Leases/List", leases_pb2.ListRequest(), metadata=())


def container_events(side):
    kubelet = side.kubelet

    def until(subject, last):
        """An event can trail its call's reply, so each step waits for its own before the next begins."""
        seen = []
        for event in events:
            if event.container_id in names:
                seen.append(
                    (names[event.container_id], pb.ContainerEventType.Name(event.container_event_type))
                )
            if (event.container_id, event.container_event_type) == (subject, last):
                statuses = [status.state for status in event.containers_statuses]
                return seen, (event.pod_sandbox_status.metadata.name, statuses) if subject == app else None

    with kubelet.events(timeout=120) as events:
        pod = kubelet.run_pod("events", image=BUSYBOX)
        app = pod.container_id
        names = {pod.sandbox_id: "sandbox", app: "container"}
        try:
            yield "run", until(app, pb.CONTAINER_STARTED_EVENT)
            kubelet.stop_container(app)
            yield "stop", until(app, pb.CONTAINER_STOPPED_EVENT)
            kubelet.remove_container(app)
            yield "remove", until(app, pb.CONTAINER_DELETED_EVENT)
            kubelet.stop_pod(pod)
            yield "stop pod", until(pod.sandbox_id, pb.CONTAINER_STOPPED_EVENT)
            kubelet.remove_pod(pod)
            yield "remove pod", until(pod.sandbox_id, pb.CONTAINER_DELETED_EVENT)
        except grpc.RpcError as error:
            yield "error", error.code().name
        kubelet.remove_pod(pod)


def task_events(side):
    filters = ['namespace==k8s.io,topic~="^/tasks/(create|start|exit)$"', 'topic=="/containers/delete"']
    envelopes, topics = side.api.subscribe(*filters), set()
    side.api.leases()  # a subscription doesn't say when it begins, but this call travels behind it
    pod = side.kubelet.run_pod("tasks", image=BUSYBOX)
    side.kubelet.remove_pod(pod)
    while len(topics) < 4:
        envelope = next(envelopes)
        if events_pb2.ContainerEvent.FromString(envelope.event.value).container_id == pod.container_id:
            topics.add((envelope.topic, envelope.event.type_url))
            if envelope.topic == "/tasks/exit":
                ended = events_pb2.TaskExit.FromString(envelope.event.value)
                yield "exit", (ended.id == pod.container_id, ended.exit_status)
    envelopes.cancel()
    yield "topics", topics


def a_paused_pull(side):
    api, image = side.api, side.offer("paused:1")
    side.kubelet.pull(BUSYBOX)
    yield "no such lease", code_of(api.start_pull(image, "absent").result)
    api.create_lease("first", {"test/owner": "us"})
    yield "lease again", code_of(api.create_lease, "first")
    yield "by label", [api.leases(f'labels."test/owner"{test}') for test in ("", "==us", "==them")]

    side.set_rate(0)
    pull = api.start_pull(image, "first")
    documents = wait_for(lambda: "config" in (found := api.documents("first")) and found)
    layer = documents["manifest"]["layers"][-1]
    yield "documents", sorted(documents)
    only_it = f'ref~="{layer["digest"]}"'
    side.set_rate(1)
    wait_for(lambda: any(status.offset for status in api.partial(only_it)))
    side.set_rate(0)
    [status] = api.partial(only_it)
    yield (
        "partial",
        (
            status.ref.removesuffix(layer["digest"]),
            status.total == layer["size"],
            code_of(api.size, layer["digest"]),
        ),
    )
    yield "held", status.ref in api.resources("first", "ingests")

    pull.cancel()
    api.create_lease("second")
    pull = api.start_pull(image, "second")
    wait_for(lambda: status.ref in api.resources("second", "ingests"))
    api.delete_lease("first")
    yield "resumes", api.partial(only_it)[0].offset >= status.offset
    side.set_rate(None)
    pull.result()
    api.delete_lease("second")
    yield "done", (api.partial(only_it), api.size(layer["digest"]) == layer["size"])

    present = side.kubelet.call("ImageStatus", pb.ImageStatusRequest(image=pb.ImageSpec(image=image))).image
    yield (
        "image",
        (list(present.repo_tags), present.id == f"sha256:{hashlib.sha256(api.read(present.id)).hexdigest()}"),
    )
    lowest = documents["config"]["rootfs"]["diff_ids"][0]
    yield "snapshots", [code_of(api.stat_snapshot, key) for key in (lowest, f"sha256:{NOBODY}")]


def a_pull_behind_three_downloads(side):
    api, images = side.api, [side.offer(f"crowd-{n}:1") for n in range(4)]
    side.kubelet.pull(BUSYBOX)
    side.set_rate(0)
    pulls = []
    for number, image in enumerate(images):
        api.create_lease(lease := f"crowd-{number}")
        pulls.append(api.start_pull(image, lease))
        wanted = "layer-" if number < 3 else ""
        opened = wait_for(lambda: [r for r in api.resources(lease, "ingests") if wanted in r])  # noqa: B023
    yield "open", [status.offset for status in api.partial() if status.ref in opened]
    yield "documents", api.documents(lease)
    side.set_rate(None)
    for number, pull in enumerate(pulls):
        pull.result()
        api.delete_lease(f"crowd-{number}")


def streamed_lists(side):
    kubelet = side.kubelet
    yield "code", (code := code_of(kubelet.call, "StreamImages"))
    if code == "UNIMPLEMENTED":
        return
    pod = kubelet.run_sandbox(FakePod.named("streams", cgroup_parent="/streams"))
    for name in ("one", "two"):
        kubelet.create_container(pod, name, image=BUSYBOX)
    request = pb.ListContainersRequest(filter={"pod_sandbox_id": pod.sandbox_id})
    yield "names", sorted(each.metadata.name for each in kubelet.call("StreamContainers", request).containers)
    request = pb.ListPodSandboxRequest(filter={"id": pod.sandbox_id})
    yield "same", kubelet.call("StreamPodSandboxes", request) == kubelet.call("ListPodSandbox", request)
    kubelet.remove_pod(pod)
    yield "gone", list(kubelet.call("StreamPodSandboxes", request).items)


def test_streamed_lists(compare):
    seen = compare(streamed_lists)
    assert seen == {"code": "UNIMPLEMENTED"} or (seen["names"], seen["same"]) == (["one", "two"], True)


def test_a_pods_life(compare):
    assert compare(a_pods_life)["crashed"] == ("CONTAINER_EXITED", 3, "Error", [True, True, True])


def test_what_does_not_exist(compare):
    assert compare(what_does_not_exist)["ContainerStatus"] == "NOT_FOUND"


def test_container_events(compare, each_node):
    error = compare(container_events).get("error")
    assert error == ("UNIMPLEMENTED" if each_node.runtime == "1.6" else None)


def test_task_events(compare):
    assert compare(task_events)["exit"] == (True, 137)


def test_a_paused_pull(compare):
    assert compare(a_paused_pull)["resumes"]


@pytest.mark.parametrize("each_node", [NEWEST_CONTAINERD], indirect=True)
def test_a_download_that_waits_for_one_of_the_nodes_slots_shows_as_open(compare, each_node):
    assert compare(a_pull_behind_three_downloads) == {"open": [0], "documents": {}}
