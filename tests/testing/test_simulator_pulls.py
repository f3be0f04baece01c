import contextlib
import hashlib
import math
import time

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.testing import FakeKubelet, SimulatedRuntime
from tests.testing.containerd_api import Containerd, code_of
from tests.waiting import wait_for

MIB = 2**20
HUGE = 2**40  # never arrives while the link has a rate


@pytest.fixture
def kubelet(runtime):
    with FakeKubelet(runtime.endpoint) as kubelet:
        yield kubelet


@pytest.fixture
def api(runtime):
    with contextlib.closing(Containerd(runtime.endpoint)) as api:
        yield api


def interrupt(runtime, pull):
    """Let some bytes through and cancel. Returns how many."""
    runtime.set_link_rate(MIB)
    wait_for(lambda: runtime.bytes_fetched)
    pull.cancel()
    wait_for(lambda: not runtime.pulls_in_flight)
    runtime.set_link_rate(math.inf)
    return runtime.bytes_fetched


def test_pulls_share_the_link(runtime, kubelet):
    runtime.set_link_rate(10 * MIB)
    started = time.monotonic()
    for pull in [kubelet.start_pull(name) for name in "abc"]:
        pull.result()
    assert runtime.bytes_fetched == 3 * MIB
    assert time.monotonic() - started > 0.2


def test_a_frozen_link_holds_pulls_in_flight(runtime, kubelet):
    runtime.set_link_rate(0)
    pulls = [kubelet.start_pull(name) for name in "abc"]
    wait_for(lambda: sorted(runtime.pulls_in_flight) == ["a", "b", "c"])
    assert runtime.bytes_fetched == 0
    runtime.set_link_rate(math.inf)
    assert len({pull.result().image_ref for pull in pulls}) == 3
    assert (runtime.pulls_in_flight, runtime.peak_pulls, runtime.leases) == ([], 3, {})


def test_a_shared_layer_crosses_the_link_once(runtime, kubelet, api):
    for name in "abc":
        runtime.define_image(name, [100], shared={"base": MIB})
    runtime.set_link_rate(0)
    pulls = []
    for name in "ab":
        api.create_lease(name)
        pulls.append(api.start_pull(name, name))
        wait_for(lambda: len(api.partial()) == len(pulls) + 1)
    assert [len(api.resources(name, "ingests")) for name in "ab"] == [2, 1]
    pulls[0].cancel()
    runtime.set_link_rate(math.inf)
    pulls[1].result()
    before = runtime.bytes_fetched
    kubelet.pull("c")
    assert MIB + 100 <= before <= MIB + 200
    assert runtime.bytes_fetched == before + 100


@pytest.mark.parametrize("resumable", [True, False])
def test_a_lease_keeps_partial_bytes_across_a_restart(runtime, api, resumable):
    runtime.define_image("big", [HUGE], resumable=resumable)
    runtime.set_link_rate(0)
    api.create_lease("ours")
    partial = interrupt(runtime, api.start_pull("big", "ours"))
    runtime.stop()
    runtime.start()
    with contextlib.closing(Containerd(runtime.endpoint)) as again:
        assert [status.offset for status in again.partial()] == [partial]
        again.start_pull("big", "ours").result()
    assert runtime.bytes_fetched == HUGE + (0 if resumable else partial)


def test_without_a_lease_a_pull_starts_over(runtime, kubelet):
    runtime.define_image("big", [HUGE])
    runtime.set_link_rate(0)
    partial = interrupt(runtime, kubelet.start_pull("big"))
    kubelet.pull("big")
    assert runtime.bytes_fetched == HUGE + partial


def test_a_pull_fails_when_its_lease_is_collected(runtime, api):
    runtime.define_image("big", [HUGE])
    runtime.set_link_rate(MIB)
    api.create_lease("expired", {"containerd.io/gc.expire": "2001-01-01T00:00:00Z"})
    api.create_lease("other")
    pull = api.start_pull("big", "expired")
    wait_for(api.partial)
    api.delete_lease("other")
    assert (code_of(pull.result), runtime.leases, api.partial()) == ("NOT_FOUND", {}, [])


def test_documents_are_named_by_their_digests(runtime, api):
    runtime.define_image("app", [5000, 6000], shared={"base": 7000}, multi_arch=True)
    api.create_lease("ours")
    api.start_pull("app", "ours").result()
    documents = api.documents("ours")
    assert [layer["size"] for layer in documents["manifest"]["layers"]] == [7000, 5000, 6000]
    for descriptor in (documents["index"]["manifests"][-1], documents["manifest"]["config"]):
        data = api.read(descriptor["digest"])
        assert (f"sha256:{hashlib.sha256(data).hexdigest()}", len(data)) == (
            descriptor["digest"],
            descriptor["size"],
        )
        assert api.read(descriptor["digest"], offset=2, size=5) == data[2:7]


def test_capped_downloads_keep_a_newcomer_unsized(folder):
    with (
        SimulatedRuntime(folder / "r.sock", max_downloads=1) as runtime,
        contextlib.closing(Containerd(runtime.endpoint)) as api,
    ):
        runtime.set_link_rate(0)
        pulls = []
        for name in "ab":
            api.create_lease(name)
            pulls.append(api.start_pull(name, name))
            wait_for(lambda: api.partial() and len(runtime.pulls_in_flight) == len(pulls))
        assert api.documents("b") == {}
        pulls[0].cancel()
        wait_for(lambda: "manifest" in api.documents("b"))


def test_credentials_and_errors(runtime, kubelet):
    runtime.define_image("private", credentials=("ann", "secret"), present=True)
    codes = [
        code_of(kubelet.pull, "private", auth=auth) for auth in (None, ("ann", "guess"), ("ann", "secret"))
    ]
    assert (codes, runtime.bytes_fetched) == (["UNKNOWN", "UNKNOWN", "OK"], 0)
    runtime.define_image("popular", error="429 Too Many Requests")
    with pytest.raises(grpc.RpcError, match="429 Too Many Requests"):
        kubelet.pull("popular")


@pytest.mark.parametrize("phase", ["resolve_seconds", "unpack_seconds"])
def test_an_image_is_absent_until_its_pull_is_over(runtime, kubelet, phase):
    runtime.define_image("slow", **{phase: 3600})
    assert code_of(kubelet.pull, "slow", timeout=0.2) == "DEADLINE_EXCEEDED"
    assert not kubelet.call("ListImages").images


def test_a_removed_image_is_fetched_again(runtime, kubelet):
    image_id = kubelet.pull("nginx")
    assert kubelet.call("ListImages").images[0].repo_tags == ["docker.io/library/nginx:latest"]
    kubelet.call("RemoveImage", pb.RemoveImageRequest(image=pb.ImageSpec(image=image_id)))
    assert kubelet.call("ImageFsInfo").image_filesystems[0].used_bytes.value == 0
    assert (kubelet.pull("nginx"), runtime.bytes_fetched) == (image_id, 2 * MIB)


def test_another_runtime_has_no_leases(folder):
    with (
        SimulatedRuntime(folder / "r.sock", containerd_api=False) as runtime,
        contextlib.closing(Containerd(runtime.endpoint)) as api,
        FakeKubelet(runtime.endpoint) as kubelet,
    ):
        assert kubelet.call("Version").runtime_name == "simulator"
        assert code_of(api.create_lease, "ours") == code_of(next, api.subscribe()) == "UNIMPLEMENTED"
        assert code_of(api.start_pull("app", "ignored").result) == "OK"


def test_a_bad_filter_is_refused(api):
    api.create_lease("ours")
    assert code_of(api.leases, "id=ours") == code_of(next, api.subscribe('topic~="("')) == "INVALID_ARGUMENT"
